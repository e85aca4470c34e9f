//! `schwann._native`, which `python/schwann` re-exports.
//!
//! Arguments arrive as plain objects and are checked here, so that a wrong type raises
//! `schwann.Error` like any other failure. Whatever may take long runs without the GIL.

mod arguments;
mod arrays;
mod cuda;
mod data_parallel;
mod dlpack;
mod error;
mod frameworks;
mod inputs;
mod llm;
mod model;
mod pending;
mod profiler;
mod prompts;
mod signals;
mod tasks;
mod training;
mod values;

use std::ffi::OsString;

use error::{Error, Timeout, failure, without_gil};
use model::Model;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyDict};
use schwann::hub::Purpose;

/// Compiles an ONNX file or its bytes, a StableHLO file, a checkpoint folder or a hub id
/// (`org/name[@revision][:path/in/repo]`), or opens an artifact.
///
/// It takes the keywords of `load` too. `cache=False` leaves the compile cache alone. `target`
/// names the CPUs that `Model.save` packs the weights for. `dim` limits input axes by name, as in
/// `{"batch": (1, 64), "length": 128}`.
///
/// `auto_cast` (`"none"`, `"matmult"` or `"all"`) lets matmuls round their operands to
/// `auto_cast_type` (`"auto"`, `"bf16"`, `"fp16"`, `"tf32"`, `"fp8_e4m3"`, `"int16"` or `"int8"`).
/// `weights` (`"f32"`, `"bf16"`, `"int8"` or `"int4"`) is what the large weights are stored as. The
/// error is measured on `samples`, which are a sequence of inputs or a path to `.npz` files, and
/// sensitive layers stay wider until it is within `max_error`. `Model.precision` tells the result.
///
/// `pooling`, `normalize`, `max_length` and `prefix` replace what the model's files say about texts
/// and embeddings.
#[pyfunction]
#[pyo3(
    signature = (model, **keywords),
    text_signature = "(model, *, device=None, threads=None, cores=None, replicas=None, stages=None, tp_degree=None, \
                      dynamic_batch=None, timeout=None, check_nan=None, operators=None, cache=None, \
                      target=None, dim=None, auto_cast=None, auto_cast_type=None, \
                      weights=None, kv_cache=None, samples=None, max_error=None, pooling=None, \
                      normalize=None, max_length=None, prefix=None)"
)]
fn compile(model: &Bound<PyAny>, keywords: Option<&Bound<PyDict>>) -> PyResult<Model> {
    let py = model.py();
    let options = arguments::options(keywords)?;
    if let Ok(bytes) = model.cast::<PyBytes>() {
        let bytes = PyBackedBytes::from(bytes.clone());
        return without_gil(py, || schwann::compile_bytes(bytes, &options))?
            .map(Model::from)
            .map_err(failure);
    }
    let path = arguments::locate(model, Purpose::Inference)?;
    without_gil(py, || schwann::compile(path, &options))?
        .map(Model::from)
        .map_err(failure)
}

/// Opens an artifact that `Model.save` or `schwann compile` wrote.
///
/// `device` is `"cpu"`, `"gpu"`, `"gpu:N"`, `"cuda"` or `"cuda:N"`. `threads` is the most threads
/// for one run; by default, its cores. `cores` keeps the model to some of the process's, which count
/// from 0. They can be divided among `replicas`, and each of those into the `stages` of a pipeline.
///
/// `dynamic_batch` lets a model that was exported for a fixed batch take any number of rows. A run
/// raises `Timeout` after `timeout` seconds, and with `check_nan` an `Error` that names the step
/// which put NaN into an output. `operators` are libraries of custom operators, whose code then
/// runs in this process.
#[pyfunction]
#[pyo3(
    signature = (path, **keywords),
    text_signature = "(path, *, device=None, threads=None, cores=None, replicas=None, stages=None, tp_degree=None, \
                      dynamic_batch=None, timeout=None, check_nan=None, operators=None)"
)]
fn load(path: &Bound<PyAny>, keywords: Option<&Bound<PyDict>>) -> PyResult<Model> {
    let options = arguments::load_options(keywords)?;
    let file = arguments::path("path", path)?;
    without_gil(path.py(), || schwann::load(file, &options))?
        .map(Model::from)
        .map_err(failure)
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
    module.add("Timeout", module.py().get_type::<Timeout>())?;
    module.add(
        "TruncationWarning",
        module.py().get_type::<tasks::TruncationWarning>(),
    )?;
    module.add("HEADER", include_str!("../../../../include/schwann.h"))?;
    module.add_class::<Model>()?;
    module.add_class::<pending::Pending>()?;
    module.add_class::<pending::ReadyQueue>()?;
    module.add_class::<profiler::Profiler>()?;
    module.add_class::<llm::Llm>()?;
    module.add_class::<llm::Stream>()?;
    module.add_class::<training::Trainer>()?;
    module.add_function(wrap_pyfunction!(compile, module)?)?;
    module.add_function(wrap_pyfunction!(load, module)?)?;
    module.add_function(wrap_pyfunction!(data_parallel::reopen, module)?)?;
    module.add_function(wrap_pyfunction!(data_parallel::split_rows, module)?)?;
    module.add_function(wrap_pyfunction!(frameworks::compile_program, module)?)?;
    module.add_function(wrap_pyfunction!(frameworks::aten_operators, module)?)?;
    module.add_function(wrap_pyfunction!(frameworks::aten_obstacles, module)?)?;
    module.add_function(wrap_pyfunction!(frameworks::run_on_openmp, module)?)?;
    module.add_function(wrap_pyfunction!(frameworks::run_on_cuda, module)?)?;
    module.add_function(wrap_pyfunction!(cuda::add_library_folder, module)?)?;
    module.add_function(wrap_pyfunction!(training::job, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
