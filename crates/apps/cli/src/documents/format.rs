//! What a file's name says about its contents.

use std::path::Path;

use clap::ValueEnum;

/// How a file holds its texts.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Lines,
    Document,
    Csv,
    Jsonl,
}

impl Format {
    /// None for `.txt`, in which spreadsheets and logs save tables and JSON too.
    pub(super) fn of(path: &Path) -> Option<Self> {
        match extension(path).as_str() {
            "csv" | "tsv" => Some(Self::Csv),
            "jsonl" | "ndjson" | "json" => Some(Self::Jsonl),
            "md" | "markdown" | "rst" => Some(Self::Document),
            _ => None,
        }
    }
}

/// A `.json` file in a folder is seldom data.
pub fn is_text(path: &Path) -> bool {
    let extension = extension(path);
    extension == "txt" || extension != "json" && Format::of(path).is_some()
}

/// Whether it is one document, and no collection of texts.
pub fn is_prose(path: &Path) -> bool {
    Format::of(path) == Some(Format::Document)
}

/// Formats that cannot be decoded count too, so that they are reported and not passed over.
pub fn is_image(path: &Path) -> bool {
    [
        "jpg", "jpeg", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "heic", "heif", "avif",
    ]
    .contains(&extension(path).as_str())
}

/// Whether people give files of this kind, readable or not.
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
