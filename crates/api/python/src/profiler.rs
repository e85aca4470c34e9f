//! `schwann.Profiler`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use schwann::report::{Form, Report};

use crate::arguments;
use crate::error::{failure, without_gil};

/// Within its `with` block, records every step of every model of this process. Afterwards it prints
/// as a table.
#[pyclass(frozen, module = "schwann")]
#[derive(Default)]
pub struct Profiler(Mutex<State>);

#[derive(Default)]
enum State {
    #[default]
    New,
    Recording(schwann::Profiler),
    Done(Arc<Report>),
}

#[pymethods]
impl Profiler {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __enter__(this: Bound<Self>) -> Bound<Self> {
        *this.get().state() = State::Recording(schwann::Profiler::start());
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python, _exception: &Bound<PyTuple>) -> PyResult<()> {
        let State::Recording(profiler) = std::mem::take(&mut *self.state()) else {
            return Ok(());
        };
        let report = without_gil(py, || Report::new(profiler.stop()))?;
        *self.state() = State::Done(report.into());
        Ok(())
    }

    /// What `schwann profile --json` gives.
    #[getter]
    fn report<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("json")?.call_method1(
            "loads",
            (serde_json::to_string(&*self.done()?).map_err(failure)?,),
        )
    }

    /// Writes a `.html` report, a `.json` trace for Perfetto, a `.csv` table or a folder for
    /// TensorBoard.
    fn save(&self, path: &Bound<PyAny>) -> PyResult<()> {
        let file = arguments::path("path", path)?;
        let report = self.done()?;
        let form = Form::of(&file)
            .map_err(|remedy| failure(format!("cannot write `{}`; {remedy}", file.display())))?;
        let saved = without_gil(path.py(), || report.save(&file, form))?;
        saved.map_err(|error| failure(format!("cannot write `{}`: {error}", file.display())))
    }

    fn __str__(&self) -> PyResult<String> {
        Ok(schwann_cli::profile_lines(&*self.done()?, Vec::new()).join("\n"))
    }
}

impl Profiler {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn done(&self) -> PyResult<Arc<Report>> {
        match &*self.state() {
            State::Done(report) => Ok(report.clone()),
            _ => Err(failure("there is a profile only after the `with` block")),
        }
    }
}
