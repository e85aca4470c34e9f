//! `schwann._native`, which `python/schwann` re-exports.
//!
//! Arguments arrive as plain objects and are checked here, so that a wrong type raises `schwann.Error` like any other
//! failure. Whatever may take long runs without the GIL.

mod arguments;
mod arrays;
mod decoding;
mod error;
mod inputs;
mod llm;
mod model;
mod signals;
mod tasks;
mod values;

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyDict};
use schwann::Options;
use schwann_hub::Wanted;

use error::{Error, failure, without_gil};
use model::Model;

/// Compiles an ONNX file or its bytes, a checkpoint folder or a hub id (`org/name[@revision][:path/in/repo]`), or opens
/// an artifact.
///
/// `threads` is the most threads for one run; by default, the cores that this process may use. `target` names the CPUs
/// that `Model.save` packs the weights for. `dim` limits input axes by name, as in `{"batch": (1, 64), "length": 128}`.
///
/// `auto_cast` (`"none"`, `"matmult"` or `"all"`) lets products round their operands to `auto_cast_type` (`"auto"`,
/// `"bf16"`, `"fp16"`, `"int16"` or `"int8"`). `weights` (`"f32"`, `"bf16"`, `"int8"` or `"int4"`) is what the large
/// weights are stored as. The error is measured on `samples`, which are a sequence of inputs or a path to `.npz` files,
/// and sensitive layers stay wider until it is within `max_error`. `Model.precision` tells the result.
///
/// `pooling`, `normalize`, `max_length` and `prefix` replace what the model's files say about texts and embeddings.
#[pyfunction]
#[pyo3(
    signature = (model, **keywords),
    text_signature = "(model, *, threads=None, target=None, dim=None, auto_cast=None, auto_cast_type=None, \
                      weights=None, samples=None, max_error=None, pooling=None, normalize=None, \
                      max_length=None, prefix=None)"
)]
fn compile(model: &Bound<PyAny>, keywords: Option<&Bound<PyDict>>) -> PyResult<Model> {
    let (py, mut options) = (model.py(), Options::new());
    for (name, value) in keywords.into_iter().flatten() {
        options = arguments::with_option(options, &name.to_string(), &value)?;
    }
    if let Ok(bytes) = model.cast::<PyBytes>() {
        let bytes = PyBackedBytes::from(bytes.clone());
        return without_gil(py, || schwann::compile_bytes(bytes, &options))?.map(Model::from).map_err(failure);
    }
    let path = arguments::locate(model, Wanted::Any)?;
    without_gil(py, || schwann::compile(path, &options))?.map(Model::from).map_err(failure)
}

/// Opens an artifact that `Model.save` or `schwann compile` wrote.
#[pyfunction]
#[pyo3(signature = (path, *, threads=None))]
fn load(path: &Bound<PyAny>, threads: Option<&Bound<PyAny>>) -> PyResult<Model> {
    let file = arguments::path("path", path)?;
    let options =
        threads.map_or(Ok(Options::new()), |value| arguments::with_option(Options::new(), "threads", value))?;
    without_gil(path.py(), || schwann::load(file, &options))?.map(Model::from).map_err(failure)
}

/// Runs the command line, whose first word is the program, and returns its exit code.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| schwann_cli::main(arguments))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", schwann::VERSION)?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_class::<Model>()?;
    module.add_class::<llm::Llm>()?;
    module.add_class::<llm::Stream>()?;
    module.add_function(wrap_pyfunction!(compile, module)?)?;
    module.add_function(wrap_pyfunction!(load, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
