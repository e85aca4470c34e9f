//! Turns every failure, a panic included, into `schwann.Error`.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use schwann::ErrorKind;

pyo3::create_exception!(
    schwann,
    Error,
    PyException,
    "The base of every exception that schwann raises."
);
pyo3::create_exception!(
    schwann,
    Timeout,
    Error,
    "A run took longer than its timeout."
);

/// Converts `error` to the subclass of `Error` for its kind, or to `Error` itself.
pub fn from_facade(error: schwann::Error) -> PyErr {
    match error.kind() {
        ErrorKind::Timeout => Timeout::new_err(error.to_string()),
        _ => failure(error),
    }
}

pub fn failure(message: impl Display) -> PyErr {
    Error::new_err(message.to_string())
}

/// The error for a `value` that is not what `subject` has to be.
pub fn unsuitable(subject: impl Display, expected: &str, value: &Bound<PyAny>) -> PyErr {
    /// Numbers and short tuples say more than their types do.
    const MAX_QUOTED: usize = 40;
    let ty = value
        .get_type()
        .fully_qualified_name()
        .map_or_else(|_| "object".into(), |name| name.to_string());
    match value.repr().map(|text| text.to_string()) {
        Ok(text) if text.len() <= MAX_QUOTED => {
            failure(format!("{subject} must be {expected}, not {text} ({ty})"))
        }
        _ => failure(format!("{subject} must be {expected}, not a {ty}")),
    }
}

/// Runs `work` while other Python threads run too.
pub fn without_gil<T: Send>(py: Python, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    py.detach(|| catch_unwind(AssertUnwindSafe(work)))
        .map_err(|panic| failure(schwann::Error::from_panic(&*panic)))
}
