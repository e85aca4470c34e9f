//! Asks the hub about one repository's files, and tries again after a transient error.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use schwann_http::{
    Backoff, Method, Request, Response, Url, header, is_transient_status, retry_after,
};
use serde::Deserialize;

use crate::hub::error::Problem;
use crate::hub::settings::Settings;
use crate::hub::{Cancelled, sleep, warn};
use crate::model_name::{HubId, is_commit};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// Long, because a mirror may fetch a whole file before it answers.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
/// The total covers the hub's rate limit, which counts in windows of five minutes.
pub const RETRIES: Backoff = Backoff::new(5, Duration::from_secs(330));
/// The timeout and the retries while a cached model could be used instead.
const BRIEF_READ_TIMEOUT: Duration = Duration::from_secs(10);
const BRIEF_RETRIES: Backoff = Backoff::new(1, Duration::from_secs(2));

/// A mirror may send a client on to the hub itself, which then needs the token.
const HUB_ORIGINS: [&str; 2] = ["https://huggingface.co", "https://hf.co"];

const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_SEGMENT.remove(b'/');

/// A file on the hub. Its commit and its etag are safe to use as file names.
#[derive(Clone)]
pub struct RemoteFile {
    pub path: String,
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
    /// True of the files in large-file storage.
    pub etag_is_sha256: bool,
}

impl RemoteFile {
    pub fn allows_size(&self, size: u64) -> bool {
        self.size.is_none_or(|expected| expected == size)
    }

    fn from_headers(path: &str, response: &Response) -> Result<Self, Problem> {
        let linked_etag = header(response, "x-linked-etag");
        let etag = linked_etag
            .or(header(response, "etag"))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| {
            !etag.is_empty() && etag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        });
        // The length of a redirect is that of its own text.
        let own_size =
            header(response, "content-length").filter(|_| response.status().is_success());
        Ok(Self {
            path: path.into(),
            commit: commit_in(response).ok_or(Problem::Unexpected("no valid commit"))?,
            etag: etag.ok_or(Problem::Unexpected("no valid etag"))?.into(),
            size: header(response, "x-linked-size")
                .or(own_size)
                .and_then(|size| size.parse().ok()),
            etag_is_sha256: linked_etag.is_some() && etag.is_some_and(|etag| etag.len() == 64),
        })
    }
}

/// What the server says of a file.
pub enum Answer {
    Found(RemoteFile),
    /// The hub has confirmed that this commit has no such file.
    NoEntry {
        commit: String,
    },
    /// A 404 that does not say what is missing. Mirrors give it for a missing file, and broken
    /// gateways for anything.
    NotFound,
}

pub struct Client<'a> {
    http: schwann_http::Client,
    settings: &'a Settings,
    endpoint: Url,
    repository: String,
    pub cancelled: Cancelled<'a>,
    /// Whether a cached model could serve instead, so that waiting for the hub is of little use.
    pub has_fallback: Cell<bool>,
    is_token_rejected: Cell<bool>,
    /// Whether this server has been seen to mark a missing file with `EntryNotFound`.
    sends_error_codes: Cell<bool>,
    listing: OnceCell<Option<BTreeSet<String>>>,
}

impl<'a> Client<'a> {
    pub fn new(
        settings: &'a Settings,
        id: &HubId,
        cancelled: Cancelled<'a>,
    ) -> Result<Self, Problem> {
        let endpoint = schwann_http::parse_endpoint(&settings.endpoint);
        Ok(Self {
            http: schwann_http::Client::new(CONNECT_TIMEOUT),
            settings,
            endpoint: endpoint
                .ok_or_else(|| Problem::Endpoint(schwann_http::redact(&settings.endpoint)))?,
            repository: id.repository(),
            cancelled,
            has_fallback: Cell::new(false),
            is_token_rejected: Cell::new(false),
            sends_error_codes: Cell::new(false),
            listing: OnceCell::new(),
        })
    }

    /// Asks for the metadata of `file` at `revision`.
    pub fn head(&self, revision: &str, file: &str) -> Result<Answer, Problem> {
        let usual_timeout = if self.has_fallback.get() {
            BRIEF_READ_TIMEOUT
        } else {
            READ_TIMEOUT
        };
        let timeout = self.settings.etag_timeout.unwrap_or(usual_timeout);
        let request = Request::new(Method::HEAD, self.file_url(revision, file), timeout);
        let response = self.send(request, &mut self.retries())?;
        let answer = match (
            response.status().as_u16(),
            header(&response, "x-error-code"),
            commit_in(&response),
        ) {
            (404, Some("RevisionNotFound"), _) => return Err(Problem::NoRevision(revision.into())),
            (404, Some("RepoNotFound"), _) => return Err(Problem::Refused(404)),
            (404, Some("EntryNotFound"), Some(commit)) => {
                self.sends_error_codes.set(true);
                Answer::NoEntry { commit }
            }
            (404, ..) => Answer::NotFound,
            _ => Answer::Found(RemoteFile::from_headers(file, &response)?),
        };
        match &answer {
            Answer::Found(RemoteFile { commit, .. }) | Answer::NoEntry { commit }
                if is_commit(revision) && !commit.eq_ignore_ascii_case(revision) =>
            {
                Err(Problem::Unexpected("another commit than was asked for"))
            }
            _ => Ok(answer),
        }
    }

    pub fn sends_error_codes(&self) -> bool {
        self.sends_error_codes.get()
    }

