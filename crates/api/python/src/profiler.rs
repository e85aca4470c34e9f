//! `schwann.Profiler`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use schwann::profile::{Report, ReportFormat};

use crate::arguments;
use crate::error::{failure, without_gil};

/// Within its `with` block, records every step of every model of this process. Afterwards it prints
/// as a table.
#[pyclass(frozen, module = "schwann")]
#[derive(Default)]
pub struct Profiler(Mutex<Phase>);

#[derive(Default)]
enum Phase {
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
        *this.get().phase() = Phase::Recording(schwann::Profiler::start());
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python, _exception: &Bound<PyTuple>) -> PyResult<()> {
        let Phase::Recording(profiler) = std::mem::take(&mut *self.phase()) else {
            return Ok(());
        };
        let report = without_gil(py, || Report::new(profiler.stop()))?;
        *self.phase() = Phase::Done(report.into());
        Ok(())
    }

    /// What `schwann profile --json` gives.
    #[getter]
    fn report<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let json = serde_json::to_string(&*self.done()?).map_err(failure)?;
        py.import("json")?.call_method1("loads", (json,))
    }

    /// Writes a `.html` report, a `.json` trace for Perfetto, a `.csv` table or a folder for
    /// TensorBoard.
    fn save(&self, path: &Bound<PyAny>) -> PyResult<()> {
        let file = arguments::path("path", path)?;
        let report = self.done()?;
        let format = ReportFormat::from_path(&file).map_err(failure)?;
        without_gil(path.py(), || report.save(&file, format))?.map_err(failure)
    }

    fn __str__(&self) -> PyResult<String> {
        Ok(self.done()?.to_string())
    }
}

impl Profiler {
    fn phase(&self) -> MutexGuard<'_, Phase> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn done(&self) -> PyResult<Arc<Report>> {
        match &*self.phase() {
            Phase::Done(report) => Ok(report.clone()),
            _ => Err(failure("there is a profile only after the `with` block")),
        }
    }
}
