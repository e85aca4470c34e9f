//! `schwann.Model`.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use schwann::TensorInfo;

use crate::error::{failure, unsuitable, without_gil};
use crate::{arguments, values};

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
    ///
    /// A sequence is a list of arrays, and an absent optional is `None`.
    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let py = inputs.py();
        let mut given = Vec::new();
        for (name, object) in arguments::dictionary("`inputs`", "a mapping from names to arrays", inputs)? {
            let name: PyBackedStr = name.extract().map_err(|_| unsuitable("the name of an input", "a str", &name))?;
            let value = values::from_python(&name, &object)?;
            given.push((name, value));
        }
        // Cloned, so that the last reference to each array is dropped with the GIL held.
        let outputs = without_gil(py, || self.0.run_values(given.iter().map(|(name, value)| (name, value.clone()))))?;
        let objects = PyDict::new(py);
        for (name, value) in outputs.map_err(failure)?.into_values() {
            objects.set_item(&name, values::to_python(py, &name, value)?)?;
        }
        Ok(objects)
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

    /// Its arithmetic, and the error that was measured on samples, as `schwann inspect --json` has them.
    #[getter]
    fn precision<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let json = serde_json::to_string(&without_gil(py, || self.0.describe())?.precision).map_err(failure)?;
        py.import("json")?.call_method1("loads", (json,))
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        let list = |ports: &[TensorInfo]| ports.iter().map(TensorInfo::to_string).collect::<Vec<_>>().join(", ");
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
    py.import("schwann")?.getattr(intern!(py, "TensorInfo"))?.call1((&info.name, &info.dtype, shape, info.container))
}
