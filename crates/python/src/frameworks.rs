//! What `schwann.torch`, `schwann.jax` and `schwann.tensorflow` build on.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use schwann::internal::{Captured, Dialect};

use crate::error::{failure, without_gil};
use crate::model::Model;
use crate::{arguments, arrays};

/// Compiles a captured program with the options of `compile`.
#[pyfunction]
#[pyo3(signature = (dialect, text, weights, /, **keywords))]
pub fn compile_program(
    dialect: &str,
    text: String,
    weights: &Bound<PyDict>,
    keywords: Option<&Bound<PyDict>>,
) -> PyResult<Model> {
    let dialect = match dialect {
        "aten" => Dialect::Aten,
        "stablehlo" => Dialect::StableHlo,
        _ => return Err(failure(format!("there is no dialect `{dialect}`"))),
    };
    let named =
        weights.iter().map(|(name, array)| Ok((name.to_string(), arrays::to_tensor(&name.to_string(), &array)?)));
    let (program, options) =
        (Captured { dialect, text, weights: named.collect::<PyResult<_>>()? }, arguments::options(keywords)?);
    // Cloned, so that the last reference to each array is dropped with the GIL held.
    without_gil(weights.py(), || program.clone().compile(&options))?.map(Model::from).map_err(failure)
}

/// The ATen operators that can be imported.
#[pyfunction]
pub fn aten_operators() -> Vec<&'static str> {
    schwann_aten::supported_operators()
}

/// For each node of an ATen graph, why it cannot be imported, or `None`.
#[pyfunction]
pub fn aten_obstacles(text: &str) -> PyResult<Vec<Option<String>>> {
    schwann_aten::obstacles(text).map_err(failure)
}

/// Like `model.run(inputs)`, on the threads that PyTorch uses.
#[pyfunction]
pub fn run_on_openmp<'py>(model: &Model, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    schwann_runtime::on_openmp(|| model.run(inputs))
}
