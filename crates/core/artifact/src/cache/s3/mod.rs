//! The cache's entries in an S3 bucket. Every request is a presigned URL.

mod credentials;
mod transport;

use std::fs::File;
use std::io::{self, Read};
use std::iter;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use credentials::Keys;
use jiff::Timestamp;
use rusty_s3::actions::list_objects_v2::ListObjectsContent;
use rusty_s3::actions::{CreateMultipartUpload, ListObjectsV2};
use rusty_s3::signing::sign;
use rusty_s3::{Credentials, S3Action, UrlStyle};
use schwann_http::{Client, Method, Request, Response, Url, header, parse_endpoint, redact};
use transport::{CONNECT_TIMEOUT, Failure, READ_TIMEOUT, element, retrying};

use super::{Entry, Folder, Key, SettingError, URL, file_name, key_of, variable};

/// How long a presigned URL stays valid. A request only has to begin within that time.
const URL_LIFETIME: Duration = Duration::from_secs(900);
/// The part size of a multipart upload, which a larger entry needs. S3 allows 10,000 parts.
const PART_BYTES: u64 = 32 << 20;

/// The objects under one prefix of a bucket.
pub struct Bucket {
    /// The `s3://` URL that the user gave, without any query, for messages.
    pub url: String,
    bucket: rusty_s3::Bucket,
    /// The prefix of the objects' names. It is empty or ends with a slash.
    prefix: String,
    client: OnceLock<Client>,
    keys: Mutex<Option<Keys>>,
}

impl Bucket {
    pub(super) fn from_environment(url: String) -> Result<Self, SettingError> {
        let malformed = || SettingError {
            variable: URL,
            value: redact(&url),
            expected: "a folder, or s3://BUCKET/PREFIX",
        };
        let place = url.strip_prefix("s3://").ok_or_else(malformed)?;
        let (name, prefix) = place.split_once('/').unwrap_or((place, ""));
        if name.is_empty()
            || !name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        {
            return Err(malformed());
        }
        let region = variable("AWS_REGION")
            .or_else(|| variable("AWS_DEFAULT_REGION"))
            .unwrap_or("us-east-1".into());
        let (endpoint, style) =
            match variable("AWS_ENDPOINT_URL_S3").or_else(|| variable("AWS_ENDPOINT_URL")) {
                Some(endpoint) => (endpoint, UrlStyle::Path),
                // AWS's wildcard certificate does not cover a bucket name with dots.
                None if name.contains('.') => {
                    (format!("https://s3.{region}.amazonaws.com"), UrlStyle::Path)
                }
                None => (
                    format!("https://s3.{region}.amazonaws.com"),
                    UrlStyle::VirtualHost,
                ),
            };
        let bucket = parse_endpoint(&endpoint)
            .and_then(|url| rusty_s3::Bucket::new(url, style, name.to_string(), region).ok());
        let expected = "an address that starts with https:// or http://";
        let bucket = bucket.ok_or(SettingError {
            variable: "AWS_ENDPOINT_URL",
            value: redact(&endpoint),
            expected,
        })?;
        let prefix = prefix
            .split('/')
            .filter(|part| !part.is_empty())
            .map(|part| format!("{part}/"))
            .collect();
        // Some tools accept credentials in the query, so it is never shown.
        let url = url.split('?').next().unwrap_or_default().into();
        Ok(Self {
            url,
            bucket,
            prefix,
            client: OnceLock::new(),
            keys: Mutex::new(None),
        })
    }

    /// Whether the bucket has the entry for `key`.
    pub fn has(&self, key: Key) -> io::Result<bool> {
        let url = self
            .bucket
            .head_object(self.credentials()?.as_ref(), &self.object(key))
            .sign(URL_LIFETIME);
        Ok(retrying(|| self.find(Method::HEAD, &url))?.is_some())
    }

