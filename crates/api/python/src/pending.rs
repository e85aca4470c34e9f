//! Submitted runs, which `schwann._futures` makes futures of.

use std::pin::Pin;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::from_facade;
use crate::values;

#[pyclass(frozen, module = "schwann._native")]
pub struct Pending(pub Mutex<schwann::Pending>);

#[pymethods]
impl Pending {
    /// The outputs, once; or `None`, and then `doorbell` rings with `number` when it is worth
    /// asking again.
    fn poll<'py>(
        &self,
        py: Python<'py>,
        doorbell: &Doorbell,
        number: u64,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let waker = Waker::from(Arc::new(Ring(doorbell.button.clone(), number)));
        let mut pending = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Poll::Ready(outputs) = Pin::new(&mut *pending).poll(&mut Context::from_waker(&waker))
        else {
            return Ok(None);
        };
        values::outputs_to_python(py, outputs.map_err(from_facade)?).map(Some)
    }
}

/// Passes numbers to a Python thread, from threads that never take the GIL.
#[pyclass(frozen, module = "schwann._native")]
pub struct Doorbell {
    button: Sender<u64>,
    rings: Mutex<Receiver<u64>>,
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> Self {
        let (button, rings) = channel();
        Self {
            button,
            rings: rings.into(),
        }
    }

    fn ring(&self, number: u64) {
        _ = self.button.send(number);
    }

    fn wait(&self, py: Python) -> u64 {
        py.detach(|| {
            self.rings
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .recv()
                .expect("it has a button")
        })
    }
}

struct Ring(Sender<u64>, u64);

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(self.1);
    }
}
