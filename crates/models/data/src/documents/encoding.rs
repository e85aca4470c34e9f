//! Turns a file's bytes into UTF-8, or says what it is instead of text.
//!
//! No encoding is guessed: a wrong guess gives well-formed nonsense, and so a wrong answer that
//! nobody sees.

use std::io::{BufRead, BufReader, Read};

use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{DocumentError, Result};

/// The character encoding of a text file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Encoding(&'static encoding_rs::Encoding);

impl Encoding {
    /// The encoding that browsers know by `name`, such as `windows-1252` or `shift_jis`.
    pub fn from_name(name: &str) -> Option<Self> {
        encoding_rs::Encoding::for_label_no_replacement(name.as_bytes()).map(Self)
    }
}

const AN_IMAGE: &str = "an image, and this model reads text";

/// The magic numbers of files that get mistaken for text, each with what to tell the user.
const SIGNATURES: [(&[u8], &str); 12] = [
    (
        b"PK\x03\x04",
        "an Excel workbook, a Word document or another zip archive; save it as CSV or as plain text",
    ),
    (
        b"\xd0\xcf\x11\xe0",
        "an Excel workbook or a Word document; save it as CSV or as plain text",
    ),
    (b"%PDF-", "a PDF; save its text as plain text"),
    (b"{\\rtf", "rich text (RTF); save it as plain text"),
    (
        b"PAR1\x15",
        "a Parquet file; export it as CSV or JSON Lines",
    ),
    (
        b"\x1f\x8b",
        "compressed with gzip; unpack it, or pipe it through `zcat`",
    ),
    (b"\x93NUMPY", "a NumPy array, which `schwann run` takes"),
    (b"\xff\xfe\0\0", "UTF-32; save it as UTF-8"),
    (b"\0\0\xfe\xff", "UTF-32; save it as UTF-8"),
    (b"\x89PNG", AN_IMAGE),
    (b"\xff\xd8\xff", AN_IMAGE),
    (b"GIF89a", AN_IMAGE),
];

/// Decodes `source`. A byte-order mark overrules `stated`. UTF-8 passes unchecked, so that a bad
/// byte spoils only its own row.
pub fn to_utf8(
    source: impl Read + Send + 'static,
    stated: Option<Encoding>,
) -> Result<Box<dyn BufRead + Send>> {
    let mut source = BufReader::new(source);
    // Only what has come so far, so that a slow writer is not waited for.
    let head = source.fill_buf()?;
    if let Some((_, kind)) = SIGNATURES.iter().find(|(start, _)| head.starts_with(start)) {
        return Err(DocumentError::NotText(kind));
    }
    let stated = stated.map_or(UTF_8, |encoding| encoding.0);
    let (encoding, mark_length) = encoding_rs::Encoding::for_bom(head).unwrap_or((stated, 0));
    if encoding.is_ascii_compatible() {
        expect_text(head)?;
    }
    source.consume(mark_length);
    if encoding == UTF_8 {
        return Ok(Box::new(source));
    }
    let decoder = DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding))
        .bom_sniffing(false)
        .build(source);
    Ok(Box::new(BufReader::new(decoder)))
}

/// Fails on binary data. Text has a stray control character at most. UTF-16 has one in every space,
/// digit and line end.
fn expect_text(head: &[u8]) -> Result<()> {
    let is_control = |byte: &&u8| **byte < b' ' && !b"\t\n\x0c\r\x1b".contains(byte);
    if head.iter().filter(is_control).count() <= 1 + head.len() / 16 {
        return Ok(());
    }
    let zeros_from = |start| {
        head.iter()
            .skip(start)
            .step_by(2)
            .filter(|&&byte| byte == 0)
            .count()
    };
    let encoding = match (zeros_from(0), zeros_from(1)) {
        (even, odd) if odd > 8 * even => "utf-16le",
        (even, odd) if even > 8 * odd => "utf-16be",
        _ => {
            return Err(DocumentError::NotText(
                "a binary file, and this model reads text",
            ));
        }
    };
    Err(DocumentError::UnmarkedUtf16 { encoding })
}

pub fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|error| DocumentError::NotUtf8 {
        byte: bytes[error.valid_up_to()],
    })
}
