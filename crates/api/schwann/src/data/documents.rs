//! Texts and images from files, as inputs of a model.

use std::path::PathBuf;
use std::sync::Arc;

use schwann_data::documents::{self, Content};

use super::{DataError, Origin, ReadOptions, Source};
use crate::log::Log;
use crate::{Error, Input};

/// One text or image of a [`Source`], or the reason why it cannot be read.
#[derive(Debug)]
#[non_exhaustive]
pub struct Document {
    /// The file and line that it is from.
    pub origin: Origin,
    /// The text or the image, as a model takes it.
    pub input: Result<Input, Error>,
    /// The blank rows between it and the previous document of its file.
    pub blanks_before: u64,
}

/// Reads texts or images from files, folders and standard input, in constant memory.
///
/// Reading never fails as a whole: a file or a row that cannot be read is a [`Document`] that holds
/// its error.
#[derive(Clone)]
pub struct DocumentReader {
    pub(super) inner: documents::DocumentReader,
    query: Option<String>,
}

impl DocumentReader {
    /// A reader of plain text, CSV and JSON Lines.
    pub fn texts(options: ReadOptions) -> Self {
        let mut inner = documents::DocumentReader::new(options);
        inner.on_note = Arc::new(|note| {
            // A bad `SCHWANN_LOG` is reported when a model is opened.
            let log = Log::from_environment().unwrap_or(Log::Warn);
            log.warn(note.into());
        });
        Self { inner, query: None }
    }

    /// A reader that takes each file as one image.
    pub fn images() -> Self {
        let mut reader = Self::texts(ReadOptions::default());
        reader.inner.reads_images = true;
        reader
    }

    /// Makes each text the second of a [pair](Input::pair) whose first is `query`.
    #[must_use]
    pub fn query(mut self, query: impl Into<String>) -> Self {
        self.query = Some(query.into());
        self
    }

    /// Skips `files` in folders, so that a program does not read what it is writing.
    #[must_use]
    pub fn exclude(mut self, files: Vec<PathBuf>) -> Self {
        self.inner.outputs = files.into();
        self
    }

    /// Calls `report` with each guess that the user should know of, such as the column that was
    /// chosen. By default these are warnings on standard error.
    #[must_use]
    pub fn on_note(mut self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.inner.on_note = Arc::new(report);
        self
    }

    /// Calls `report` with the size in bytes of each block that has been read.
    #[must_use]
    pub fn on_progress(mut self, report: impl Fn(u64) + Send + Sync + 'static) -> Self {
        self.inner.on_progress = Arc::new(report);
        self
    }

    /// The bytes that reading `sources` will take, unless a pipe is among them.
    pub fn total_bytes(&self, sources: &[Source]) -> Option<u64> {
        self.inner.total_bytes(sources)
    }

    /// The documents of `sources`, in order. Each is read when the iterator reaches it.
    pub fn read(self, sources: Vec<Source>) -> impl Iterator<Item = Document> {
        let Self { inner, query } = self;
        inner.read(sources).map(move |document| Document {
            origin: document.origin,
            input: match (document.content, &query) {
                (Ok(Content::Text(text)), Some(query)) => Ok(Input::pair(query, text)),
                (Ok(Content::Text(text)), None) => Ok(text.into()),
                (Ok(Content::Image(file)), _) => Ok(Input::image(file)),
                (Err(error), _) => Err(DataError::Document(error).into()),
            },
            blanks_before: document.blanks_before,
        })
    }
}
