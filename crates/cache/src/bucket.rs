//! The entries in an S3 bucket. Messages never quote a request's address, which holds its signature.

use std::fs::File;
use std::io::{self, Read};
use std::iter;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use rusty_s3::actions::{CreateMultipartUpload, ListObjectsV2};
use rusty_s3::signing::sign;
use rusty_s3::{Credentials, Method, S3Action, UrlStyle};
use ureq::http::Response;
use ureq::{Agent, Body};

use crate::{Entry, Folder, Key, SettingError, URL, credentials, file_name, key_of, variable};

/// Short, since compiling is always possible instead.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a signed request may take to begin.
const VALIDITY: Duration = Duration::from_secs(900);
/// A larger entry is sent in parts of this size, of which there may be 10,000.
const PART: u64 = 32 << 20;

/// The objects under one prefix of a bucket.
pub struct Bucket {
    /// As the user gave it.
    pub url: String,
    bucket: rusty_s3::Bucket,
    /// Empty, or with a slash at its end.
    prefix: String,
    session: OnceLock<(Agent, Option<Credentials>)>,
}

impl Bucket {
    pub(crate) fn from_environment(url: String) -> Result<Self, SettingError> {
        let malformed =
            || SettingError { variable: URL, value: url.clone(), expected: "a folder, or s3://BUCKET/PREFIX" };
        let place = url.strip_prefix("s3://").ok_or_else(malformed)?;
        let (name, prefix) = place.split_once('/').unwrap_or((place, ""));
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) {
            return Err(malformed());
        }
        let region = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION")).unwrap_or("us-east-1".into());
        let (endpoint, style) = match variable("AWS_ENDPOINT_URL_S3").or_else(|| variable("AWS_ENDPOINT_URL")) {
            Some(endpoint) => (endpoint, UrlStyle::Path),
            // No certificate covers a name with dots.
            None if name.contains('.') => (format!("https://s3.{region}.amazonaws.com"), UrlStyle::Path),
            None => (format!("https://s3.{region}.amazonaws.com"), UrlStyle::VirtualHost),
        };
        let bucket =
            endpoint.parse().ok().and_then(|url| rusty_s3::Bucket::new(url, style, name.to_string(), region).ok());
        let expected = "an address that starts with https:// or http://";
        let bucket = bucket.ok_or(SettingError { variable: "AWS_ENDPOINT_URL", value: endpoint, expected })?;
        let prefix = prefix.split('/').filter(|part| !part.is_empty()).map(|part| format!("{part}/")).collect();
        Ok(Self { url, bucket, prefix, session: OnceLock::new() })
    }

    /// Whether it has an entry.
    pub fn has(&self, key: Key) -> io::Result<bool> {
        let ((agent, keys), object) = (self.session()?, self.object(key));
        Ok(unless_missing(agent.head(signed(&self.bucket.head_object(keys, &object))).call())?.is_some())
    }

    /// Copies an entry into `folder`, if it exists, and gives its file there.
    pub fn download(&self, key: Key, label: &str, folder: &Folder) -> io::Result<Option<PathBuf>> {
        let ((agent, keys), object) = (self.session()?, self.object(key));
        let response = unless_missing(agent.get(signed(&self.bucket.get_object(keys, &object))).call())?;
        let copy = |body: Body| {
            let bytes = body.content_length().ok_or_else(|| io::Error::other("it does not tell the entry's size"))?;
            folder.insert(key, label, bytes, |file| io::copy(&mut body.into_reader(), file).map(drop))
        };
        response.map(Response::into_body).map(copy).transpose()
    }

    /// Makes `file` an entry. It appears whole or not at all.
    pub fn upload(&self, key: Key, file: &Path) -> io::Result<()> {
        let ((agent, keys), object, file) = (self.session()?, self.object(key), File::open(file)?);
        let len = file.metadata()?.len();
        if len <= PART {
            return checked(agent.put(signed(&self.bucket.put_object(keys, &object))).send(&file)).map(drop);
        }
        let begun = text(agent.post(self.beginning_of_upload(keys, &object)).send_empty())?;
        let begun = CreateMultipartUpload::parse_response(&begun).map_err(io::Error::other)?;
        let id = begun.upload_id();
        let send = |number: u64| {
            let mut part = Vec::new();
            (&file).take(PART).read_to_end(&mut part)?;
            let sent =
                checked(agent.put(signed(&self.bucket.upload_part(keys, &object, number as u16, id))).send(&part))?;
            Ok(sent.headers().get("etag").and_then(|tag| tag.to_str().ok()).unwrap_or_default().to_string())
        };
        let outcome = (1..=len.div_ceil(PART)).map(send).collect::<io::Result<Vec<_>>>().and_then(|tags| {
            let action = self.bucket.complete_multipart_upload(keys, &object, id, tags.iter().map(String::as_str));
            // This one may fail after it has answered 200.
            let answer = text(agent.post(signed(&action)).content_type("application/xml").send(action.body()))?;
            error_code(&answer).map_or(Ok(()), |code| Err(io::Error::other(code.to_string())))
        });
        // Parts cost money until then.
        outcome.inspect_err(|_| _ = agent.delete(signed(&self.bucket.abort_multipart_upload(keys, &object, id))).call())
    }

    /// All entries.
    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        let (agent, keys) = self.session()?;
        let (mut action, mut entries) = (self.bucket.list_objects_v2(keys), Vec::new());
        action.with_prefix(self.prefix.as_str());
        action.with_delimiter("/");
        loop {
            let page = text(agent.get(signed(&action)).call())?;
            let page = ListObjectsV2::parse_response(&page).map_err(io::Error::other)?;
            entries.extend(page.contents.iter().filter_map(|object| {
                let written = object.last_modified.as_ref().and_then(|time| time.parse::<Timestamp>().ok());
                // The prefix may come back escaped, slashes included.
                let name = object.key.get(object.key.len().checked_sub(file_name(Key::from([0; 32])).len())?..)?;
                let used = written.and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH);
                Some(Entry { key: key_of(name)?, bytes: object.size?, used })
            }));
            let Some(token) = page.next_continuation_token else { return Ok(entries) };
            action.with_continuation_token(token);
        }
    }

    /// Removes an entry.
    pub fn remove(&self, key: Key) -> io::Result<()> {
        let ((agent, keys), object) = (self.session()?, self.object(key));
        checked(agent.delete(signed(&self.bucket.delete_object(keys, &object))).call()).map(drop)
    }

    /// The library would ask with `uploads=1`, which some servers take for something else.
    fn beginning_of_upload(&self, keys: Option<&Credentials>, object: &str) -> String {
        let (url, region) = (self.bucket.object_url(object), self.bucket.region());
        let Some(keys) = keys else { return format!("{url}?uploads") };
        let (now, query, seconds) = (Timestamp::now(), iter::once(("uploads", "")), VALIDITY.as_secs());
        sign(&now, Method::Post, url, keys.key(), keys.secret(), keys.token(), region, seconds, query, iter::empty())
            .into()
    }

    fn object(&self, key: Key) -> String {
        format!("{}{}", self.prefix, file_name(key))
    }

    fn session(&self) -> io::Result<(&Agent, Option<&Credentials>)> {
        if self.session.get().is_none() {
            let agent = schwann_http::agent(CONNECT_TIMEOUT, SILENCE_TIMEOUT);
            let keys = credentials::find(&agent)?;
            _ = self.session.set((agent, keys));
        }
        let (agent, keys) = self.session.wait();
        Ok((agent, keys.as_ref()))
    }
}

