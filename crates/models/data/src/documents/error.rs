//! Why a file, or one of its rows, gives no document.

use std::io;

/// Why a file, or one of its rows, gives no document. The message is meant to follow the
/// document's [origin](super::Origin).
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum DocumentError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("there is no such file or folder; if it is a text, give `--text`")]
    NoSuchTextFile,
    #[error("there is no such file or folder; this model reads images")]
    NoSuchImageFile,
    #[error("cannot open it: {0}")]
    Open(String),
    #[error("cannot read on from here: {0}")]
    ReadInterrupted(io::Error),
    #[error("the folder holds no {0}, which this model reads")]
    NoMatchingFiles(&'static str),
    #[error("it is too large for one input: over {max_megabytes} MB")]
    TooLarge { max_megabytes: u64 },
    #[error("it is empty")]
    EmptyFile,
    #[error("it holds no text")]
    NoText,
    #[error("the text is empty")]
    EmptyText,
    #[error("the label is empty")]
    EmptyLabel,

    #[error("it is {0}")]
    NotText(&'static str),
    #[error(
        "it seems to be UTF-16 without a byte-order mark; give `--encoding {encoding}`, or save it as UTF-8"
    )]
    UnmarkedUtf16 { encoding: &'static str },
    #[error(
        "the byte {byte:#04x} is not UTF-8; save the file as UTF-8, or name its encoding, such as `--encoding windows-1252`"
    )]
    NotUtf8 { byte: u8 },

    #[error("{count} columns are named `{name}`; rename all but one")]
    DuplicateColumn { name: String, count: usize },
    #[error("it is not clear which column holds the text; give `--column` one of {columns}")]
    AmbiguousColumn { columns: String },
    #[error("there is no column `{name}`; give `--column` one of {columns}")]
    NoTextColumn { name: String, columns: String },
    #[error("there is no column `{name}` beside the text; give `--label-column` one of {columns}")]
    NoLabelColumn { name: String, columns: String },
    #[error(
        "the rows hold {fields}, and training on chat data is not supported; write each example as one text, and name its \
         column with `--column`"
    )]
    ChatData { fields: String },

    #[error(
        "line {line} does not look like a header; name the column of text with `--column`, or give `--no-header`"
    )]
    NotAHeader { line: u64 },
    #[error(
        "line {line} may be the header or a title above it; name the column of text with `--column`"
    )]
    HeaderOrTitle { line: u64 },
    #[error(
        "if the header is on line {line}, give `--column {column}`; if not, give `--column` another name"
    )]
    HeaderOrData { line: u64, column: String },
    #[error(
        "the table has {expected} columns, but this row has {found}; put a text in quotes if it holds the separator or a line break"
    )]
    RowWidth { expected: usize, found: usize },
    #[error("a quoted cell is not closed where it ends; write a quote inside one as two (\"\")")]
    UnclosedQuote,

    #[error("it is a JSON array, and not JSON Lines; convert it with `jq -c '.[]'`")]
    JsonArray,
    #[error("its JSON is spread over lines; put each object on one, as `jq -c .` does")]
    MultilineJson,
    #[error("its lines are not JSON objects with a field of text")]
    NoJsonObjects,
    #[error("the line is not JSON: {0}")]
    InvalidJson(String),
    #[error("the line is neither a JSON object nor a string")]
    NotObjectOrString,
    #[error("the object has no field `{0}`")]
    NoField(String),
    #[error("`{field}` is {value}, and not a string")]
    NotAString { field: String, value: String },
    #[error("the label is missing: `{0}` is null")]
    NullLabel(String),
    #[error("`{field}` is {value}, and not one label")]
    NotALabel { field: String, value: String },
}

pub(super) type Result<T, E = DocumentError> = std::result::Result<T, E>;
