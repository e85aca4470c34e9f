//! Cuts text into numbered lines at LF, CRLF or CR, and lets its reader look ahead.

use std::collections::VecDeque;
use std::io::{self, BufRead};

/// The most that one line or one record may take, so that memory is bounded whatever a file holds.
pub const MAX_BYTES: usize = 64_000_000;

pub struct Lines {
    /// None once the stream has ended, and is not read again: a terminal would go on after Ctrl-D.
    source: Option<Box<dyn BufRead + Send>>,
    ahead: VecDeque<Vec<u8>>,
    consumed: u64,
    /// An LF that comes next belongs to the last line. Waiting to see would hold that line back.
    is_after_cr: bool,
    failure: Option<io::Error>,
}

impl Lines {
    pub fn new(source: Box<dyn BufRead + Send>) -> Self {
        Self {
            source: Some(source),
            ahead: VecDeque::new(),
            consumed: 0,
            is_after_cr: false,
            failure: None,
        }
    }

    /// The number of the next line, counted from 1.
    pub fn number(&self) -> u64 {
        self.consumed + 1
    }

    /// The line that is `distance` after the next, without its end.
    pub fn peek(&mut self, distance: usize) -> Option<&[u8]> {
        while self.ahead.len() <= distance {
            let mut source = self.source.take()?;
            let mut line = Vec::new();
            match self.read(&mut source, &mut line) {
                Ok(true) => self.source = Some(source),
                Ok(false) if line.is_empty() => return None,
                Ok(false) => {}
                Err(error) => {
                    self.failure = Some(error);
                    return None;
                }
            }
            // Files that were joined with `cat` have a byte-order mark at each seam.
            self.ahead.push_back(
                line.strip_prefix("\u{feff}".as_bytes())
                    .map(Vec::from)
                    .unwrap_or(line),
            );
        }
        Some(&self.ahead[distance])
    }

    /// Consumes lines that were peeked at.
    pub fn advance(&mut self, count: usize) {
        self.ahead.drain(..count);
        self.consumed += count as u64;
    }

    /// Consumes the blank lines that come next, and returns their number.
    pub fn skip_blanks(&mut self) -> u64 {
        let start = self.consumed;
        while self.peek(0).is_some_and(is_blank) {
            self.advance(1);
        }
        self.consumed - start
    }

    /// Why the lines ended early, if they did.
    pub fn take_failure(&mut self) -> Option<io::Error> {
        self.failure.take()
    }

    /// Appends the next line to `line`, and returns whether a line break ended it.
    fn read(&mut self, source: &mut dyn BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
        while line.len() <= MAX_BYTES {
            let bytes = source.fill_buf()?;
            if bytes.is_empty() {
                return Ok(false);
            }
            let start = usize::from(std::mem::take(&mut self.is_after_cr) && bytes[0] == b'\n');
            let end = (start..bytes.len()).find(|&index| matches!(bytes[index], b'\n' | b'\r'));
            line.extend_from_slice(&bytes[start..end.unwrap_or(bytes.len())]);
            self.is_after_cr = end.is_some_and(|end| bytes[end] == b'\r');
            let used = end.map_or(bytes.len(), |end| end + 1);
            source.consume(used);
            if end.is_some() {
                return Ok(true);
            }
        }
        Err(io::Error::other(format!(
            "a line is longer than {} MB",
            MAX_BYTES / 1_000_000
        )))
    }
}

pub fn is_blank(text: &[u8]) -> bool {
    str::from_utf8(text).is_ok_and(|text| text.trim().is_empty())
}
