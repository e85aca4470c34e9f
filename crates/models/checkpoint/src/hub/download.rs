//! Downloads one file, goes on where a connection broke, and checks the result.
//!
//! Bytes are only ever written at their own offsets. So two hosts whose locks do not see each other
//! can work on one partial file without damaging it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest::{Context, SHA256};
use schwann_http::{Response, header};
use schwann_os::fs::{read_exact_at, write_all_at};

use crate::hub::client::{Client, RETRIES, RemoteFile};
use crate::hub::error::Problem;
use crate::hub::sleep;

const BUFFER_BYTES: usize = 1 << 18;
/// The hub's storage sends no more than 50 GB in one response.
const MAX_RESPONSE_BYTES: u64 = 20_000_000_000;
/// A shorter beginning is not worth keeping for the next run.
const MIN_KEPT_BYTES: u64 = 1 << 20;

/// Completes the file at `partial`. An error that does not come from the disk holds a [`Problem`].
pub fn download(client: &Client, remote: &RemoteFile, partial: &Path) -> io::Result<()> {
    // A crash may have damaged what an earlier run left, and only a checksum would tell.
    let can_resume = remote.etag_is_sha256 && remote.size.is_some();
    let earlier = fs::metadata(partial).map_or(0, |file| file.len());
    if earlier > remote.size.unwrap_or(0) {
        fs::remove_file(partial)?;
    }
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(partial)?;
    let start = if can_resume {
        file.metadata()?.len()
    } else {
        0
    };
    let mut transfer = Transfer {
        client,
        remote,
        file,
        position: start,
        progress: progress_bar(remote),
    };

    if let Err(error) = transfer.complete() {
        if !can_resume || transfer.position < MIN_KEPT_BYTES {
            _ = fs::remove_file(partial);
        }
        return Err(error);
    }
    let Some(defect) = transfer.defect()? else {
        return transfer.file.sync_all();
    };
    fs::remove_file(partial)?;
    if start == 0 {
        return Err(transfer.damaged(defect));
    }
    drop(transfer);
    download(client, remote, partial)
}

struct Transfer<'a> {
    client: &'a Client<'a>,
    remote: &'a RemoteFile,
    file: File,
    /// The bytes before it have been written.
    position: u64,
    progress: ProgressBar,
}

impl Transfer<'_> {
    fn complete(&mut self) -> io::Result<()> {
        let mut retries = RETRIES;
        let mut furthest = self.position;
        while self.remote.size != Some(self.position) {
            let response = self
                .client
                .get(self.remote, self.range(), &mut retries)
                .map_err(io::Error::other)?;
            let interruption = self.receive(response)?;
            if interruption.is_none() && self.remote.size.is_none() {
                break;
            }
            // Only attempts that get no further count, so any number of breaks is survived.
            if self.position > furthest {
                furthest = self.position;
                retries = RETRIES;
            } else if let Some(delay) = retries.next_delay(None) {
                sleep(delay, self.client.cancelled).map_err(io::Error::other)?;
            } else {
                return Err(self.damaged(
                    interruption.unwrap_or(format!("it ends after {} bytes", self.position)),
                ));
            }
        }
        Ok(())
    }

    fn range(&self) -> Option<String> {
        let start = self.position;
        match self.remote.size {
            Some(size) if size - start > MAX_RESPONSE_BYTES => {
                Some(format!("bytes={start}-{}", start + MAX_RESPONSE_BYTES - 1))
            }
            _ => (start > 0).then(|| format!("bytes={start}-")),
        }
    }

    /// Writes the body to the file. Gives what kept it from the body's end, if anything did.
    fn receive(&mut self, response: Response) -> io::Result<Option<String>> {
        let range = header(&response, "content-range")
            .and_then(|range| range.strip_prefix("bytes ")?.split_once('-'));
        match response.status().as_u16() {
            206 if range.is_some_and(|(start, _)| start.parse() == Ok(self.position)) => {}
            // A server may ignore the range. A body of another length is some page that stands in
            // for the file.
            200 if response
                .body()
                .content_length()
                .is_none_or(|len| self.remote.allows_size(len)) =>
            {
                self.position = 0
            }
            200 => return Ok(Some("its size is wrong".into())),
            status => {
                if matches!(status, 206 | 416) {
                    self.position = 0;
                }
                return Ok(Some(format!("HTTP {}", response.status())));
            }
        }
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            self.stop_if_cancelled()?;
            let len = match body.read(&mut buffer) {
                Ok(0) => return Ok(None),
                Ok(len) => len,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Ok(Some(error.to_string())),
            };
            if self
                .remote
                .size
                .is_some_and(|size| self.position + len as u64 > size)
            {
                self.position = 0;
                return Ok(Some("it is longer than the hub said".into()));
            }
            write_all_at(&self.file, &buffer[..len], self.position)?;
            self.position += len as u64;
            self.progress.set_position(self.position);
        }
    }

    /// What is wrong with the finished file, if anything is.
    fn defect(&self) -> io::Result<Option<String>> {
        if self.file.metadata()?.len() != self.position {
            return Ok(Some("its size is wrong".into()));
        }
        if !self.remote.etag_is_sha256 {
            return Ok(None);
        }
        let mut digest = Context::new(&SHA256);
        let mut buffer = vec![0; BUFFER_BYTES];
        for start in (0..self.position).step_by(BUFFER_BYTES) {
            self.stop_if_cancelled()?;
            let chunk = &mut buffer[..(self.position - start).min(BUFFER_BYTES as u64) as usize];
            read_exact_at(&self.file, chunk, start)?;
            digest.update(chunk);
        }
        let digest: String = digest
            .finish()
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        Ok((digest != self.remote.etag).then(|| "its checksum is wrong".into()))
    }

    fn stop_if_cancelled(&self) -> io::Result<()> {
        if (self.client.cancelled)() {
            Err(io::Error::other(Problem::Cancelled))
        } else {
            Ok(())
        }
    }

    fn damaged(&self, reason: String) -> io::Error {
        io::Error::other(Problem::Damaged {
            file: self.remote.path.clone(),
            reason,
        })
    }
}

/// Drawn on stderr, if that is a terminal.
fn progress_bar(remote: &RemoteFile) -> ProgressBar {
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left",
    );
    let bar = remote
        .size
        .map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style.expect("the template is valid"))
        .with_message(format!("Downloading {}", remote.path.escape_debug()))
        .with_finish(ProgressFinish::AndClear)
}
