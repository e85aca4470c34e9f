//! Reads the texts and images that a user names, one at a time and in constant memory.
//!
//! Nothing here fails as a whole. A file or a row that cannot be read is a document that holds its
//! error.

mod argument;
mod chat;
mod column;
mod csv;
mod decode;
mod folder;
mod format;
mod json_lines;
mod lines;
mod records;
mod rows;
mod title;

use std::collections::HashSet;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use encoding_rs::Encoding;
use indicatif::ProgressBar;
use schwann::Input;
use serde::Serialize;

pub use argument::{Source, sources};
pub use folder::files;
pub use format::{Format, is_image, is_prose, is_text};
use rows::Rows;

/// One input of a model.
pub struct Document {
    pub origin: Origin,
    pub content: Result<Content>,
    /// What its row has in the column of labels, if that was asked for.
    pub label: Option<String>,
    /// The blank rows between it and the previous document of its file.
    pub blanks_before: u64,
}

pub enum Content {
    Text(String),
    /// The file as it is.
    Image(Vec<u8>),
}

impl Content {
    /// A text is paired with `query`, if there is one.
    pub fn into_input(self, query: Option<&str>) -> Input {
        match (self, query) {
            (Self::Text(text), Some(query)) => Input::pair(query, text),
            (Self::Text(text), None) => text.into(),
            (Self::Image(file), _) => Input::image(file),
        }
    }
}

/// Where a document is from.
#[derive(Clone, Serialize)]
pub struct Origin {
    source: String,
    /// Its first line, counted from 1, unless it is a whole file.
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u64>,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source)?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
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

/// What the user has said about the text files.
#[derive(Clone, Default, PartialEq)]
pub struct Hints {
    pub format: Option<Format>,
    pub column: Option<String>,
    /// The column of labels, if those are wanted.
    pub label_column: Option<String>,
    /// Whether a language model learns from the texts.
    pub trains_language: bool,
    pub lacks_header: bool,
    /// Whether a row that repeats the header is data.
    pub keeps_repeated_headers: bool,
    pub encoding: Option<&'static Encoding>,
}

impl Hints {
    /// Whether chat data is an error. A classifier may learn from a `text` beside it, but from no
    /// column that `is_inferred`.
    fn refuses_chat(&self, is_inferred: bool) -> bool {
        self.column.is_none()
            && (self.trains_language || is_inferred && self.label_column.is_some())
    }
}

#[derive(Clone)]
pub struct Reader {
    pub hints: Hints,
    pub reads_images: bool,
    /// How a file holds its texts if neither the user nor its name says; by default as its first
    /// line suggests.
    pub plain: Option<Format>,
    /// What this run writes, which is no input even if it lies in a folder of them.
    pub outputs: Arc<[PathBuf]>,
    /// The only files to read in a folder, if not all.
    pub selection: Option<Arc<HashSet<PathBuf>>>,
    /// Counts the bytes that were read.
    pub meter: ProgressBar,
}

type Documents = Box<dyn Iterator<Item = Document>>;

impl Reader {
    pub fn new(hints: Hints, reads_images: bool) -> Self {
        Self {
            hints,
            reads_images,
            plain: None,
            outputs: Arc::default(),
            selection: None,
            meter: ProgressBar::hidden(),
        }
    }

    pub fn read(self, sources: Vec<Source>) -> impl Iterator<Item = Document> {
        sources
            .into_iter()
            .zip(1..)
            .flat_map(move |(source, place)| match source {
                Source::Text(text) => only(Document::new(
                    "argument",
                    Some(place),
                    text_of(text.as_bytes()).map(Content::Text),
                )),
                Source::Stdin => self.stream("stdin".into(), None, io::stdin()),
                Source::Path(folder) if folder.is_dir() => self.clone().folder(folder),
                Source::Path(file) => self.file(&file),
            })
    }

    /// The bytes that reading `sources` will take, unless a pipe is among them.
    pub fn size(&self, sources: &[Source]) -> Option<u64> {
        let size = |file: &Path| {
            file.metadata()
                .map_or(Some(0), |facts| facts.is_file().then_some(facts.len()))
        };
        let sizes = sources.iter().map(|source| match source {
            Source::Text(_) => Some(0),
            Source::Stdin => None,
            Source::Path(path) if path.is_dir() => folder::files(path)
                .flatten()
                .filter(|file| self.wants(file))
                .map(|file| size(&file))
                .sum(),
            Source::Path(file) => size(file),
        });
        sizes.sum()
    }

    fn file(&self, path: &Path) -> Documents {
        let name = path.display().to_string();
        match File::open(path) {
            Ok(file) => self.stream(name, Format::of(path), file),
            Err(error) => only(Document::new(
                name,
                None,
                Err(argument::cannot_open(error, self.reads_images)),
            )),
        }
    }

    fn stream(
        &self,
        name: String,
        named_format: Option<Format>,
        source: impl Read + 'static,
    ) -> Documents {
        let source = self.meter.wrap_read(source);
        let format = self.hints.format.or(named_format).or(self.plain);
        if self.reads_images {
            return only(Document::new(name, None, whole(source).map(Content::Image)));
        }
        let documents =
            decode::to_utf8(source, self.hints.encoding).and_then(|text| match format {
                Some(Format::Document) => {
                    let text = text_of(&whole(text)?)?;
                    // JSON Lines may have any name.
                    if self.hints.format.is_none() && self.hints.refuses_chat(false) {
                        json_lines::refuse_chat(
                            text.lines().next().unwrap_or_default().as_bytes(),
                        )?;
                    }
                    Ok(only(Document::new(&name, None, Ok(Content::Text(text)))))
                }
                _ => Ok(Box::new(Rows::new(&name, text, format, &self.hints)?)),
            });
        documents.unwrap_or_else(|error| only(Document::new(name, None, Err(error))))
    }
}

/// A text, and perhaps its label.
type Labelled = (String, Option<String>);

fn label_of(cell: &[u8]) -> Result<String> {
    let label = decode::utf8(cell)?.trim();
    ensure!(!label.is_empty(), "the label is empty");
    Ok(label.into())
}

fn only(document: Document) -> Documents {
    Box::new(std::iter::once(document))
}

fn whole(source: impl Read) -> Result<Vec<u8>> {
    const MAX_BYTES: u64 = 256_000_000;
    let mut bytes = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "it is too large for one input: over {} MB",
        MAX_BYTES / 1_000_000
    );
    ensure!(!bytes.is_empty(), "it is empty");
    Ok(bytes)
}

/// Without the space around it, and with the same line ends whatever system saved it.
fn text_of(bytes: &[u8]) -> Result<String> {
    let text = decode::utf8(bytes)?.trim();
    ensure!(!text.is_empty(), "the text is empty");
    Ok(if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text.into()
    })
}
