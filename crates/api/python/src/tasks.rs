//! Gives a model any number of texts or images, a portion at a time, so that Ctrl-C is noticed
//! between them.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;
use pyo3::types::PyString;
use schwann::{ErrorKind, Input, Model};

use crate::error::{failure, from_facade, unsuitable, without_gil};
use crate::inputs::Item;

/// The characters in the first portion, which make about one batch.
const FIRST_PORTION: usize = 8 << 10;
/// A portion that takes less is followed by one of twice the size.
const BRIEF: Duration = Duration::from_millis(250);

pyo3::create_exception!(
    schwann,
    TruncationWarning,
    PyUserWarning,
    "Some texts were cut to the model's length limit. `indices` says which."
);

/// The answer to one input.
pub struct Answer<T> {
    value: T,
    pub is_truncated: bool,
}

/// The argument `truncate`.
pub fn truncates(value: Option<&Bound<PyAny>>) -> PyResult<bool> {
    value.map_or(Ok(true), |value| {
        value
            .extract()
            .map_err(|_| unsuitable("`truncate`", "a bool", value))
    })
}

/// The values of `answers`, after a `TruncationWarning` if any of their inputs was cut.
pub fn warn_of_truncation<T>(py: Python, answers: Vec<Answer<T>>) -> PyResult<Vec<T>> {
    let indices: Vec<usize> = (0..answers.len())
        .filter(|&index| answers[index].is_truncated)
        .collect();
    if !indices.is_empty() {
        let warning = py.get_type::<TruncationWarning>().call1((format!(
            "truncated {} of {} inputs to the model's length limit; `Model.is_truncated` tells which, and \
             `truncate=False` makes this an error",
            indices.len(),
            answers.len()
        ),))?;
        warning.setattr("indices", indices)?;
        py.import("warnings")?.call_method1("warn", (warning,))?;
    }
    Ok(answers.into_iter().map(|answer| answer.value).collect())
}

/// What `task` gives for each of `values`, in their order. `convert` is given a name for errors,
/// and a value.
pub fn answer_all<T: Send>(
    py: Python,
    model: &Model,
    values: &[Bound<PyAny>],
    truncates: bool,
    convert: impl Fn(&str, &Bound<PyAny>) -> PyResult<Item>,
    task: impl Fn(&[Input]) -> Result<Vec<T>, schwann::Error> + Sync,
) -> PyResult<Vec<Answer<T>>> {
    // Whether the model is up to the task does not depend on the inputs.
    without_gil(py, || task(&[]))?.map_err(failure)?;
    // Texts of like length share a batch.
    let mut waiting: Vec<_> = values
        .iter()
        .map(|value| size(model, value))
        .enumerate()
        .collect();
    waiting.sort_by_key(|&(_, size)| Reverse(size));

    let mut rest = &waiting[..];
    let mut budget = FIRST_PORTION;
    let mut answers = Vec::new();
    while !rest.is_empty() {
        py.check_signals()?;
        let totals = rest.iter().scan(0, |total, (_, size)| {
            Some(std::mem::replace(total, *total + size))
        });
        let count = totals.take_while(|&before| before < budget).count();
        let indices = rest
            .split_off(..count)
            .expect("they were counted")
            .iter()
            .map(|&(index, _)| index);
        let items = indices
            .clone()
            .map(|index| Ok((index, convert(&format!("input {index}"), &values[index])?)));
        let items = items.collect::<PyResult<Vec<_>>>()?;
        let start = Instant::now();
        answers.extend(indices.zip(without_gil(py, || {
            answer(model, &items, truncates, &task)
        })??));
        if start.elapsed() < BRIEF {
            budget = budget.saturating_mul(2);
        }
    }
    answers.sort_unstable_by_key(|&(index, _)| index);
    Ok(answers.into_iter().map(|(_, answer)| answer).collect())
}

/// The work that a value makes, in characters.
fn size(model: &Model, value: &Bound<PyAny>) -> usize {
    /// What is not a text counts as a paragraph.
    const OTHER: usize = 1024;
    /// Longer texts are cut.
    const MOST: usize = 2048;
    const SPECIAL_TOKENS: usize = 8;
    let text = value
        .cast::<PyString>()
        .ok()
        .filter(|_| !model.reads_images());
    text.and_then(|text| text.len().ok())
        .map_or(OTHER, |length| length.min(MOST) + SPECIAL_TOKENS)
}

/// An error names the input by its index in the whole call, and by its file.
fn answer<T>(
    model: &Model,
    items: &[(usize, Item)],
    truncates: bool,
    task: impl Fn(&[Input]) -> Result<Vec<T>, schwann::Error>,
) -> PyResult<Vec<Answer<T>>> {
    let blame = |(index, item): &(usize, Item), problem: String| {
        let file = item
            .path(model.reads_images())
            .map_or(String::new(), |path| format!(" (`{}`)", path.display()));
        failure(format!("input {index}{file} cannot be used: {problem}"))
    };
    let inputs = items.iter().map(|entry| {
        entry
            .1
            .load(model.reads_images())
            .map_err(|problem| blame(entry, problem))
    });
    let inputs = inputs
        .map(|input| Ok(input?.truncate(truncates)))
        .collect::<PyResult<Vec<_>>>()?;
    let answers = model.prepare_all(&inputs).and_then(|prepared| {
        let values = task(&prepared)?.into_iter().zip(&prepared);
        Ok(values
            .map(|(value, input)| Answer {
                value,
                is_truncated: input.is_truncated(),
            })
            .collect())
    });
    answers.map_err(|error| {
        let suspects = items
            .iter()
            .zip(&inputs)
            .filter(|_| error.kind() == ErrorKind::Input);
        let mut faults = suspects.filter_map(|(entry, input)| {
            Some(blame(entry, model.prepare(input).err()?.to_string()))
        });
        faults.next().unwrap_or_else(|| from_facade(error))
    })
}