    /// Copies an entry into `folder`, and returns its file there. `None` if the bucket lacks it.
    pub fn download(&self, key: Key, label: &str, folder: &Folder) -> io::Result<Option<PathBuf>> {
        let url = self
            .bucket
            .get_object(self.credentials()?.as_ref(), &self.object(key))
            .sign(URL_LIFETIME);
        retrying(|| {
            let Some(response) = self.find(Method::GET, &url)? else {
                return Ok(None);
            };
            let body = response.into_body();
            let unknown_size =
                || Failure::Permanent(io::Error::other("it does not tell the entry's size"));
            let bytes = body.content_length().ok_or_else(unknown_size)?;
            let copied = folder.insert(key, label, bytes, |file| {
                io::copy(&mut body.into_reader(), file).map(drop)
            });
            copied.map(Some).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                    Failure::Transient(error)
                }
                _ => Failure::Permanent(error),
            })
        })
    }

    /// Uploads `file` as the entry for `key`. The entry appears whole or not at all.
    pub fn upload(&self, key: Key, file: &Path) -> io::Result<()> {
        let object = self.object(key);
        let file = File::open(file)?;
        if file.metadata()?.len() <= PART_BYTES {
            let contents = next_part(&file)?;
            let url = self
                .bucket
                .put_object(self.credentials()?.as_ref(), &object)
                .sign(URL_LIFETIME);
            return retrying(|| self.call(Method::PUT, &url, &contents)).map(drop);
        }
        self.upload_multipart(&object, &file)
    }

    fn upload_multipart(&self, object: &str, file: &File) -> io::Result<()> {
        let url = self.create_multipart_url(self.credentials()?.as_ref(), object);
        let begun = retrying(|| transport::read_text(self.call(Method::POST, &url, &[])?))?;
        let begun = CreateMultipartUpload::parse_response(&begun).map_err(io::Error::other)?;
        let outcome = self.upload_parts(object, begun.upload_id(), file);
        if outcome.is_err() {
            // Uploaded parts are billed until the upload is aborted.
            let keys = self.credentials()?;
            let url = self
                .bucket
                .abort_multipart_upload(keys.as_ref(), object, begun.upload_id())
                .sign(URL_LIFETIME);
            _ = retrying(|| self.call(Method::DELETE, &url, &[]));
        }
        outcome
    }

    fn upload_parts(&self, object: &str, upload: &str, file: &File) -> io::Result<()> {
        let mut tags = Vec::new();
        for number in 1..=file.metadata()?.len().div_ceil(PART_BYTES) {
            let part = next_part(file)?;
            let url = self
                .bucket
                .upload_part(self.credentials()?.as_ref(), object, number as u16, upload)
                .sign(URL_LIFETIME);
            let response = retrying(|| self.call(Method::PUT, &url, &part))?;
            tags.push(header(&response, "etag").unwrap_or_default().to_string());
        }
        let keys = self.credentials()?;
        let action = self.bucket.complete_multipart_upload(
            keys.as_ref(),
            object,
            upload,
            tags.iter().map(String::as_str),
        );
        let url = action.sign(URL_LIFETIME);
        let list = action.body();
        retrying(|| {
            // CompleteMultipartUpload may report an error in the body of a 200 response.
            let answer = transport::read_text(self.call(Method::POST, &url, list.as_bytes())?)?;
            match element(&answer, "Code") {
                Some(code) => Err(Failure::Transient(io::Error::other(
                    code.escape_debug().to_string(),
                ))),
                None => Ok(()),
            }
        })
    }

    /// All entries in the bucket, in no particular order.
    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        let keys = self.credentials()?;
        let mut action = self.bucket.list_objects_v2(keys.as_ref());
        action.with_prefix(self.prefix.as_str());
        action.with_delimiter("/");
        let mut entries = Vec::new();
        loop {
            let page = retrying(|| {
                transport::read_text(self.call(Method::GET, &action.sign(URL_LIFETIME), &[])?)
            })?;
            let page = ListObjectsV2::parse_response(&page).map_err(io::Error::other)?;
            entries.extend(page.contents.iter().filter_map(entry_of));
            let Some(token) = page.next_continuation_token else {
                return Ok(entries);
            };
            action.with_continuation_token(token);
        }
    }

    /// Removes an entry.
    pub fn remove(&self, key: Key) -> io::Result<()> {
        let url = self
            .bucket
            .delete_object(self.credentials()?.as_ref(), &self.object(key))
            .sign(URL_LIFETIME);
        retrying(|| self.call(Method::DELETE, &url, &[])).map(drop)
    }

    /// The URL of a CreateMultipartUpload request. `rusty_s3` would send `uploads=1` instead of
    /// `uploads`, which some servers do not recognize.
    fn create_multipart_url(&self, keys: Option<&Credentials>, object: &str) -> Url {
        let mut url = self.bucket.object_url(object);
        let Some(keys) = keys else {
            url.set_query(Some("uploads"));
            return url;
        };
        let method = rusty_s3::Method::Post;
        let region = self.bucket.region();
        let seconds = URL_LIFETIME.as_secs();
        let query = iter::once(("uploads", ""));
        sign(
            &Timestamp::now(),
            method,
            url,
            keys.key(),
            keys.secret(),
            keys.token(),
            region,
            seconds,
            query,
            iter::empty(),
        )
    }

    fn object(&self, key: Key) -> String {
        format!("{}{}", self.prefix, file_name(key))
    }

    fn client(&self) -> &Client {
        self.client.get_or_init(|| Client::new(CONNECT_TIMEOUT))
    }

    fn credentials(&self) -> io::Result<Option<Credentials>> {
        let mut held = self.keys.lock().unwrap_or_else(PoisonError::into_inner);
        let keys = match held.take().filter(Keys::are_fresh) {
            Some(keys) => keys,
            None => Keys::find(self.client(), self.bucket.region())?,
        };
        Ok(held.insert(keys).credentials.clone())
    }

    /// One attempt at a request for an object that may be missing.
    fn find(&self, method: Method, url: &Url) -> Result<Option<Response>, Failure> {
        let response = self.send(method, url, &[])?;
        if response.status() == 404 {
            Ok(None)
        } else {
            self.check(response).map(Some)
        }
    }

    /// One attempt at a request that has to succeed.
    fn call(&self, method: Method, url: &Url, body: &[u8]) -> Result<Response, Failure> {
        self.check(self.send(method, url, body)?)
    }

    fn send(&self, method: Method, url: &Url, body: &[u8]) -> Result<Response, Failure> {
        let mut request = Request {
            body,
            ..Request::new(method, url.clone(), READ_TIMEOUT)
        };
        if request.method == Method::POST {
            request
                .headers
                .push(("content-type", "application/xml".into()));
        }
        // A gateway may redirect a read to its storage. A redirect to another region is not
        // followed, since the signature is not valid there.
        let reads = matches!(request.method, Method::GET | Method::HEAD);
        Ok(self.client().send(&request, |response| {
            reads && self.other_region(response).is_none()
        })?)
    }

    /// Turns a response with an error status into a failure that names a remedy.
    fn check(&self, response: Response) -> Result<Response, Failure> {
        let remedy = match (response.status().as_u16(), self.other_region(&response)) {
            (200..=299, _) => return Ok(response),
            (_, Some(region)) => {
                format!(
                    "; the bucket is in another region, so set AWS_REGION={}",
                    region.escape_debug()
                )
            }
            (300..=400, None) => "; check AWS_REGION".into(),
            (401 | 403, None) => {
                "; check AWS_ACCESS_KEY_ID, or the role, and what it may do".into()
            }
            _ => String::new(),
        };
        Err(transport::status_failure(response, &remedy))
    }

    /// The bucket's region, if `response` says that it is not the configured one.
    fn other_region<'a>(&self, response: &'a Response) -> Option<&'a str> {
        header(response, "x-amz-bucket-region").filter(|region| *region != self.bucket.region())
    }
}

/// The entry that a listed object holds. `None` for any other object.
fn entry_of(object: &ListObjectsContent) -> Option<Entry> {
    // The prefix may come back escaped, slashes included, so the name is found by its length.
    let name_len = file_name(Key::from([0; 32])).len();
    let name = object.key.get(object.key.len().checked_sub(name_len)?..)?;
    let written = object
        .last_modified
        .as_ref()
        .and_then(|time| time.parse::<Timestamp>().ok());
    Some(Entry {
        key: key_of(name)?,
        bytes: object.size?,
        used: written
            .and_then(|time| time.try_into().ok())
            .unwrap_or(SystemTime::UNIX_EPOCH),
    })
}

fn next_part(file: &File) -> io::Result<Vec<u8>> {
    let mut part = Vec::new();
    file.take(PART_BYTES).read_to_end(&mut part)?;
    Ok(part)
}
