//! Reads prompts and the settings of a generation from Python objects.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyDict, PyMapping, PyString};
use schwann::{Decoding, Message, Prompt};

use crate::arguments::{count, dictionary, number};
use crate::error::{failure, unsuitable};

/// Text, token ids or messages.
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

/// Of any iterable but those that would pass for a list by mistake.
pub fn items<'py>(
    subject: &str,
    expected: &str,
    value: &Bound<'py, PyAny>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let is_bytes = value.is_instance_of::<PyBytes>() || value.is_instance_of::<PyByteArray>();
    let is_single = is_bytes || value.is_instance_of::<PyString>() || is_mapping(value)?;
    value
        .try_iter()
        .ok()
        .filter(|_| !is_single)
        .ok_or_else(|| unsuitable(subject, expected, value))?
        .collect()
}

/// The check may run Python code, and a cast would swallow a Ctrl-C that comes then.
fn is_mapping(value: &Bound<PyAny>) -> PyResult<bool> {
    value.is_instance(&value.py().get_type::<PyMapping>())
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

fn string(subject: &str, value: &Bound<PyAny>) -> PyResult<String> {
    let expected = if value.is_instance_of::<PyString>() {
        "valid Unicode, without lone surrogates"
    } else {
        "a str"
    };
    value
        .extract()
        .map_err(|_| unsuitable(subject, expected, value))
}

pub fn decoding(keywords: Option<&Bound<PyDict>>) -> PyResult<Decoding> {
    let mut settings = keywords.into_iter().flatten();
    settings.try_fold(Decoding::new(), |decoding, (name, value)| {
        with_setting(decoding, &name.to_string(), &value)
    })
}

/// `None` leaves the default.
fn with_setting(decoding: Decoding, name: &str, value: &Bound<PyAny>) -> PyResult<Decoding> {
    let wrong = |expected: &str| unsuitable(format!("`{name}`"), expected, value);
    let whole = || count(value).ok_or_else(|| wrong("an int from 0"));
    // The library refuses a zero.
    let positive = || count(value).ok_or_else(|| wrong("a positive int"));
    let real = || {
        number(value)
            .map(|number| number as f32)
            .ok_or_else(|| wrong("a number"))
    };
    let flag = || {
        value
            .cast::<PyBool>()
            .map(|flag| flag.is_true())
            .map_err(|_| wrong("a bool"))
    };
    let set: &dyn Fn(Decoding) -> PyResult<Decoding> = match name {
        "max_tokens" => &|decoding| Ok(decoding.max_tokens(whole()?)),
        "ignore_eos" => &|decoding| Ok(decoding.ignore_eos(flag()?)),
        "stop" => &|decoding| {
            Ok(stop_strings(value)?
                .into_iter()
                .fold(decoding, Decoding::stop))
        },
        "temperature" => &|decoding| Ok(decoding.temperature(real()?)),
        "top_k" => &|decoding| Ok(decoding.top_k(positive()?)),
        "top_p" => &|decoding| Ok(decoding.top_p(real()?)),
        "min_p" => &|decoding| Ok(decoding.min_p(real()?)),
        "seed" => &|decoding| Ok(decoding.seed(whole()? as u64)),
        "repetition_penalty" => &|decoding| Ok(decoding.repetition_penalty(real()?)),
        "presence_penalty" => &|decoding| Ok(decoding.presence_penalty(real()?)),
        "frequency_penalty" => &|decoding| Ok(decoding.frequency_penalty(real()?)),
        "logprobs" => &|decoding| Ok(decoding.logprobs(whole()?)),
        "outputs" => &|decoding| Ok(decoding.outputs(positive()?)),
        "beams" => &|decoding| Ok(decoding.beams(positive()?)),
        "length_penalty" => &|decoding| Ok(decoding.length_penalty(real()?)),
        "json_schema" => &|decoding| Ok(decoding.json_schema(schema(value)?)),
        _ => {
            return Err(PyTypeError::new_err(format!(
                "got an unexpected keyword argument '{name}'"
            )));
        }
    };
    if value.is_none() {
        Ok(decoding)
    } else {
        set(decoding)
    }
}

fn stop_strings(value: &Bound<PyAny>) -> PyResult<Vec<String>> {
    let is_single = value.is_instance_of::<PyString>();
    let stops = if is_single {
        vec![value.clone()]
    } else {
        items("`stop`", "a str or a list of them", value)?
    };
    stops
        .iter()
        .map(|stop| string("a stop string", stop))
        .collect()
}

fn schema(value: &Bound<PyAny>) -> PyResult<String> {
    if value.is_instance_of::<PyString>() {
        return string("`json_schema`", value);
    }
    let fields = dictionary("`json_schema`", "a mapping or its JSON text", value)?;
    let text = value.py().import("json")?.call_method1("dumps", (fields,));
    text.map_err(|error| failure(format!("`json_schema` is not JSON: {error}")))?
        .extract()
}
