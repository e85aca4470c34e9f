//! The one batcher for texts and images.
//!
//! Every prediction goes through the model's [`Queue`], whether its caller blocks, awaits or
//! streams. So the inputs of concurrent callers share runs, and a job at fault fails alone.

use std::sync::Arc;

use schwann_runtime::available_cores;

use super::predictor::Predictor;
use super::{Input, Prediction, PredictionKind};
use crate::Error;
use crate::error::Cause;
use crate::queue::{BatchRunner, Queue};
use crate::running::{Completed, Pending};

/// The most tokens that are taken from the queue at once. More would be no faster, and keep the
/// first request waiting.
const MAX_TOKENS: usize = 8192;
/// The tokens that an image counts as.
const IMAGE_TOKENS: usize = 256;

pub(super) struct Batcher {
    queue: Arc<Queue<Predictor>>,
    /// How many blocking callers may run at once. A model with fewer threads than there are cores
    /// relies on its callers' threads to fill them.
    blocking_concurrency: usize,
}

pub(crate) struct Job {
    kind: PredictionKind,
    /// Already prepared.
    inputs: Vec<Input>,
    /// Whether it is one input of a stream, for which throughput matters more than latency.
    is_streamed: bool,
}

impl Batcher {
    pub(super) fn new(predictor: Predictor) -> Self {
        let context = &predictor.model.context;
        let concurrency = context.placement.concurrency();
        let blocking_concurrency = concurrency.max(available_cores().div_ceil(context.threads()));
        Self {
            queue: Queue::new(predictor, concurrency),
            blocking_concurrency,
        }
    }

    pub(super) fn predictor(&self) -> &Predictor {
        &self.queue.runner
    }

    /// Queues the prepared `inputs` as one job.
    pub(super) fn submit(
        &self,
        kind: PredictionKind,
        inputs: Vec<Input>,
    ) -> Pending<Vec<Prediction>> {
        Pending::new(self.queue.submit(Job {
            kind,
            inputs,
            is_streamed: false,
        }))
    }

    /// Queues one prepared `input` of a stream.
    pub(super) fn submit_streamed(
        &self,
        kind: PredictionKind,
        input: Input,
    ) -> Pending<Vec<Prediction>> {
        Pending::new(self.queue.submit(Job {
            kind,
            inputs: vec![input],
            is_streamed: true,
        }))
    }

    /// The predictions for any number of prepared `inputs`, in their order. Each run is a job of
    /// its own, so that other callers get their turns in between.
    pub(super) fn predict(
        &self,
        kind: PredictionKind,
        inputs: &[Input],
    ) -> Result<Vec<Prediction>, Error> {
        self.predictor().map_batches(inputs, |inputs| {
            let job = Job {
                kind,
                inputs,
                is_streamed: false,
            };
            Ok(self
                .queue
                .run_blocking(job, self.blocking_concurrency)?
                .value)
        })
    }
}

impl Predictor {
    /// How many inputs of a stream are taken from the queue at once: enough to find texts of like
    /// length, yet little memory.
    pub(super) fn stream_window(&self) -> usize {
        if self.preprocessor.reads_images() {
            16
        } else {
            256
        }
    }
}

impl BatchRunner for Predictor {
    type Job = Job;
    type Output = Completed<Vec<Prediction>>;
    type Error = Error;

    fn fits(&self, batch: &[Job], next: &Job) -> bool {
        if batch[0].is_streamed && next.is_streamed {
            return batch.len() < self.stream_window();
        }
        let inputs = batch.iter().chain([next]).flat_map(|job| &job.inputs);
        let tokens = if self.preprocessor.reads_images() {
            inputs.count() * IMAGE_TOKENS
        } else {
            inputs.map(Input::tokens).sum()
        };
        tokens <= MAX_TOKENS
    }

    fn run(
        &self,
        batch: &[Job],
        _: &(dyn Fn() -> bool + Sync),
    ) -> Result<Vec<Self::Output>, Error> {
        let inputs: Vec<Input> = batch.iter().flat_map(|job| job.inputs.clone()).collect();
        let rows = self.map_batches(&inputs, |inputs| self.run_batch(&inputs))?;
        let mut rows = rows.iter();
        let mut outputs = Vec::with_capacity(batch.len());
        for job in batch {
            let predictions = job.inputs.iter().zip(&mut rows).map(|(input, row)| {
                Prediction::new(job.kind, row, self.labels.as_ref(), input.is_truncated())
            });
            outputs.push(Completed {
                value: predictions.collect(),
                requests_in_batch: batch.len(),
            });
        }
        Ok(outputs)
    }

    fn panicked() -> Error {
        Cause::Panicked.into()
    }
}
