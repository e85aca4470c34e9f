//! Gives a model any number of texts or images, a chunk at a time, so that Ctrl-C is noticed
//! between them.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;
use pyo3::types::PyString;
use schwann::{ErrorKind, Input, Model};

use crate::error::{failure, from_facade, unsuitable, without_gil};
use crate::inputs::Item;

/// The characters in the first chunk, which make about one batch.
const FIRST_CHUNK: usize = 8 << 10;
/// A chunk that takes less is followed by one twice as large.
const MIN_CHUNK_TIME: Duration = Duration::from_millis(250);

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

/// Reads the argument `truncate`.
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

/// What `task` gives for each of `values`, in their order. `convert` makes an item of a value, and
/// is told what to call that value in an error.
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
        .map(|value| cost(model, value))
        .enumerate()
        .collect();
    waiting.sort_by_key(|&(_, cost)| Reverse(cost));

    let mut rest = &waiting[..];
    let mut budget = FIRST_CHUNK;
    let mut answers = Vec::new();
    while !rest.is_empty() {
        py.check_signals()?;
        let mut items = Vec::new();
        let mut total = 0;
        while total < budget
            && let Some(&(index, cost)) = rest.split_off_first()
        {
            items.push((index, convert(&format!("input {index}"), &values[index])?));
            total += cost;
        }
        let start = Instant::now();
        let chunk = without_gil(py, || answer(model, &items, truncates, &task))??;
        answers.extend(items.iter().map(|&(index, _)| index).zip(chunk));
        if start.elapsed() < MIN_CHUNK_TIME {
            budget = budget.saturating_mul(2);
        }
    }
    answers.sort_unstable_by_key(|&(index, _)| index);
    Ok(answers.into_iter().map(|(_, answer)| answer).collect())
}

/// An estimate of the work for `value`, in characters.
fn cost(model: &Model, value: &Bound<PyAny>) -> usize {
    /// What is not a text counts as a paragraph.
    const NON_TEXT: usize = 1024;
    /// Longer texts are cut.
    const MAX_TEXT: usize = 2048;
    const SPECIAL_TOKENS: usize = 8;
    let text = value
        .cast::<PyString>()
        .ok()
        .filter(|_| !model.reads_images());
    text.and_then(|text| text.len().ok())
        .map_or(NON_TEXT, |length| length.min(MAX_TEXT) + SPECIAL_TOKENS)
}

/// Runs `task` on one chunk. An error names the input by its index in the whole call, and by its
/// file.
fn answer<T>(
    model: &Model,
    items: &[(usize, Item)],
    truncates: bool,
    task: impl Fn(&[Input]) -> Result<Vec<T>, schwann::Error>,
) -> PyResult<Vec<Answer<T>>> {
    let input_error = |(index, item): &(usize, Item), problem: String| {
        let file = item
            .path(model.reads_images())
            .map_or(String::new(), |path| format!(" (`{}`)", path.display()));
        failure(format!("input {index}{file} cannot be used: {problem}"))
    };
    let mut inputs = Vec::with_capacity(items.len());
    for entry @ (_, item) in items {
        let input = item
            .load(model.reads_images())
            .map_err(|problem| input_error(entry, problem))?;
        inputs.push(input.truncate(truncates));
    }
    let prepared = model.prepare_all(&inputs).map_err(|error| {
        // The model counts within the chunk, so the input at fault is looked for again.
        if error.kind() == ErrorKind::Input {
            for (entry, input) in items.iter().zip(&inputs) {
                if let Err(problem) = model.prepare(input) {
                    return input_error(entry, problem.to_string());
                }
            }
        }
        from_facade(error)
    })?;
    let values = task(&prepared).map_err(from_facade)?;
    let answers = values
        .into_iter()
        .zip(&prepared)
        .map(|(value, input)| Answer {
            value,
            is_truncated: input.is_truncated(),
        });
    Ok(answers.collect())
}
