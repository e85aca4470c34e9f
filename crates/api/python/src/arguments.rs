//! Reads paths and options from Python objects. Whether their values make sense is for the facade
//! to say.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList, PyMapping, PyString, PyTuple};
use schwann::hub::Purpose;
use schwann::{Options, Samples};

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

pub fn options(keywords: Option<&Bound<PyDict>>) -> PyResult<Options> {
    keywords
        .into_iter()
        .flatten()
        .try_fold(Options::new(), |options, (name, value)| {
            with_option(options, &name.to_string(), &value)
        })
}

/// Those of any model, and those of a KV cache.
pub fn language_options(keywords: Option<&Bound<PyDict>>) -> PyResult<Options> {
    keywords
        .into_iter()
        .flatten()
        .try_fold(Options::new(), |options, (name, value)| {
            let wrong = |expected| unsuitable(format!("`{name}`"), expected, &value);
            match name.to_string().as_str() {
                "cache_tokens" | "prefix_cache" if value.is_none() => Ok(options),
                "cache_tokens" => {
                    Ok(options.cache_tokens(count(&value).ok_or_else(|| wrong("a positive int"))?))
                }
                "prefix_cache" => {
                    Ok(options.prefix_cache(value.extract().map_err(|_| wrong("a bool"))?))
                }
                name => with_option(options, name, &value),
            }
        })
}

/// `options` with the keyword `name`. `None` leaves the default.
fn with_option(options: Options, name: &str, value: &Bound<PyAny>) -> PyResult<Options> {
    let wrong = |expected: &str| unsuitable(format!("`{name}`"), expected, value);
    let text = || value.extract::<String>().map_err(|_| wrong("a str"));
    let positive = || count(value).ok_or_else(|| wrong("a positive int"));
    let flag = || value.extract().map_err(|_| wrong("a bool"));
    let set: &dyn Fn(Options) -> PyResult<Options> = match name {
        "device" => &|options| Ok(options.device(text()?)),
        "threads" => &|options| Ok(options.threads(positive()?)),
        "cores" => &|options| {
            Ok(options.cores(counts(value).ok_or_else(|| wrong("a list or a range of ints"))?))
        },
        "replicas" => &|options| Ok(options.replicas(positive()?)),
        "stages" => &|options| Ok(options.stages(positive()?)),
        "tp_degree" => &|options| Ok(options.tp_degree(positive()?)),
        "dynamic_batch" => &|options| Ok(options.dynamic_batch(flag()?)),
        "timeout" => &|options| {
            Ok(options
                .timeout(seconds(value).ok_or_else(|| wrong("a positive number of seconds"))?))
        },
        "check_nan" => &|options| Ok(options.check_nan(flag()?)),
        "operators" => &|options| {
            Ok(libraries(value)?
                .into_iter()
                .fold(options, Options::operator_library))
        },
        "cache" => &|options| Ok(options.cache(flag()?)),
        "target" => &|options| Ok(options.target(text()?)),
        "dim" => &|options| with_limits(options, value),
        "auto_cast" => &|options| Ok(options.auto_cast(text()?)),
        "auto_cast_type" => &|options| Ok(options.auto_cast_type(text()?)),
        "weights" => &|options| Ok(options.weights(text()?)),
        "samples" => &|options| Ok(options.samples(samples(value)?)),
        "max_error" => {
            &|options| Ok(options.max_error(number(value).ok_or_else(|| wrong("a number"))?))
        }
        "pooling" => &|options| Ok(options.pooling(text()?)),
        "normalize" => &|options| Ok(options.normalize(flag()?)),
        "max_length" => &|options| Ok(options.max_length(positive()?)),
        "prefix" => &|options| Ok(options.prefix(text()?)),
        _ => {
            return Err(PyTypeError::new_err(format!(
                "got an unexpected keyword argument '{name}'"
            )));
        }
    };
    if value.is_none() {
        Ok(options)
    } else {
        set(options)
    }
}

fn with_limits(mut options: Options, dim: &Bound<PyAny>) -> PyResult<Options> {
    for (name, value) in dictionary("`dim`", "a mapping from axis names to sizes", dim)? {
        let name: String = name
            .extract()
            .map_err(|_| unsuitable("a key of `dim`", "a str", &name))?;
        let wrong = || {
            unsuitable(
                format!("`dim[{name:?}]`"),
                "a size or a pair (lowest, highest)",
                &value,
            )
        };
        let sizes = sizes(&value).ok_or_else(wrong)?;
        options = options.dim(name, sizes);
    }
    Ok(options)
}

/// Anything with a length and items will do, so a data set can load them when asked.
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
        return Ok(Samples::of_inputs(count, reader(value, inputs::sample)));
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
    Ok(Samples::new(count, reader(value, tensors)))
}

fn reader<T>(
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

fn libraries(value: &Bound<PyAny>) -> PyResult<Vec<PathBuf>> {
    let paths = value
        .extract()
        .map(|path| vec![path])
        .or_else(|_| value.extract());
    paths.map_err(|_| {
        unsuitable(
            "`operators`",
            "the path of a library, or a list of them",
            value,
        )
    })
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