type Outcome = Result<Response<Body>, ureq::Error>;

fn signed<'a>(action: &impl S3Action<'a>) -> String {
    action.sign(VALIDITY).into()
}

fn checked(outcome: Outcome) -> io::Result<Response<Body>> {
    let mut response = outcome.map_err(|error| match error {
        ureq::Error::BadUri(_) => io::Error::other("its address is malformed"),
        error => io::Error::other(error),
    })?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = response.body_mut().read_to_string().unwrap_or_default();
    let code = error_code(&body).map(|code| format!(" ({})", code.escape_debug())).unwrap_or_default();
    let remedy = match status.as_u16() {
        301 | 400 => "; check AWS_REGION",
        401 | 403 => "; check AWS_ACCESS_KEY_ID and what it may do",
        _ => "",
    };
    Err(io::Error::other(format!("HTTP {status}{code}{remedy}")))
}

fn unless_missing(outcome: Outcome) -> io::Result<Option<Response<Body>>> {
    if outcome.as_ref().is_ok_and(|response| response.status() == 404) { Ok(None) } else { checked(outcome).map(Some) }
}

fn text(outcome: Outcome) -> io::Result<String> {
    checked(outcome)?.body_mut().read_to_string().map_err(io::Error::other)
}

fn error_code(body: &str) -> Option<&str> {
    Some(body.split_once("<Code>")?.1.split_once('<')?.0)
}
