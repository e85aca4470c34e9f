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
    /// Gives the outputs, once. If they are not ready it gives `None`, and `number` is pushed to
    /// `queue` when it is worth polling again.
    fn poll<'py>(
        &self,
        py: Python<'py>,
        queue: &ReadyQueue,
        number: u64,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let waker = Waker::from(Arc::new(QueueWaker {
            sender: queue.sender.clone(),
            number,
        }));
        let mut pending = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Poll::Ready(outputs) = Pin::new(&mut *pending).poll(&mut Context::from_waker(&waker))
        else {
            return Ok(None);
        };
        values::outputs_to_python(py, outputs.map_err(from_facade)?).map(Some)
    }
}

/// Passes the numbers of runs that are worth polling to a Python thread, from threads that never
/// take the GIL.
#[pyclass(frozen, module = "schwann._native")]
pub struct ReadyQueue {
    sender: Sender<u64>,
    receiver: Mutex<Receiver<u64>>,
}

#[pymethods]
impl ReadyQueue {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = channel();
        Self {
            sender,
            receiver: receiver.into(),
        }
    }

    fn push(&self, number: u64) {
        _ = self.sender.send(number);
    }

    fn wait(&self, py: Python) -> u64 {
        py.detach(|| {
            let receiver = self.receiver.lock().unwrap_or_else(PoisonError::into_inner);
            receiver.recv().expect("the queue holds a sender")
        })
    }
}

struct QueueWaker {
    sender: Sender<u64>,
    number: u64,
}

impl Wake for QueueWaker {
    fn wake(self: Arc<Self>) {
        _ = self.sender.send(self.number);
    }
}
