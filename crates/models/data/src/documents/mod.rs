//! Reads texts and images from files, folders and standard input, one at a time and in constant
//! memory.
//!
//! Reading never fails as a whole. A file or a row that cannot be read is a document that holds its
//! error.

mod chat;
mod column;
mod csv;
mod encoding;
mod error;
mod folder;
mod format;
mod json_lines;
mod lines;
mod reader;
mod records;
mod rows;
mod source;
mod title;

use std::fmt;

pub use encoding::Encoding;
pub use error::DocumentError;
use error::Result;
pub use folder::files;
pub use format::{Format, is_image, is_prose, is_text};
pub use reader::{DocumentReader, ReadOptions};
use serde::Serialize;
pub use source::Source;

/// One text or image, or the reason why it cannot be read.
pub struct Document {
    /// The file and line that it is from.
    pub origin: Origin,
    /// The text or the image.
    pub content: Result<Content>,
    /// Its row's cell in the label column, if the reader has one.
    pub label: Option<String>,
    /// The blank rows between it and the previous document of its file.
    pub blanks_before: u64,
}

impl Document {
    fn new(source: impl ToString, line: Option<u64>, content: Result<Content>) -> Self {
        Self {
            origin: Origin {
                source: source.to_string(),
                line,
            },
            content,
            label: None,
            blanks_before: 0,
        }
    }
}

/// What a document holds.
pub enum Content {
    /// A text, trimmed and with LF line ends.
    Text(String),
    /// The contents of an image file, not yet decoded.
    Image(Vec<u8>),
}

/// The file and line that a document is from. It prints as `reviews.csv:12`.
#[derive(Clone, Debug, Serialize)]
pub struct Origin {
    source: String,
    /// The document's first line, counted from 1, unless it is a whole file.
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u64>,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}", self.source),
            None => f.write_str(&self.source),
        }
    }
}

/// What one row of a table or one JSON object holds.
struct Example {
    text: String,
    label: Option<String>,
}

fn label_of(cell: &[u8]) -> Result<String> {
    let label = encoding::utf8(cell)?.trim();
    if label.is_empty() {
        return Err(DocumentError::EmptyLabel);
    }
    Ok(label.into())
}

/// `bytes` as trimmed text, with LF line ends whatever system saved it.
fn text_of(bytes: &[u8]) -> Result<String> {
    let text = encoding::utf8(bytes)?.trim();
    if text.is_empty() {
        return Err(DocumentError::EmptyText);
    }
    Ok(if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text.into()
    })
}

/// The first 60 characters of `text` on one line, to quote in a message or a table.
pub fn excerpt(text: &str) -> String {
    const MAX_LENGTH: usize = 60;
    let mut characters = text
        .split_whitespace()
        .flat_map(|word| " ".chars().chain(word.chars()))
        .skip(1);
    let start: String = characters.by_ref().take(MAX_LENGTH).collect();
    if characters.next().is_some() {
        start + "..."
    } else {
        start
    }
}
