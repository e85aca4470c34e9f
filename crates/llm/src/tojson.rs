//! The `tojson` that transformers gives chat templates, which is Python's `json.dumps`. Jinja's own escapes for HTML,
//! and a model would then read its tools in a spelling that it was never trained on.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::{Formatter, PrettyFormatter};

pub fn tojson(value: &Value, keywords: Kwargs) -> Result<String, Error> {
    let indent: Option<u8> = keywords.get("indent")?;
    let separators: Option<Vec<String>> = keywords.get("separators")?;
    let [ensure_ascii, sort_keys] = ["ensure_ascii", "sort_keys"].map(|name| keywords.get::<Option<bool>>(name));
    keywords.assert_all_used()?;

    let unfit = |error: serde_json::Error| Error::new(ErrorKind::InvalidOperation, error.to_string());
    let mut value = serde_json::to_value(value).map_err(unfit)?;
    if sort_keys? == Some(true) {
        value.sort_all_objects();
    }
    let text = match (indent, separators.as_deref()) {
        (None, None) => written(&value, OneLine { item: ", ", key: ": " }),
        (None, Some([item, key])) => written(&value, OneLine { item, key }),
        (Some(width), None) => written(&value, PrettyFormatter::with_indent(&vec![b' '; width.into()])),
        _ => return Err(Error::new(ErrorKind::InvalidOperation, "tojson takes either an indent or two separators")),
    };
    Ok(if ensure_ascii? == Some(true) { text.chars().map(as_ascii).collect() } else { text })
}

fn written(value: &serde_json::Value, formatter: impl Formatter) -> String {
    let mut serializer = Serializer::with_formatter(Vec::new(), formatter);
    value.serialize(&mut serializer).expect("it is plain data");
    String::from_utf8(serializer.into_inner()).expect("JSON is text")
}

fn as_ascii(character: char) -> String {
    if character.is_ascii() {
        return character.into();
    }
    character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

struct OneLine<'a> {
    item: &'a str,
    key: &'a str,
}

impl Formatter for OneLine<'_> {
    fn begin_array_value<W: ?Sized + Write>(&mut self, writer: &mut W, is_first: bool) -> io::Result<()> {
        if is_first { Ok(()) } else { writer.write_all(self.item.as_bytes()) }
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, writer: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_array_value(writer, is_first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(self.key.as_bytes())
    }
}
