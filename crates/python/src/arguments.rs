//! Reads paths and options from Python objects. Whether their values make sense is for the facade to say.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList, PyMapping, PyTuple};
use schwann::Options;

use crate::error::unsuitable;

pub fn path(parameter: &str, value: &Bound<PyAny>) -> PyResult<PathBuf> {
    value.extract().map_err(|_| unsuitable(format!("`{parameter}`"), "a str or a path", value))
}

pub fn options(
    threads: Option<&Bound<PyAny>>,
    target: Option<&Bound<PyAny>>,
    dim: Option<&Bound<PyAny>>,
) -> PyResult<Options> {
    let mut options = Options::new();
    if let Some(threads) = threads {
        options = options.threads(count(threads).ok_or_else(|| unsuitable("`threads`", "a positive int", threads))?);
    }
    if let Some(target) = target {
        options = options.target(target.extract::<String>().map_err(|_| unsuitable("`target`", "a str", target))?);
    }
    if let Some(dim) = dim {
        for (name, value) in dictionary("`dim`", "a mapping from axis names to sizes", dim)? {
            let name: String = name.extract().map_err(|_| unsuitable("a key of `dim`", "a str", &name))?;
            let wrong = || unsuitable(format!("`dim[{name:?}]`"), "a size or a pair (lowest, highest)", &value);
            let sizes = sizes(&value).ok_or_else(wrong)?;
            options = options.dim(name, sizes);
        }
    }
    Ok(options)
}

/// The items of any mapping, in a dict that no other thread can change while it is read.
pub fn dictionary<'py>(subject: &str, expected: &str, value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    if let Ok(dict) = value.cast_exact::<PyDict>() {
        return dict.copy();
    }
    let dict = PyDict::new(value.py());
    dict.update(value.cast::<PyMapping>().map_err(|_| unsuitable(subject, expected, value))?)?;
    Ok(dict)
}

fn count(value: &Bound<PyAny>) -> Option<usize> {
    value.extract().ok().filter(|_| !value.is_instance_of::<PyBool>())
}

fn sizes(value: &Bound<PyAny>) -> Option<RangeInclusive<usize>> {
    if let Some(size) = count(value) {
        return Some(size..=size);
    }
    // Not just any sequence: a `range` of two sizes would pass for a pair.
    let is_pair = value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>();
    let [lowest, highest]: [Bound<PyAny>; 2] = value.extract().ok().filter(|_| is_pair)?;
    Some(count(&lowest)?..=count(&highest)?)
}
