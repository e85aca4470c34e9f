//! Predictions for inputs without end, in order and in constant memory.
//!
//! One thread reads the inputs, and another prepares them and submits each to the batcher, so both
//! overlap with the model's runs. Bounded channels keep them from getting far ahead. The threads
//! are not joined when the consumer leaves early, since the reader may be blocked on standard
//! input.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::batcher::Batcher;
use super::{Input, Prediction, PredictionKind, TaskError};
use crate::error::Cause;
use crate::{Error, ErrorKind, Model, Pending};

/// How long a group waits to be filled: too short for a person to notice.
const GROUP_WAIT: Duration = Duration::from_millis(20);
/// How many of the model's threads one preprocessing thread keeps busy.
const THREADS_PER_PREPROCESSOR: usize = 4;
/// The raw texts that wait for each preprocessing thread. Only one raw image does.
const TEXTS_PER_PREPROCESSOR: usize = 8;

/// An input's tag, with what the input has become so far.
type Tagged<T, V> = (T, Result<V, Error>);
type Submitted<T> = Tagged<T, Pending<Vec<Prediction>>>;

/// The results of [`Model::predict_stream`].
///
/// Each item is a group of consecutive inputs that arrived together, each with its tag and its
/// prediction or its own error. An item that is an error concerns the model and not an input.
pub struct PredictionStream<T> {
    submitted: Receiver<Submitted<T>>,
    group_size: usize,
    /// The reader comes last, since it ends only after a preprocessor that has not panicked.
    threads: Vec<JoinHandle<()>>,
}

impl Model {
    /// Predicts for each of `inputs` as it comes, in order and in constant memory.
    ///
    /// Each input has a tag, which comes back with its prediction. An input that is an error, or
    /// that the model refuses, fails alone. `inputs` is read on another thread.
    pub fn predict_stream<T: Send + 'static>(
        &self,
        kind: PredictionKind,
        inputs: impl Iterator<Item = (T, Result<Input, Error>)> + Send + 'static,
    ) -> Result<PredictionStream<T>, Error> {
        let batcher = self.batcher_for(kind)?;
        let threads = self.context.threads().div_ceil(THREADS_PER_PREPROCESSOR);
        let backlog = if self.reads_images() {
            threads
        } else {
            threads * TEXTS_PER_PREPROCESSOR
        };
        let feeder = Feeder {
            batcher: batcher.clone(),
            kind,
            threads,
            backlog,
        };
        let group_size = batcher.predictor().stream_window();
        let (raw_sender, raw) = sync_channel(backlog);
        let (submitted_sender, submitted) = sync_channel(group_size);
        let preprocessor = spawn(move || feeder.feed(&raw, &submitted_sender))?;
        let reader = spawn(move || {
            for input in inputs {
                if raw_sender.send(input).is_err() {
                    break;
                }
            }
        })?;
        Ok(PredictionStream {
            submitted,
            group_size,
            threads: vec![preprocessor, reader],
        })
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Cause> {
    thread::Builder::new()
        .name("schwann".into())
        .spawn(work)
        .map_err(Cause::NoThread)
}

/// Prepares inputs and submits them.
struct Feeder {
    batcher: Arc<Batcher>,
    kind: PredictionKind,
    threads: usize,
    /// The most inputs that are prepared in one go.
    backlog: usize,
}

impl Feeder {
    /// Returns when either channel has closed.
    fn feed<T>(&self, raw: &Receiver<Tagged<T, Input>>, submitted: &SyncSender<Submitted<T>>) {
        let predictor = self.batcher.predictor();
        while let Ok(first) = raw.recv() {
            let arrived = [first]
                .into_iter()
                .chain(raw.try_iter().take(self.backlog - 1));
            let (tags, mut inputs): (Vec<_>, Vec<_>) = arrived.unzip();
            predictor.preprocessor.prepare_each(
                &mut inputs,
                &predictor.model.context,
                self.threads,
            );
            for (tag, input) in tags.into_iter().zip(inputs) {
                let pending = input.and_then(|input| self.submit(input));
                if submitted.send((tag, pending)).is_err() {
                    return;
                }
            }
        }
    }

    fn submit(&self, input: Input) -> Result<Pending<Vec<Prediction>>, Error> {
        if self.kind == PredictionKind::Relevance && !input.is_pair() {
            return Err(TaskError::NoPair.into());
        }
        Ok(self.batcher.submit_streamed(self.kind, input))
    }
}

impl<T> Iterator for PredictionStream<T> {
    type Item = Result<Vec<(T, Result<Prediction, Error>)>, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let Ok(first) = self.submitted.recv() else {
            // A thread that has panicked must not pass for the end of the input.
            for thread in self.threads.drain(..) {
                thread.join().unwrap_or_else(|panic| resume_unwind(panic));
            }
            return None;
        };
        let start = Instant::now();
        let mut group = vec![first];
        while group.len() < self.group_size
            && let Ok(next) = self
                .submitted
                .recv_timeout(GROUP_WAIT.saturating_sub(start.elapsed()))
        {
            group.push(next);
        }
        Some(group.into_iter().map(wait).collect())
    }
}

/// Waits for one prediction. The outer error is a failed run that is not the input's fault.
fn wait<T>((tag, pending): Submitted<T>) -> Result<Tagged<T, Prediction>, Error> {
    let prediction = match pending.map(Pending::wait) {
        Ok(Ok(mut predictions)) => Ok(predictions.remove(0)),
        Ok(Err(error)) if error.kind() != ErrorKind::Input => return Err(error),
        Ok(Err(error)) | Err(error) => Err(error),
    };
    Ok((tag, prediction))
}
