//! Reads prompts from Python objects.

use pyo3::prelude::*;
use pyo3::types::PyString;
use schwann::{Message, Prompt};

use crate::arguments::{count, dictionary, is_mapping, items, string};
use crate::error::{failure, unsuitable};

/// Reads a text, a list of token ids or a list of messages.
pub fn prompt(value: &Bound<PyAny>) -> PyResult<Prompt> {
    if let Ok(text) = value.cast::<PyString>() {
        return Ok(Prompt::Text(string("a prompt", text)?));
    }
    let items = items(
        "a prompt",
        "a str, a list of token ids or a list of messages",
        value,
    )?;
    if items.first().map_or(Ok(false), is_mapping)? {
        return items
            .iter()
            .map(message)
            .collect::<PyResult<_>>()
            .map(Prompt::Chat);
    }
    items
        .iter()
        .map(token)
        .collect::<PyResult<_>>()
        .map(Prompt::Tokens)
}

pub fn tokens(subject: &str, value: &Bound<PyAny>) -> PyResult<Vec<u32>> {
    items(subject, "a list of token ids", value)?
        .iter()
        .map(token)
        .collect()
}

pub fn messages(value: &Bound<PyAny>) -> PyResult<Vec<Message>> {
    items("`messages`", "a list of messages", value)?
        .iter()
        .map(message)
        .collect()
}

fn token(value: &Bound<PyAny>) -> PyResult<u32> {
    count(value)
        .and_then(|id| id.try_into().ok())
        .ok_or_else(|| unsuitable("a token id", "an int from 0", value))
}

fn message(value: &Bound<PyAny>) -> PyResult<Message> {
    let expected = "a mapping with just the keys `role` and `content`";
    let fields = dictionary("a message", expected, value)?;
    match (
        fields.get_item("role")?,
        fields.get_item("content")?,
        fields.len(),
    ) {
        (Some(role), Some(content), 2) => Ok(Message::new(
            string("`role`", &role)?,
            string("`content`", &content)?,
        )),
        _ => Err(failure(format!(
            "a message must be {expected}, but one has {}",
            fields.keys()
        ))),
    }
}
