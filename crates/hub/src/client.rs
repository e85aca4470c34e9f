//! Asks the hub about one repository's files, and downloads them. The token goes to the endpoint's host only.

use std::io::{self, Read, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest::{Context, SHA256};
use ureq::http::Response;
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use crate::error::Problem;
use crate::id::{HubId, is_commit};
use crate::settings::Settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// Long, because a mirror may fetch a whole file before it answers.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_RENAMES: usize = 5;

const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_SEGMENT.remove(b'/');

/// A file on the hub. Its commit and its etag are safe to use as file names.
pub struct RemoteFile {
    pub path: String,
    pub commit: String,
    pub etag: String,
    size: Option<u64>,
    /// True of the files in large-file storage.
    etag_is_sha256: bool,
}

impl RemoteFile {
    pub fn allows_size(&self, size: u64) -> bool {
        self.size.is_none_or(|expected| expected == size)
    }

    fn from_headers(path: &str, response: &Response<Body>) -> Result<Self, Problem> {
        let commit = header(response, "x-repo-commit").filter(|commit| is_commit(commit));
        let linked_etag = header(response, "x-linked-etag");
        let etag = linked_etag.or(header(response, "etag")).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| !etag.is_empty() && etag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'));
        // The length of a redirect is that of its own text.
        let own_size = header(response, "content-length").filter(|_| response.status().is_success());
        Ok(Self {
            path: path.into(),
            commit: commit.ok_or_else(|| Problem::Unexpected("no valid commit".into()))?.into(),
            etag: etag.ok_or_else(|| Problem::Unexpected("no valid etag".into()))?.into(),
            size: header(response, "x-linked-size").or(own_size).and_then(|size| size.parse().ok()),
            etag_is_sha256: linked_etag.is_some() && etag.is_some_and(|etag| etag.len() == 2 * SHA256.output_len()),
        })
    }
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
}

impl Client {
    pub fn new(settings: &Settings, id: &HubId) -> Self {
        Self {
            agent: schwann_http::agent(CONNECT_TIMEOUT, SILENCE_TIMEOUT),
            endpoint: settings.endpoint.clone(),
            repository: format!("{}/{}", id.organization, id.name),
            token: settings.token.clone(),
        }
    }

    /// What the hub says of `file`, if it has it.
    pub fn describe(&self, revision: &str, file: &str) -> Result<Option<RemoteFile>, Problem> {
        let mut url = self.url(revision, file);
        for _ in 0..MAX_RENAMES {
            // The facts are on the hub's own answer, not on that of the storage it redirects to.
            let response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
            if response.status() == 404 {
                return Ok(None);
            }
            let new_name = header(&response, "location").filter(|location| location.starts_with('/'));
            match new_name.filter(|_| header(&response, "x-linked-etag").is_none()) {
                Some(location) => url = format!("{}{location}", self.origin()),
                None => return RemoteFile::from_headers(file, &response).map(Some),
            }
        }
        Err(Problem::Unexpected("too many redirects".into()))
    }

    /// Copies and checks `remote`. An error that does not come from `sink` holds a [`Problem`].
    pub fn download(&self, remote: &RemoteFile, sink: &mut impl Write, cancelled: &dyn Fn() -> bool) -> io::Result<()> {
        let damaged = |reason: String| io::Error::other(Problem::Damaged { file: remote.path.clone(), reason });
        let response = self.send(self.agent.get(self.url(&remote.commit, &remote.path))).map_err(io::Error::other)?;
        if response.status() != 200 {
            return Err(damaged(format!("HTTP {}", response.status())));
        }
        let (mut body, progress) = (response.into_body().into_reader(), progress_bar(remote));
        let (mut chunk, mut digest, mut size) = (vec![0; 1 << 18], Context::new(&SHA256), 0);
        loop {
            if cancelled() {
                return Err(io::Error::other(Problem::Cancelled));
            }
            let length = match body.read(&mut chunk) {
                Ok(0) => break,
                Ok(length) => length,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(damaged(error.to_string())),
            };
            sink.write_all(&chunk[..length])?;
            digest.update(&chunk[..length]);
            size += length as u64;
            progress.set_position(size);
        }
        if !remote.allows_size(size) {
            return Err(damaged(format!("its size, {size} bytes, is wrong")));
        }
        let digest: String = digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if remote.etag_is_sha256 && digest != remote.etag {
            return Err(damaged("its checksum is wrong".into()));
        }
        Ok(())
    }

    /// Gives a success, a redirect or a 404.
    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>, Problem> {
        if let Some(token) = self.token.as_ref().filter(|token| !token.is_empty()) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let unreachable = |reason| Problem::Unreachable { endpoint: self.endpoint.clone(), reason };
        let response = request.call().map_err(|error| unreachable(error.to_string()))?;
        match response.status().as_u16() {
            200..=399 | 404 => Ok(response),
            status @ (401 | 403) => Err(Problem::Refused(status)),
            _ => Err(unreachable(format!("HTTP {}", response.status()))),
        }
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let (revision, file) =
            (utf8_percent_encode(revision, ESCAPED_IN_SEGMENT), utf8_percent_encode(file, ESCAPED_IN_PATH));
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.repository)
    }

    /// The endpoint without its path.
    fn origin(&self) -> &str {
        let path_start = self.endpoint.match_indices('/').nth(2);
        path_start.map_or(&self.endpoint, |(start, _)| &self.endpoint[..start])
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Drawn on stderr, if that is a terminal.
fn progress_bar(remote: &RemoteFile) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left");
    let bar = remote.size.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style.expect("the template is valid"))
        .with_message(format!("Downloading {}", remote.path.escape_debug()))
        .with_finish(ProgressFinish::AndClear)
}
