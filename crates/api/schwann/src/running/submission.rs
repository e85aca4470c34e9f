//! Runs that are asked for now and collected later. Those that wait together share a run.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use crate::queue::{Queue, Work};
use schwann_runtime::Limits;

use super::Named;
use super::rows::Batch;
use crate::error::Cause;
use crate::{Error, Model, Outputs, Value};

/// The outputs of a [submitted](Model::submit) run. Await it with any executor, or
/// [wait](Pending::wait) for it. Dropping it gives the run up.
#[must_use = "dropping it gives the run up"]
pub struct Pending {
    answer: Pin<Box<dyn Future<Output = Result<Answer, Error>> + Send>>,
    pub(crate) company: usize,
}

/// With the number of submissions in its run.
type Answer = (Outputs, usize);

pub(super) struct Joining;

pub(super) struct Job {
    model: Arc<Model>,
    inputs: Named,
    /// Absent if it must run alone.
    batch: Option<Batch>,
    start: Instant,
}

impl Model {
    /// Starts a run and returns at once. Submissions that wait at the same time are joined into one
    /// run if that cannot change their outputs, and one that is at fault fails alone. None waits
    /// for company.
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
        let inputs: Named = inputs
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
            .get_or_init(|| Queue::new(Joining, self.context.placement.width()));
        Pending {
            answer: Box::pin(queue.submit(job)),
            company: 0,
        }
    }
}

impl Pending {
    /// Blocks until the run is over.
    pub fn wait(self) -> Result<Outputs, Error> {
        pollster::block_on(self)
    }
}

impl Future for Pending {
    type Output = Result<Outputs, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let (outputs, company) = ready!(self.answer.as_mut().poll(context))?;
        self.company = company;
        Poll::Ready(Ok(outputs))
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl Work for Joining {
    type Job = Job;
    type Answer = Answer;
    type Failure = Error;

    fn fits(&self, jobs: &[Job], next: &Job) -> bool {
        let rows: Option<usize> = jobs
            .iter()
            .chain([next])
            .map(|job| job.batch.as_ref().map(Batch::rows))
            .sum();
        rows.is_some_and(|rows| rows <= next.model.joined_rows())
            // One whose time is up would end the run for all.
            && next.model.deadline(jobs[0].start).is_none_or(|deadline| Instant::now() < deadline)
            && jobs[0].batch.iter().zip(&next.batch).all(|(first, next)| first.is_like(next))
    }

    fn run(
        &self,
        jobs: &[Job],
        is_abandoned: &(dyn Fn() -> bool + Sync),
    ) -> Result<Vec<Self::Answer>, Error> {
        // The oldest has the least time left.
        let limits = Limits {
            deadline: jobs[0].model.deadline(jobs[0].start),
            is_abandoned: Some(is_abandoned),
        };
        let outcome = run_together(jobs, limits);
        // Jobs that fail together run again alone, and one that is given up has no outcome.
        if outcome.is_ok() || (jobs.len() == 1 && !is_abandoned()) {
            for job in jobs.iter() {
                job.model.count(job.start, &outcome);
            }
        }
        outcome
    }

    fn bug() -> Error {
        Cause::Panicked.into()
    }
}

fn run_together(jobs: &[Job], limits: Limits) -> Result<Vec<Answer>, Error> {
    let model = &jobs[0].model;
    if let [alone] = jobs {
        return Ok(vec![(
            model.dispatch(alone.inputs.clone(), &mut [], limits)?,
            1,
        )]);
    }
    let parts: Vec<Batch> = jobs.iter().filter_map(|job| job.batch.clone()).collect();
    let outputs =
        Batch::from(model.dispatch(Batch::join(parts.clone()).into_values(), &mut [], limits)?);
    let ranges = parts.iter().scan(0, |end, part| {
        Some(std::mem::replace(end, *end + part.rows())..*end)
    });
    Ok(ranges
        .map(|rows| (outputs.take(rows).into(), jobs.len()))
        .collect())
}
