//! Reads paths and options from Python objects. Whether their values make sense is for the facade
//! to say.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyDict, PyList, PyMapping, PyString, PyTuple};
use schwann::hub::Purpose;
use schwann::{Decoding, OptionGroup, OptionSpec, OptionType, OptionValue, Options, Samples};

use crate::error::{failure, unsuitable, without_gil};
use crate::signals::Signals;
use crate::{arrays, inputs};

pub fn path(parameter: &str, value: &Bound<PyAny>) -> PyResult<PathBuf> {
    value
        .extract()
        .map_err(|_| unsuitable(format!("`{parameter}`"), "a str or a path", value))
}

/// The file or folder of `model`, downloaded if need be. Ctrl-C stops a download.
pub fn locate(model: &Bound<PyAny>, purpose: Purpose) -> PyResult<PathBuf> {
    let path = path("model", model)?;
    if !model.is_instance_of::<PyString>() {
        // A path object is never a hub id, but has lost the leading `./` that would say so.
        let might_be_id = path.components().count() > 1 && !path.exists();
        return Ok(if might_be_id {
            Path::new(".").join(path)
        } else {
            path
        });
    }
    let signals = Signals::default();
    let resolved = without_gil(model.py(), || {
        schwann::hub::resolve_cancellable(&path, purpose, || signals.check())
    })?;
    Ok(resolved.map_err(|error| signals.explain(error))?.path)
}

/// The keywords of `compile`: every option but those of `LLM` alone.
pub fn options(keywords: Option<&Bound<PyDict>>) -> PyResult<Options> {
    options_of(keywords, |group| !group.is_for_llm())
}

/// The keywords of `load`: the options that change nothing of what was compiled.
pub fn load_options(keywords: Option<&Bound<PyDict>>) -> PyResult<Options> {
    use OptionGroup::{Operators, Placement, Run};
    options_of(keywords, |group| {
        matches!(group, Placement | Run | Operators)
    })
}

/// The keywords of `LLM`: every option.
pub fn language_options(keywords: Option<&Bound<PyDict>>) -> PyResult<Options> {
    options_of(keywords, |_| true)
}

fn options_of(
    keywords: Option<&Bound<PyDict>>,
    is_taken: fn(OptionGroup) -> bool,
) -> PyResult<Options> {
    let specs = Options::specs().filter(|spec| is_taken(spec.group));
    let mut options = Options::new();
    for (name, value) in read_keywords(keywords, specs)? {
        options = options.set(name, value).map_err(failure)?;
    }
    Ok(options)
}

/// The keywords of `LLM.generate`: the sampling options.
pub fn decoding(keywords: Option<&Bound<PyDict>>) -> PyResult<Decoding> {
    let mut decoding = Decoding::new();
    for (name, value) in read_keywords(keywords, Decoding::specs())? {
        decoding = decoding.set(name, value).map_err(failure)?;
    }
    Ok(decoding)
}

/// Converts each keyword by its entry in `specs`. `None` leaves the default.
fn read_keywords(
    keywords: Option<&Bound<PyDict>>,
    specs: impl Iterator<Item = &'static OptionSpec>,
) -> PyResult<Vec<(&'static str, OptionValue)>> {
    let specs: Vec<_> = specs.collect();
    let mut given = Vec::new();
    for (name, value) in keywords.into_iter().flatten() {
        let name = name.to_string();
        let Some(spec) = specs.iter().find(|spec| spec.name == name) else {
            let message = format!("got an unexpected keyword argument '{name}'");
            return Err(PyTypeError::new_err(message));
        };
        if !value.is_none() {
            let values = option_values(spec, &value)?;
            given.extend(values.into_iter().map(|value| (spec.name, value)));
        }
    }
    Ok(given)
}

/// The values that `value` stands for. A repeatable option takes several at once: a list, or for
/// `dim` a mapping.
fn option_values(spec: &OptionSpec, value: &Bound<PyAny>) -> PyResult<Vec<OptionValue>> {
    let subject = format!("`{}`", spec.name);
    if spec.value_type == OptionType::Dim {
        return dims(value);
    }
    if !spec.is_repeatable || value.is_instance_of::<PyString>() || value.hasattr("__fspath__")? {
        return Ok(vec![option_value(&subject, &spec.value_type, value)?]);
    }
    let expected = match spec.value_type {
        OptionType::Path => "a path or a list of them",
        _ => "a str or a list of them",
    };
    let each = format!("an item of {subject}");
    items(&subject, expected, value)?
        .iter()
        .map(|item| option_value(&each, &spec.value_type, item))
        .collect()
}

fn option_value(
    subject: &str,
    value_type: &OptionType,
    value: &Bound<PyAny>,
) -> PyResult<OptionValue> {
    let (converted, expected) = match value_type {
        OptionType::Bool(_) => (value.extract().ok().map(OptionValue::Bool), "a bool"),
        OptionType::Integer => (count(value).map(OptionValue::Integer), "a non-negative int"),
        OptionType::Number => (number(value).map(OptionValue::Number), "a number"),
        OptionType::Seconds => (
            seconds(value).map(OptionValue::Seconds),
            "a positive number of seconds",
        ),
        OptionType::Path => (
            value.extract().ok().map(OptionValue::Path),
            "a str or a path",
        ),
        OptionType::Cores => (
            counts(value).map(OptionValue::Cores),
            "a list or a range of ints",
        ),
        OptionType::Samples => return samples(value).map(OptionValue::Samples),
        OptionType::Json => return json(subject, value).map(OptionValue::Text),
        _ => return string(subject, value).map(OptionValue::Text),
    };
    converted.ok_or_else(|| unsuitable(subject, expected, value))
}

