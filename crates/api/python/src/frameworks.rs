//! What `schwann.torch`, `schwann.jax` and `schwann.tensorflow` build on.

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyTuple};
use schwann::Value;
use schwann::capture::{self, Dialect, Program};

use crate::error::{failure, from_facade, without_gil};
use crate::model::Model;
use crate::{arguments, arrays, cuda, dlpack};

/// Compiles a captured program with the options of `compile`. It shares the weights that it has in
/// common with `siblings`.
#[pyfunction]
#[pyo3(signature = (dialect, text, weights, siblings=Vec::new(), /, **keywords))]
pub fn compile_program(
    dialect: &str,
    text: String,
    weights: &Bound<PyDict>,
    siblings: Vec<Bound<Model>>,
    keywords: Option<&Bound<PyDict>>,
) -> PyResult<Model> {
    let dialect = match dialect {
        "aten" => Dialect::Aten,
        "stablehlo" => Dialect::StableHlo,
        _ => return Err(failure(format!("there is no dialect `{dialect}`"))),
    };
    let mut tensors = Vec::new();
    for (name, array) in weights {
        let name = name.to_string();
        let tensor = arrays::to_tensor(&name, &array)?;
        tensors.push((name, tensor));
    }
    let program = Program {
        dialect,
        text,
        weights: tensors,
    };
    let options = arguments::options(keywords)?;
    let siblings: Vec<&schwann::Model> = siblings.iter().map(|sibling| &*sibling.get().0).collect();
    // Cloned, so that the last reference to each array is dropped with the GIL held.
    without_gil(weights.py(), || {
        program.clone().compile(&options, &siblings)
    })?
    .map(Model::from)
    .map_err(failure)
}

/// The ATen operators that can be imported.
#[pyfunction]
pub fn aten_operators() -> Vec<&'static str> {
    capture::aten_operators()
}

/// For each node of an ATen graph, why it cannot be imported, or `None`.
#[pyfunction]
pub fn aten_obstacles(text: &str) -> PyResult<Vec<Option<String>>> {
    capture::aten_obstacles(text).map_err(failure)
}

/// The outputs of `model` for the PyTorch `tensors` that have these `names`, computed on the
/// threads that PyTorch uses.
#[pyfunction]
pub fn run_on_openmp<'py>(
    model: &Model,
    names: &Bound<'py, PyTuple>,
    tensors: Vec<Bound<'py, PyAny>>,
) -> PyResult<Vec<Bound<'py, PyUntypedArray>>> {
    let py = names.py();
    let mut inputs = Vec::with_capacity(tensors.len());
    for (name, tensor) in names.iter().zip(&tensors) {
        let name: PyBackedStr = name.extract()?;
        let tensor = dlpack::to_tensor(&name, tensor)?;
        inputs.push((name, tensor));
    }
    // Borrowed, so that the last reference to each tensor is dropped with the GIL held.
    let run = || {
        model
            .0
            .run(inputs.iter().map(|(name, tensor)| (name, tensor)))
    };
    let outputs = without_gil(py, || capture::on_openmp(run))?.map_err(from_facade)?;
    let as_array = |(name, value): (String, Value)| match value {
        Value::Tensor(tensor) => arrays::to_array(py, &name, tensor),
        _ => Err(failure(format!("output `{name}` is no tensor"))),
    };
    outputs.into_values().map(as_array).collect()
}

/// The outputs of `model` for the PyTorch `tensors` that have these `names`, computed on the
/// current stream of the GPU `ordinal`. Those that `stay` there are tensors, and the others arrays.
#[pyfunction]
pub fn run_on_cuda<'py>(
    model: &Model,
    names: &Bound<'py, PyTuple>,
    tensors: Vec<Bound<'py, PyAny>>,
    ordinal: usize,
    stay: Vec<bool>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let mut inputs = Vec::with_capacity(tensors.len());
    for (name, tensor) in names.iter().zip(&tensors) {
        let name: PyBackedStr = name.extract()?;
        let argument = dlpack::to_argument(&name, tensor)?;
        inputs.push((name, argument));
    }
    let stays = |output: usize| stay.get(output) == Some(&true);
    let outputs = cuda::run(names.py(), &model.0, &inputs, ordinal, stays)?;
    Ok(outputs.into_iter().map(|(_, output)| output).collect())
}
