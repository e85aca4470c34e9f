//! `schwann.Model`.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use schwann::TensorInfo;

use crate::error::{failure, unsuitable, without_gil};
use crate::{arguments, arrays};

/// A model that is ready to run, made by `compile` or `load`. Several threads may run it at once.
#[pyclass(frozen, weakref, module = "schwann")]
pub struct Model(schwann::Model);

impl From<schwann::Model> for Model {
    fn from(model: schwann::Model) -> Self {
        Self(model)
    }
}

#[pymethods]
impl Model {
    /// Computes the outputs, in the model's order, as new arrays. Every input must have exactly the model's dtype.
    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let py = inputs.py();
        let mut tensors = Vec::new();
        for (name, value) in arguments::dictionary("`inputs`", "a mapping from names to arrays", inputs)? {
            let name: PyBackedStr = name.extract().map_err(|_| unsuitable("the name of an input", "a str", &name))?;
            let tensor = arrays::to_tensor(&name, &value)?;
            tensors.push((name, tensor));
        }
        let outputs = without_gil(py, || self.0.run(tensors.iter().map(|(name, tensor)| (name, tensor))))?;
        let arrays = PyDict::new(py);
        for (name, tensor) in outputs.map_err(failure)?.into_tensors() {
            arrays.set_item(&name, arrays::to_array(py, &name, tensor)?)?;
        }
        Ok(arrays)
    }

    /// Writes the model as one artifact. An existing file is replaced in one step, or not at all.
    fn save(&self, path: &Bound<PyAny>) -> PyResult<()> {
        let file = arguments::path("path", path)?;
        without_gil(path.py(), || self.0.save(file))?.map_err(failure)
    }

    /// The name, dtype and shape of each input.
    #[getter]
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        without_gil(py, || self.0.describe())?.inputs.iter().map(|info| tensor_info(py, info)).collect()
    }

    /// The name, dtype and shape of each output.
    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        without_gil(py, || self.0.describe())?.outputs.iter().map(|info| tensor_info(py, info)).collect()
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        let list = |tensors: &[TensorInfo]| {
            let typed = tensors.iter().map(|info| format!("{}: {}[{}]", info.name, info.dtype, info.shape.join(", ")));
            typed.collect::<Vec<_>>().join(", ")
        };
        let description = without_gil(py, || self.0.describe())?;
        Ok(format!("<schwann.Model ({}) -> ({})>", list(&description.inputs), list(&description.outputs)))
    }
}

fn tensor_info<'py>(py: Python<'py>, info: &TensorInfo) -> PyResult<Bound<'py, PyAny>> {
    let size = |label: &String| match label.parse::<usize>() {
        Ok(size) => size.into_bound_py_any(py),
        Err(_) => label.into_bound_py_any(py),
    };
    let shape = PyTuple::new(py, info.shape.iter().map(size).collect::<PyResult<Vec<_>>>()?)?;
    py.import("schwann")?.getattr(intern!(py, "TensorInfo"))?.call1((&info.name, &info.dtype, shape))
}