fn dims(dim: &Bound<PyAny>) -> PyResult<Vec<OptionValue>> {
    let mut dims = Vec::new();
    for (name, value) in dictionary("`dim`", "a mapping from axis names to sizes", dim)? {
        let name = string("a key of `dim`", &name)?;
        let Some(sizes) = sizes(&value) else {
            let expected = "a size or a pair (lowest, highest)";
            return Err(unsuitable(format!("`dim[{name:?}]`"), expected, &value));
        };
        dims.push(OptionValue::Dim(name, sizes));
    }
    Ok(dims)
}

/// The JSON text of a mapping. A `str` is taken to be that already.
fn json(subject: &str, value: &Bound<PyAny>) -> PyResult<String> {
    if value.is_instance_of::<PyString>() {
        return string(subject, value);
    }
    let fields = dictionary(subject, "a mapping or its JSON text", value)?;
    let text = value.py().import("json")?.call_method1("dumps", (fields,));
    text.map_err(|error| failure(format!("{subject} is not JSON: {error}")))?
        .extract()
}

/// Reads a path, or anything with a length and items, so that a data set can load them on demand.
fn samples(value: &Bound<PyAny>) -> PyResult<Samples> {
    if let Ok(path) = value.extract::<PathBuf>() {
        return Samples::open(path).map_err(failure);
    }
    let count = value
        .len()
        .ok()
        .filter(|_| value.cast::<PyMapping>().is_err());
    let expected = "a path, a list of texts or images, or a list of mappings from names to arrays";
    let count = count.ok_or_else(|| unsuitable("`samples`", expected, value))?;
    if value
        .get_item(0)
        .is_ok_and(|first| first.cast::<PyMapping>().is_err())
    {
        return Ok(Samples::of_inputs(
            count,
            sample_reader(value, inputs::sample),
        ));
    }
    let tensors = |sample: &Bound<PyAny>| {
        let inputs = dictionary("it", "a mapping from names to arrays", sample)?;
        inputs
            .iter()
            .map(|(name, array)| {
                Ok((
                    name.to_string(),
                    arrays::to_tensor(&name.to_string(), &array)?,
                ))
            })
            .collect()
    };
    Ok(Samples::new(count, sample_reader(value, tensors)))
}

/// Converts the items of `sequence` on demand, from any thread.
fn sample_reader<T>(
    sequence: &Bound<PyAny>,
    convert: fn(&Bound<PyAny>) -> PyResult<T>,
) -> impl Fn(usize) -> PyResult<T> + use<T> {
    let sequence = sequence.clone().unbind();
    move |index| {
        Python::attach(|py| {
            // Measuring may take long, and this is when Ctrl-C can end it.
            py.check_signals()?;
            convert(&sequence.bind(py).get_item(index)?)
        })
    }
}

/// The items of any mapping, in a dict that no other thread can change while it is read.
pub fn dictionary<'py>(
    subject: &str,
    expected: &str,
    value: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyDict>> {
    if let Ok(dict) = value.cast_exact::<PyDict>() {
        return dict.copy();
    }
    let dict = PyDict::new(value.py());
    dict.update(
        value
            .cast::<PyMapping>()
            .map_err(|_| unsuitable(subject, expected, value))?,
    )?;
    Ok(dict)
}

/// The items of any iterable but a `str`, bytes or a mapping, which would pass for a list by
/// mistake.
pub fn items<'py>(
    subject: &str,
    expected: &str,
    value: &Bound<'py, PyAny>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let is_bytes = value.is_instance_of::<PyBytes>() || value.is_instance_of::<PyByteArray>();
    let is_single = is_bytes || value.is_instance_of::<PyString>() || is_mapping(value)?;
    value
        .try_iter()
        .ok()
        .filter(|_| !is_single)
        .ok_or_else(|| unsuitable(subject, expected, value))?
        .collect()
}

/// The check may run Python code, and a cast would swallow a Ctrl-C that comes then.
pub fn is_mapping(value: &Bound<PyAny>) -> PyResult<bool> {
    value.is_instance(&value.py().get_type::<PyMapping>())
}

pub fn string(subject: &str, value: &Bound<PyAny>) -> PyResult<String> {
    let expected = if value.is_instance_of::<PyString>() {
        "valid Unicode, without lone surrogates"
    } else {
        "a str"
    };
    value
        .extract()
        .map_err(|_| unsuitable(subject, expected, value))
}

pub fn number(value: &Bound<PyAny>) -> Option<f64> {
    value
        .extract()
        .ok()
        .filter(|_| !value.is_instance_of::<PyBool>())
}

pub fn count(value: &Bound<PyAny>) -> Option<usize> {
    value
        .extract()
        .ok()
        .filter(|_| !value.is_instance_of::<PyBool>())
}

fn counts(value: &Bound<PyAny>) -> Option<Vec<usize>> {
    /// More than any machine has cores. A range may be endless in all but name.
    const MOST: usize = 1 << 16;
    value
        .try_iter()
        .ok()?
        .take(MOST)
        .map(|item| count(&item.ok()?))
        .collect()
}

fn seconds(value: &Bound<PyAny>) -> Option<Duration> {
    Duration::try_from_secs_f64(number(value)?)
        .ok()
        .filter(|time| !time.is_zero())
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
