//! Converts inputs and outputs of any kind: a sequence is a list of arrays, and an absent optional
//! is `None`.

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyList, PyTuple};
use schwann::cuda::Argument;
use schwann::{Outputs, Tensor, Value};

use crate::error::unsuitable;
use crate::{arguments, arrays, cuda, dlpack};

/// Converts the input called `name`.
fn from_python(name: &str, object: &Bound<PyAny>) -> PyResult<Value> {
    if object.is_none() {
        Ok(Value::Absent)
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        let items = object.try_iter()?.enumerate();
        let tensors =
            items.map(|(index, item)| arrays::to_tensor(&format!("{name}[{index}]"), &item?));
        tensors.collect::<PyResult<_>>().map(Value::Sequence)
    } else {
        arrays::to_tensor(name, object).map(Value::Tensor)
    }
}

/// Converts the output called `name`.
pub fn to_python<'py>(py: Python<'py>, name: &str, value: Value) -> PyResult<Bound<'py, PyAny>> {
    let array = |tensor| arrays::to_array(py, name, tensor);
    Ok(match value {
        Value::Tensor(tensor) => array(tensor)?.into_any(),
        Value::Sequence(tensors) => PyList::new(
            py,
            tensors
                .into_iter()
                .map(array)
                .collect::<PyResult<Vec<_>>>()?,
        )?
        .into_any(),
        Value::Absent => py.None().into_bound(py),
        other => unreachable!("no model gives {other:?}"),
    })
}

pub fn inputs_from_python(inputs: &Bound<PyAny>) -> PyResult<Vec<(PyBackedStr, Value)>> {
    named(inputs, from_python)
}

/// Like [`inputs_from_python`], for inputs that may also be PyTorch's CUDA tensors.
pub fn arguments_from_python(inputs: &Bound<PyAny>) -> PyResult<Vec<(PyBackedStr, Argument)>> {
    named(inputs, |name, object| {
        if object.is_instance_of::<PyUntypedArray>() || !cuda::is_cuda(object) {
            from_python(name, object).map(Argument::Host)
        } else {
            dlpack::to_argument(name, &object.call_method0("resolve_neg")?)
        }
    })
}

fn named<T>(
    inputs: &Bound<PyAny>,
    convert: impl Fn(&str, &Bound<PyAny>) -> PyResult<T>,
) -> PyResult<Vec<(PyBackedStr, T)>> {
    let mut values = Vec::new();
    let expected = "a mapping from names to arrays";
    for (name, object) in arguments::dictionary("`inputs`", expected, inputs)? {
        let name: PyBackedStr = name
            .extract()
            .map_err(|_| unsuitable("the name of an input", "a str", &name))?;
        let value = convert(&name, &object)?;
        values.push((name, value));
    }
    Ok(values)
}

pub fn outputs_to_python(py: Python, outputs: Outputs) -> PyResult<Bound<PyDict>> {
    let objects = PyDict::new(py);
    for (name, value) in outputs.into_values() {
        objects.set_item(&name, to_python(py, &name, value)?)?;
    }
    Ok(objects)
}

/// Copies `value` into memory that no array owns.
pub fn copy(value: &Value) -> Value {
    let copy = |tensor: &Tensor| {
        Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.as_bytes().to_vec())
            .expect("the same size")
    };
    match value {
        Value::Tensor(tensor) => Value::Tensor(copy(tensor)),
        Value::Sequence(tensors) => Value::Sequence(tensors.iter().map(copy).collect()),
        other => other.clone(),
    }
}
