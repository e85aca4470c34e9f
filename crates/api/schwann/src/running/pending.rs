//! The future of a submitted run.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use crate::{Error, Outputs};

/// The result of [`Model::submit`](crate::Model::submit) or
/// [`Model::submit_inputs`](crate::Model::submit_inputs). Await it with any executor, or
/// [wait](Pending::wait) for it. Dropping it gives the run up.
#[must_use = "dropping it gives the run up"]
pub struct Pending<T = Outputs> {
    future: Pin<Box<dyn Future<Output = Result<Completed<T>, Error>> + Send>>,
    requests_in_batch: usize,
}

/// What one submission gets from its batch.
pub(crate) struct Completed<T> {
    pub value: T,
    pub requests_in_batch: usize,
}

impl<T> Pending<T> {
    pub(crate) fn new(
        future: impl Future<Output = Result<Completed<T>, Error>> + Send + 'static,
    ) -> Self {
        Self {
            future: Box::pin(future),
            requests_in_batch: 0,
        }
    }

    /// Blocks until the run is over.
    pub fn wait(self) -> Result<T, Error> {
        pollster::block_on(self)
    }

    /// How many submissions shared the run, this one included. It is 0 until the result has come,
    /// so await `&mut pending` and ask afterwards.
    pub fn requests_in_batch(&self) -> usize {
        self.requests_in_batch
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let completed = ready!(self.future.as_mut().poll(context))?;
        self.requests_in_batch = completed.requests_in_batch;
        Poll::Ready(Ok(completed.value))
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
