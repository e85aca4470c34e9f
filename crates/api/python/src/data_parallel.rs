//! What `schwann.torch.DataParallel` builds on.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments;
use crate::error::{failure, without_gil};
use crate::model::Model;

/// Opens `model` again with the options of `load`. The two share their weights.
#[pyfunction]
#[pyo3(signature = (model, /, **keywords))]
pub fn reopen(py: Python, model: &Model, keywords: Option<&Bound<PyDict>>) -> PyResult<Model> {
    let options = arguments::options(keywords)?;
    without_gil(py, || model.0.reopen(&options))?
        .map(Model::from)
        .map_err(failure)
}

/// Splits `rows` among the replicas of `model`, into parts of `least` to `most` rows; the last may
/// have fewer. Calls `run(start, count)` for each part on the model's threads, and returns the
/// results in order.
#[pyfunction]
pub fn split_rows(
    py: Python,
    model: &Model,
    rows: usize,
    least: usize,
    most: usize,
    run: Py<PyAny>,
) -> PyResult<Vec<Py<PyAny>>> {
    without_gil(py, || {
        model.0.split_rows(rows, least..=most, |part| {
            Python::attach(|py| run.call1(py, (part.start, part.len())))
        })
    })?
}
