//! Runs models on PyTorch's CUDA tensors, in place and on PyTorch's current stream.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use schwann::cuda::{Argument, CudaOutputs, CudaTensor};
use schwann::{DType, OperatorError};

use crate::error::{from_facade, without_gil};
use crate::{dlpack, values};

/// Adds a folder in which to look for NVIDIA's libraries. This loads nothing.
#[pyfunction]
pub fn add_library_folder(folder: PathBuf) {
    schwann::cuda::add_library_folder(folder);
}

/// Whether `object` is a tensor of PyTorch on a CUDA device.
pub fn is_cuda(object: &Bound<PyAny>) -> bool {
    let flag = object.getattr(intern!(object.py(), "is_cuda"));
    flag.is_ok_and(|flag| flag.extract().unwrap_or(false))
}

/// The handle of this thread's current stream in PyTorch, on the GPU `ordinal`.
pub fn current_stream(py: Python, ordinal: usize) -> PyResult<usize> {
    static RAW_STREAM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let raw_stream = RAW_STREAM.import(py, "torch._C", "_cuda_getCurrentRawStream")?;
    raw_stream.call1((ordinal,))?.extract()
}

/// The name and the value of each output of `model` for `inputs`, on the GPU `ordinal`. An output
/// that `stays` there is a tensor, and any other is as `Model.run` gives it.
pub fn run<'py>(
    py: Python<'py>,
    model: &schwann::Model,
    inputs: &[(PyBackedStr, Argument)],
    ordinal: usize,
    stays: impl Fn(usize) -> bool + Sync,
) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
    let stream = current_stream(py, ordinal)?;
    let outputs = TorchOutputs {
        ordinal,
        stays,
        allocated: Mutex::default(),
    };
    // Cloned, so that the last reference to each tensor is dropped with the GIL held.
    let arguments = inputs.iter().map(|(name, input)| (name, input.clone()));
    let results = without_gil(py, || model.run_on_stream(arguments, &outputs, stream))?;
    let allocated = outputs.allocated.into_inner();
    let mut allocated = allocated.unwrap_or_else(PoisonError::into_inner);
    allocated.sort_by_key(|&(output, _)| output);
    let mut tensors = allocated.into_iter().map(|(_, tensor)| tensor);

    let mut objects = Vec::new();
    for (name, value) in results.map_err(from_facade)? {
        let object = match value {
            Some(value) => values::to_python(py, &name, value)?,
            None => tensors.next().expect("it was allocated").into_bound(py),
        };
        objects.push((name, object));
    }
    Ok(objects)
}

/// Takes the outputs' memory from PyTorch's allocator, which knows when the stream is done with it.
struct TorchOutputs<F> {
    ordinal: usize,
    stays: F,
    /// The tensors so far, each with the index of its output.
    allocated: Mutex<Vec<(usize, Py<PyAny>)>>,
}

impl<F: Fn(usize) -> bool + Sync> CudaOutputs for TorchOutputs<F> {
    fn wants(&self, output: usize) -> bool {
        (self.stays)(output)
    }

    fn allocate(
        &self,
        output: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Result<CudaTensor, OperatorError> {
        Python::attach(|py| {
            let tensor = empty(py, dtype, shape, self.ordinal)?;
            let borrowed = dlpack::in_place(&output.to_string(), &tensor)?;
            let mut allocated = self
                .allocated
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            allocated.push((output, tensor.unbind()));
            Ok(borrowed)
        })
    }
}

fn empty<'py>(
    py: Python<'py>,
    dtype: DType,
    shape: &[usize],
    ordinal: usize,
) -> PyResult<Bound<'py, PyAny>> {
    static TORCH: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let torch = TORCH.get_or_try_init(py, || py.import("torch").map(Bound::unbind))?;
    let torch = torch.bind(py);
    let keywords = PyDict::new(py);
    keywords.set_item(intern!(py, "dtype"), torch.getattr(dtype.name())?)?;
    keywords.set_item(intern!(py, "device"), format!("cuda:{ordinal}"))?;
    let shape = PyTuple::new(py, shape)?;
    torch.call_method(intern!(py, "empty"), (shape,), Some(&keywords))
}
