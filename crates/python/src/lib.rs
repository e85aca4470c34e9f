//! `schwann._native`, which `python/schwann` re-exports.
//!
//! Arguments arrive as plain objects and are checked here, so that a wrong type raises `schwann.Error` like any other
//! failure. Whatever may take long runs without the GIL.

mod arguments;
mod arrays;
mod error;
mod model;
mod values;

use std::cell::RefCell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyString};

use error::{Error, failure, without_gil};
use model::Model;

/// Compiles an ONNX file, its bytes or a hub id (`org/name[@revision][:path/in/repo]`), or opens an artifact.
///
/// `threads` is the most threads for one run; by default, the cores that this process may use. `target` names the CPUs
/// that `Model.save` packs the weights for. `dim` limits input axes by name, as in `{"batch": (1, 64), "length": 128}`.
#[pyfunction]
#[pyo3(signature = (model, *, threads=None, target=None, dim=None))]
fn compile(
    model: &Bound<PyAny>,
    threads: Option<&Bound<PyAny>>,
    target: Option<&Bound<PyAny>>,
    dim: Option<&Bound<PyAny>>,
) -> PyResult<Model> {
    let (py, options) = (model.py(), arguments::options(threads, target, dim)?);
    if let Ok(bytes) = model.cast::<PyBytes>() {
        let bytes = PyBackedBytes::from(bytes.clone());
        return without_gil(py, || schwann::compile_bytes(bytes, &options))?.map(Model::from).map_err(failure);
    }
    let mut path = arguments::path("model", model)?;
    // A path object says that it is one, and has lost any leading `./`.
    if model.is_instance_of::<PyString>() {
        path = without_gil(py, || resolve(&path))??;
    }
    without_gil(py, || schwann::compile(path, &options))?.map(Model::from).map_err(failure)
}

/// Opens an artifact that `Model.save` or `schwann compile` wrote.
#[pyfunction]
#[pyo3(signature = (path, *, threads=None))]
fn load(path: &Bound<PyAny>, threads: Option<&Bound<PyAny>>) -> PyResult<Model> {
    let (file, options) = (arguments::path("path", path)?, arguments::options(threads, None, None)?);
    without_gil(path.py(), || schwann::load(file, &options))?.map(Model::from).map_err(failure)
}

/// Runs the command line, whose first word is the program, and returns its exit code.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| schwann_cli::main(arguments))
}

/// Python's signal handlers run during a download, so that Ctrl-C stops it.
fn resolve(model: &Path) -> PyResult<PathBuf> {
    let raised = RefCell::new(None);
    let cancelled = || Python::attach(|py| py.check_signals()).map_err(|error| raised.replace(Some(error))).is_err();
    let resolved = schwann_hub::resolve(model, &cancelled);
    resolved.map(|resolved| resolved.path).map_err(|error| raised.take().unwrap_or_else(|| failure(error)))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", schwann::VERSION)?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_class::<Model>()?;
    module.add_function(wrap_pyfunction!(compile, module)?)?;
    module.add_function(wrap_pyfunction!(load, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
