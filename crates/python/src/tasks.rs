//! Gives a model any number of texts or images, a portion at a time, so that Ctrl-C is noticed between them.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyString;
use schwann::{ErrorKind, Input, Model};

use crate::error::{failure, from_facade, without_gil};
use crate::inputs::Item;

/// The characters in the first portion, which make about one batch.
const FIRST_PORTION: usize = 8 << 10;
/// A portion that takes less is followed by one of twice the size.
const BRIEF: Duration = Duration::from_millis(250);

/// What `task` gives for each of `values`, in their order. `convert` is given a name for errors, and a value.
pub fn answer_all<T: Send>(
    py: Python,
    model: &Model,
    values: &[Bound<PyAny>],
    convert: impl Fn(&str, &Bound<PyAny>) -> PyResult<Item>,
    task: impl Fn(&[Input]) -> Result<Vec<T>, schwann::Error> + Sync,
) -> PyResult<Vec<T>> {
    // Whether the model is up to the task does not depend on the inputs.
    without_gil(py, || task(&[]))?.map_err(failure)?;
    // Texts of like length share a batch.
    let mut waiting: Vec<_> = values.iter().map(|value| size(model, value)).enumerate().collect();
    waiting.sort_by_key(|&(_, size)| Reverse(size));

    let (mut rest, mut budget, mut answers) = (&waiting[..], FIRST_PORTION, Vec::new());
    while !rest.is_empty() {
        py.check_signals()?;
        let totals = rest.iter().scan(0, |total, (_, size)| Some(std::mem::replace(total, *total + size)));
        let count = totals.take_while(|&before| before < budget).count();
        let indices = rest.split_off(..count).expect("they were counted").iter().map(|&(index, _)| index);
        let items = indices.clone().map(|index| Ok((index, convert(&format!("input {index}"), &values[index])?)));
        let (items, start) = (items.collect::<PyResult<Vec<_>>>()?, Instant::now());
        answers.extend(indices.zip(without_gil(py, || answer(model, &items, &task))??));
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
    let text = value.cast::<PyString>().ok().filter(|_| !model.reads_images());
    text.and_then(|text| text.len().ok()).map_or(OTHER, |length| length.min(MOST) + SPECIAL_TOKENS)
}

/// An error names the input by its index in the whole call, and by its file.
fn answer<T>(
    model: &Model,
    items: &[(usize, Item)],
    task: impl Fn(&[Input]) -> Result<Vec<T>, schwann::Error>,
) -> PyResult<Vec<T>> {
    let blame = |(index, item): &(usize, Item), problem: String| {
        let file = item.path(model.reads_images()).map_or(String::new(), |path| format!(" (`{}`)", path.display()));
        failure(format!("input {index}{file} cannot be used: {problem}"))
    };
    let inputs = items.iter().map(|entry| entry.1.load(model.reads_images()).map_err(|problem| blame(entry, problem)));
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    task(&inputs).map_err(|error| {
        let suspects = items.iter().zip(&inputs).filter(|_| error.kind() == ErrorKind::Input);
        let mut faults =
            suspects.filter_map(|(entry, input)| Some(blame(entry, model.prepare(input).err()?.to_string())));
        faults.next().unwrap_or_else(|| from_facade(error))
    })
}