    /// All files of `commit`, if the server lists them. It is asked once, so a client serves one
    /// commit.
    pub fn listing(&self, commit: &str) -> Result<Option<&BTreeSet<String>>, Problem> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        if self.listing.get().is_none() {
            let url = self.url(&format!("api/models/{}/revision/{commit}", self.repository));
            let request = Request::new(Method::GET, url, BRIEF_READ_TIMEOUT);
            let mut retries = BRIEF_RETRIES;
            let text = match self.send(request, &mut retries) {
                Ok(mut response) => response.body_mut().read_to_vec().unwrap_or_default(),
                Err(Problem::Cancelled) => return Err(Problem::Cancelled),
                Err(_) => Vec::new(),
            };
            let info = serde_json::from_slice::<Info>(&text)
                .ok()
                .filter(|info| info.sha.eq_ignore_ascii_case(commit));
            _ = self.listing.set(info.map(|info| {
                info.siblings
                    .into_iter()
                    .map(|file| file.rfilename)
                    .collect()
            }));
        }
        Ok(self.known_listing())
    }

    /// The [`Self::listing`], if it has been fetched.
    pub fn known_listing(&self) -> Option<&BTreeSet<String>> {
        self.listing.get()?.as_ref()
    }

    /// Begins to download `remote`, or the part that the value of a `Range` header names.
    pub fn get(
        &self,
        remote: &RemoteFile,
        range: Option<String>,
        retries: &mut Backoff,
    ) -> Result<Response, Problem> {
        let timeout = self.settings.download_timeout.unwrap_or(READ_TIMEOUT);
        let mut request = Request::new(
            Method::GET,
            self.file_url(&remote.commit, &remote.path),
            timeout,
        );
        if let Some(range) = range {
            request.headers.push(("range", range));
        }
        self.send(request, retries)
    }

    pub fn retries(&self) -> Backoff {
        if self.has_fallback.get() {
            BRIEF_RETRIES
        } else {
            RETRIES
        }
    }

    /// Sends `request` with the token, and without it if the token is rejected. Returns a success,
    /// a redirect that describes a file, a 404 or a 416.
    fn send(&self, request: Request, retries: &mut Backoff) -> Result<Response, Problem> {
        let token = self
            .settings
            .token
            .as_ref()
            .filter(|_| !self.is_token_rejected.get());
        let bearer = token.map(|token| format!("Bearer {token}"));
        let with_token = Request {
            authorization: bearer.as_deref(),
            trusted: &HUB_ORIGINS,
            ..request.clone()
        };
        let outcome = self.send_until_answered(&with_token, retries);
        // An expired token is refused even for a public file.
        if bearer.is_some() && matches!(outcome, Err(Problem::Refused(401))) {
            let anonymous = self.send_until_answered(&request, retries)?;
            // A private repository may look missing to an anonymous client.
            if anonymous.status() != 404 || commit_in(&anonymous).is_some() {
                self.is_token_rejected.set(true);
                return Ok(anonymous);
            }
        }
        outcome
    }

    fn send_until_answered(
        &self,
        request: &Request,
        retries: &mut Backoff,
    ) -> Result<Response, Problem> {
        // A file's metadata is on the hub's own redirect, and not on the answer of the storage that
        // it leads to.
        let follows = |response: &Response| {
            let has_own_etag = commit_in(response).is_some() && header(response, "etag").is_some();
            let is_relative =
                header(response, "location").is_some_and(|location| location.starts_with('/'));
            let has_etag = has_own_etag || header(response, "x-linked-etag").is_some();
            // The size of a small file is only at the end of the hub's relative redirect.
            let describes_file =
                has_etag && (!is_relative || header(response, "x-linked-size").is_some());
            request.method != Method::HEAD || !describes_file
        };
        let mut may_time_out_again = !self.has_fallback.get();
        loop {
            let (reason, delay) = match self.http.send(request, follows) {
                Ok(response) => match response.status().as_u16() {
                    200..=399 | 404 | 416 => return Ok(response),
                    status @ (401 | 403) => return Err(Problem::Refused(status)),
                    _ => {
                        let delay = is_transient_status(&response)
                            .then(|| retries.next_delay(retry_after(&response)));
                        (format!("HTTP {}", response.status()), delay.flatten())
                    }
                },
                Err(error) => {
                    let is_hopeless =
                        error.is_timeout() && !std::mem::take(&mut may_time_out_again);
                    let delay =
                        (error.is_transient() && !is_hopeless).then(|| retries.next_delay(None));
                    (error.to_string(), delay.flatten())
                }
            };
            let Some(delay) = delay else {
                return Err(Problem::Unreachable {
                    endpoint: schwann_http::redact(&self.settings.endpoint),
                    reason,
                });
            };
            if delay >= Duration::from_secs(10) {
                warn(&format!(
                    "the hub answers {reason}; trying again in {} s, as it asks",
                    delay.as_secs()
                ));
            }
            sleep(delay, self.cancelled)?;
        }
    }

    fn file_url(&self, revision: &str, file: &str) -> Url {
        let revision = utf8_percent_encode(revision, ESCAPED_IN_SEGMENT);
        let file = utf8_percent_encode(file, ESCAPED_IN_PATH);
        self.url(&format!("{}/resolve/{revision}/{file}", self.repository))
    }

    fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        url.set_path(&format!(
            "{}/{path}",
            self.endpoint.path().trim_end_matches('/')
        ));
        url
    }
}

fn commit_in(response: &Response) -> Option<String> {
    header(response, "x-repo-commit")
        .filter(|commit| is_commit(commit))
        .map(String::from)
}
