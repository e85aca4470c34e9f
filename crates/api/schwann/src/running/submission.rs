//! Dynamic batching of runs on tensors: submissions that wait together share a run.

use std::sync::Arc;
use std::time::Instant;

use schwann_runtime::Cancellation;

use super::batch::Batch;
use super::{Completed, Pending};
use crate::error::Cause;
use crate::queue::{BatchRunner, Queue};
use crate::{Error, Model, Outputs, Value};

/// Concatenates the rows of several submissions, and slices the outputs again.
pub(super) struct RowBatcher;

pub(super) struct Job {
    model: Arc<Model>,
    inputs: Vec<(String, Value)>,
    /// The inputs as independent rows, or none if the job must run alone.
    batch: Option<Batch>,
    start: Instant,
}

impl Model {
    /// Starts a run and returns at once. Submissions that wait at the same time are joined into one
    /// run if that cannot change their outputs, and one that is at fault fails alone. None waits
    /// for others to arrive.
    ///
    /// ```
    /// # std::env::set_current_dir("../../..").unwrap();
    /// use schwann::{Options, Tensor, Value};
    ///
    /// let model = std::sync::Arc::new(schwann::compile("examples/digits/model.onnx", &Options::new())?);
    /// let blank = Value::Tensor(Tensor::new(&[1, 1, 8, 8], vec![0.0_f32; 64])?);
    /// let [first, second] = [(); 2].map(|()| model.submit([("image", blank.clone())]));
    /// assert_eq!(first.wait()?, second.wait()?);
    /// # Ok::<(), schwann::Error>(())
    /// ```
    pub fn submit<N: AsRef<str>>(
        self: &Arc<Self>,
        inputs: impl IntoIterator<Item = (N, Value)>,
    ) -> Pending {
        let inputs: Vec<_> = inputs
            .into_iter()
            .map(|(name, value)| (name.as_ref().into(), value))
            .collect();
        let job = Job {
            start: Instant::now(),
            batch: self.batch_of(&inputs),
            inputs,
            model: self.clone(),
        };
        let queue = self
            .batching
            .queue
            .get_or_init(|| Queue::new(RowBatcher, self.context.placement.concurrency()));
        Pending::new(queue.submit(job))
    }
}

impl BatchRunner for RowBatcher {
    type Job = Job;
    type Output = Completed<Outputs>;
    type Error = Error;

    fn fits(&self, jobs: &[Job], next: &Job) -> bool {
        let oldest = &jobs[0];
        let (Some(first), Some(added)) = (&oldest.batch, &next.batch) else {
            return false;
        };
        let rows: usize = jobs
            .iter()
            .flat_map(|job| &job.batch)
            .map(Batch::rows)
            .sum();
        // A job whose time is up would end the run for all.
        let has_time = next
            .model
            .deadline(oldest.start)
            .is_none_or(|deadline| Instant::now() < deadline);
        rows + added.rows() <= next.model.max_batch_rows() && has_time && first.is_like(added)
    }

    fn run(
        &self,
        jobs: &[Job],
        is_abandoned: &(dyn Fn() -> bool + Sync),
    ) -> Result<Vec<Self::Output>, Error> {
        // The oldest has the least time left.
        let cancellation = Cancellation {
            deadline: jobs[0].model.deadline(jobs[0].start),
            is_abandoned: Some(is_abandoned),
        };
        let outcome = run_together(jobs, cancellation);
        // Jobs that fail together run again alone, and one that is given up has no outcome.
        if outcome.is_ok() || (jobs.len() == 1 && !is_abandoned()) {
            for job in jobs {
                job.model.count(job.start, &outcome);
            }
        }
        outcome
    }

    fn panicked() -> Error {
        Cause::Panicked.into()
    }
}

fn run_together(
    jobs: &[Job],
    cancellation: Cancellation,
) -> Result<Vec<Completed<Outputs>>, Error> {
    let model = &jobs[0].model;
    let completed = |value| Completed {
        value,
        requests_in_batch: jobs.len(),
    };
    if let [alone] = jobs {
        let outputs = model.dispatch(alone.inputs.clone(), &mut [], cancellation)?;
        return Ok(vec![completed(outputs)]);
    }
    let parts: Vec<Batch> = jobs.iter().filter_map(|job| job.batch.clone()).collect();
    let inputs = Batch::concat(&parts).into_values();
    let outputs = Batch::from(model.dispatch(inputs, &mut [], cancellation)?);
    let mut results = Vec::with_capacity(parts.len());
    let mut start = 0;
    for part in &parts {
        let end = start + part.rows();
        results.push(completed(outputs.slice(start..end).into()));
        start = end;
    }
    Ok(results)
}
