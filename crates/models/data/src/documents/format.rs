//! What a file's name says about its contents.

use std::path::Path;

/// How a file holds its texts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// One text in each line.
    Lines,
    /// The whole file is one text.
    Document,
    /// One text in each row of a table with commas, tabs, semicolons or bars between its cells.
    Csv,
    /// One JSON object or string in each line.
    Jsonl,
}

impl Format {
    /// The format that the extension of `path` implies. None for `.txt`, in which spreadsheets and
    /// logs save tables and JSON too.
    pub(super) fn of(path: &Path) -> Option<Self> {
        match extension(path).as_str() {
            "csv" | "tsv" => Some(Self::Csv),
            "jsonl" | "ndjson" | "json" => Some(Self::Jsonl),
            "md" | "markdown" | "rst" => Some(Self::Document),
            _ => None,
        }
    }
}

/// Whether a file in a folder is read for its texts. A `.json` file there is seldom data.
pub fn is_text(path: &Path) -> bool {
    let extension = extension(path);
    extension == "txt" || extension != "json" && Format::of(path).is_some()
}

/// Whether the file is one text, rather than a collection of texts.
pub fn is_prose(path: &Path) -> bool {
    Format::of(path) == Some(Format::Document)
}

/// Whether the file is named like an image. Formats that cannot be decoded count too, so that they
/// are reported and not skipped.
pub fn is_image(path: &Path) -> bool {
    [
        "jpg", "jpeg", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "heic", "heif", "avif",
    ]
    .contains(&extension(path).as_str())
}

/// Whether `path` has an extension that users give as input, readable or not.
pub(super) fn is_familiar(path: &Path) -> bool {
    const OTHERS: [&str; 11] = [
        "json", "xlsx", "xls", "ods", "docx", "doc", "pdf", "html", "parquet", "gz", "zip",
    ];
    is_text(path) || is_image(path) || OTHERS.contains(&extension(path).as_str())
}

fn extension(path: &Path) -> String {
    path.extension()
        .unwrap_or_default()
        .to_string_lossy()
        .to_ascii_lowercase()
}
