//! JSON as Python writes it.

use std::borrow::Cow;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::file;

/// The numbers that Python writes and JSON lacks.
const NON_FINITE: [&str; 3] = ["-Infinity", "Infinity", "NaN"];

/// Reads the file at `path`. `expected` says in words what a `T` is.
pub(crate) fn read<T: DeserializeOwned>(path: &Path, expected: &str) -> Result<T> {
    parse(&file::text(path)?)
        .map_err(|error| Error::damaged(path, format!("it is no {expected} ({error})")))
}

/// Parses JSON that may hold Python's `NaN`, `Infinity` and lone surrogates.
///
/// A number that is not finite becomes an object such as `{"__float__": "NaN"}`, which transformers
/// reads back as that number. So a field that holds one is refused, and is not taken for absent.
pub fn parse<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&standardize(text)))
}

fn standardize(text: &str) -> String {
    let mut standard = String::with_capacity(text.len());
    let mut rest = text;
    let mut is_in_string = false;
    while let Some(first) = rest.chars().next() {
        let number = NON_FINITE
            .iter()
            .find(|number| !is_in_string && rest.starts_with(**number));
        let (length, replacement): (usize, Cow<str>) = match (number, first) {
            (Some(number), _) => (
                number.len(),
                format!(r#"{{"__float__": "{number}"}}"#).into(),
            ),
            (None, '\\') => escape_sequence(rest),
            (None, _) => (first.len_utf8(), rest[..first.len_utf8()].into()),
        };
        is_in_string ^= first == '"';
        standard += &replacement;
        rest = &rest[length..];
    }
    standard
}

/// The length of the escape sequence that `text` starts with, and its standard form. Python's
/// strings may hold half of a surrogate pair.
fn escape_sequence(text: &str) -> (usize, Cow<'_, str>) {
    let unit = |at: usize| u16::from_str_radix(text.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let length = match (unit(0), unit(6)) {
        (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
        (Some(0xd800..0xe000), _) => return (6, "\\ufffd".into()),
        _ => text.ceil_char_boundary(2),
    };
    (length, text[..length].into())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn reads_what_only_python_writes() {
        let parsed: Value =
            parse(r#"[NaN, -Infinity, "NaN \" Infinity \\", Infinity, "\ud83e \ud83e\udd80"]"#)
                .unwrap();
        let float = |name| json!({"__float__": name});
        let expected = json!([
            float("NaN"),
            float("-Infinity"),
            "NaN \" Infinity \\",
            float("Infinity"),
            "\u{fffd} 🦀"
        ]);
        assert_eq!(parsed, expected);
        for damaged in ["[nan]", "[NaNa]", "\"\\", "[\\é"] {
            assert!(parse::<Value>(damaged).is_err(), "{damaged}");
        }
    }
}
