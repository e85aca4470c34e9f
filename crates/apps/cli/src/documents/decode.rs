//! Turns a file's bytes into UTF-8, or says what it is instead of text.
//!
//! No encoding is guessed: a wrong guess gives well-formed nonsense, and so a wrong answer that
//! nobody sees.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, anyhow, bail};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

const AN_IMAGE: &str = "an image, and this model reads text";

/// How files start that are mistaken for text, and what to tell of them.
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

/// A byte-order mark overrules `stated`. UTF-8 passes unchecked, so that a bad byte spoils only its
/// own row.
pub fn to_utf8(
    source: impl Read + 'static,
    stated: Option<&'static Encoding>,
) -> Result<Box<dyn BufRead>> {
    let mut source = BufReader::new(source);
    // Only what has come so far, so that a slow writer is not waited for.
    let head = source.fill_buf()?;
    if let Some((_, kind)) = SIGNATURES.iter().find(|(start, _)| head.starts_with(start)) {
        bail!("it is {kind}");
    }
    let (encoding, mark_length) = Encoding::for_bom(head).unwrap_or((stated.unwrap_or(UTF_8), 0));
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

/// Text has a stray control character at most. UTF-16 has one in every space, digit and line end.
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
    let name = match (zeros_from(0), zeros_from(1)) {
        (even, odd) if odd > 8 * even => "utf-16le",
        (even, odd) if even > 8 * odd => "utf-16be",
        _ => bail!("it is a binary file, and this model reads text"),
    };
    bail!(
        "it seems to be UTF-16 without a byte-order mark; give `--encoding {name}`, or save it as UTF-8"
    )
}

pub fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|error| {
        anyhow!(
            "the byte {:#04x} is not UTF-8; save the file as UTF-8, or name its encoding, such as `--encoding windows-1252`",
            bytes[error.valid_up_to()]
        )
    })
}
