//! Opens each source and hands it to the parser of its format.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::rows::Rows;
use super::{
    Content, Document, DocumentError, Encoding, Format, Result, Source, encoding, folder,
    json_lines, text_of,
};

/// How text files are laid out. What is left unset is worked out from each file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReadOptions {
    /// How a file holds its texts. By default its extension decides, or else its first line.
    pub format: Option<Format>,
    /// The column or JSON field that holds the text. By default `text`, or the only one with text.
    pub column: Option<String>,
    /// Whether the first row of a table is data. The columns are then named 1, 2 and so on.
    pub no_header: bool,
    /// The encoding of files that have no byte-order mark. By default UTF-8.
    pub encoding: Option<Encoding>,
}

/// Reads documents from [sources](Source).
#[derive(Clone)]
pub struct DocumentReader {
    /// How text files are laid out.
    pub options: ReadOptions,
    /// Whether each file is an image rather than text.
    pub reads_images: bool,
    /// The column of labels, if labels are wanted.
    pub label_column: Option<String>,
    /// Whether a language model is trained on the texts, which makes chat data an error.
    pub trains_language: bool,
    /// Whether a row that repeats the header is data.
    pub keeps_repeated_headers: bool,
    /// The format of a file if neither the options nor its extension give one. By default its
    /// first line decides.
    pub fallback_format: Option<Format>,
    /// Files that are skipped in folders, because the caller is writing them.
    pub outputs: Arc<[PathBuf]>,
    /// The only files to read in a folder, if not all.
    pub selection: Option<Arc<HashSet<PathBuf>>>,
    /// Is told each guess that the user should know of, such as the column that was chosen.
    pub on_note: Arc<dyn Fn(&str) + Send + Sync>,
    /// Is told the size in bytes of each block that has been read.
    pub on_progress: Arc<dyn Fn(u64) + Send + Sync>,
}

pub(super) type Documents = Box<dyn Iterator<Item = Document> + Send>;

impl DocumentReader {
    /// A reader of unlabelled texts, which reports neither notes nor progress.
    pub fn new(options: ReadOptions) -> Self {
        Self {
            options,
            reads_images: false,
            label_column: None,
            trains_language: false,
            keeps_repeated_headers: false,
            fallback_format: None,
            outputs: Arc::default(),
            selection: None,
            on_note: Arc::new(|_| {}),
            on_progress: Arc::new(|_| {}),
        }
    }

    /// The documents of `sources`, in order. Each is read when the iterator reaches it.
    pub fn read(self, sources: Vec<Source>) -> impl Iterator<Item = Document> {
        let numbered = sources.into_iter().zip(1..);
        numbered.flat_map(move |(source, number)| match source {
            Source::Text(text) => {
                let content = text_of(text.as_bytes()).map(Content::Text);
                single(Document::new("argument", Some(number), content))
            }
            Source::Stdin => self.read_stream("stdin", None, io::stdin()),
            Source::Path(folder) if folder.is_dir() => self.clone().read_folder(folder),
            Source::Path(file) => self.read_file(&file),
        })
    }

    /// The bytes that reading `sources` will take, unless a pipe is among them.
    pub fn total_bytes(&self, sources: &[Source]) -> Option<u64> {
        let mut total = 0;
        for source in sources {
            match source {
                Source::Text(_) => {}
                Source::Stdin => return None,
                Source::Path(path) if path.is_dir() => {
                    for file in folder::files(path).flatten() {
                        if self.wants(&file) {
                            total += file_size(&file)?;
                        }
                    }
                }
                Source::Path(file) => total += file_size(file)?,
            }
        }
        Some(total)
    }

    pub(super) fn note(&self, note: &str) {
        (self.on_note)(note);
    }

    /// Whether chat data is an error even beside a column named `text`.
    pub(super) fn refuses_chat(&self) -> bool {
        self.options.column.is_none() && self.trains_language
    }

    /// Whether chat data is an error when the text column has to be inferred. A classifier may
    /// learn from a `text` column beside chat data, but from no column that is a guess.
    pub(super) fn refuses_chat_when_inferring(&self) -> bool {
        self.options.column.is_none() && (self.trains_language || self.label_column.is_some())
    }

    pub(super) fn read_file(&self, path: &Path) -> Documents {
        let name = path.display().to_string();
        match File::open(path) {
            Ok(file) => self.read_stream(&name, Format::of(path), file),
            Err(error) => failed(&name, self.open_error(&error)),
        }
    }

    fn open_error(&self, error: &io::Error) -> DocumentError {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename => {
                if self.reads_images {
                    DocumentError::NoSuchImageFile
                } else {
                    DocumentError::NoSuchTextFile
                }
            }
            _ => DocumentError::Open(error.to_string()),
        }
    }

    fn read_stream(
        &self,
        name: &str,
        extension_format: Option<Format>,
        stream: impl Read + Send + 'static,
    ) -> Documents {
        let stream = Metered {
            stream,
            on_progress: self.on_progress.clone(),
        };
        if self.reads_images {
            let content = read_whole(stream).map(Content::Image);
            return single(Document::new(name, None, content));
        }
        let format = self.options.format.or(extension_format);
        self.read_texts(name, format.or(self.fallback_format), stream)
            .unwrap_or_else(|error| failed(name, error))
    }

    fn read_texts(
        &self,
        name: &str,
        format: Option<Format>,
        stream: impl Read + Send + 'static,
    ) -> Result<Documents> {
        let stream = encoding::to_utf8(stream, self.options.encoding)?;
        if format != Some(Format::Document) {
            return Ok(Box::new(Rows::new(name, stream, format, self)?));
        }
        let text = text_of(&read_whole(stream)?)?;
        // A JSON Lines file may have any extension.
        if self.options.format.is_none() && self.refuses_chat() {
            json_lines::refuse_chat(text.lines().next().unwrap_or_default().as_bytes())?;
        }
        Ok(single(Document::new(name, None, Ok(Content::Text(text)))))
    }
}

/// Reports the bytes that are read through it.
struct Metered<R> {
    stream: R,
    on_progress: Arc<dyn Fn(u64) + Send + Sync>,
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        (self.on_progress)(count as u64);
        Ok(count)
    }
}

/// None for a pipe or a device, and 0 for a file that cannot be opened.
fn file_size(file: &Path) -> Option<u64> {
    match file.metadata() {
        Ok(metadata) => metadata.is_file().then_some(metadata.len()),
        Err(_) => Some(0),
    }
}

fn single(document: Document) -> Documents {
    Box::new(std::iter::once(document))
}

/// The one document that stands for a file or folder that cannot be read.
pub(super) fn failed(name: &str, error: DocumentError) -> Documents {
    single(Document::new(name, None, Err(error)))
}

fn read_whole(stream: impl Read) -> Result<Vec<u8>> {
    const MAX_BYTES: u64 = 256_000_000;
    let mut bytes = Vec::new();
    stream.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(DocumentError::TooLarge {
            max_megabytes: MAX_BYTES / 1_000_000,
        });
    }
    if bytes.is_empty() {
        return Err(DocumentError::EmptyFile);
    }
    Ok(bytes)
}
