//! Converts inputs and outputs of any kind: a sequence is a list of arrays, and an absent optional is `None`.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use schwann::Value;

use crate::arrays;

/// The input called `name`.
pub fn from_python(name: &str, object: &Bound<PyAny>) -> PyResult<Value> {
    if object.is_none() {
        Ok(Value::Absent)
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        let items = object.try_iter()?.enumerate();
        let tensors = items.map(|(index, item)| arrays::to_tensor(&format!("{name}[{index}]"), &item?));
        tensors.collect::<PyResult<_>>().map(Value::Sequence)
    } else {
        arrays::to_tensor(name, object).map(Value::Tensor)
    }
}

/// The output called `name`.
pub fn to_python<'py>(py: Python<'py>, name: &str, value: Value) -> PyResult<Bound<'py, PyAny>> {
    let array = |tensor| arrays::to_array(py, name, tensor);
    Ok(match value {
        Value::Tensor(tensor) => array(tensor)?.into_any(),
        Value::Sequence(tensors) => {
            PyList::new(py, tensors.into_iter().map(array).collect::<PyResult<Vec<_>>>()?)?.into_any()
        }
        Value::Absent => py.None().into_bound(py),
    })
}
