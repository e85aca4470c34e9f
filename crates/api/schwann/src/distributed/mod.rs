//! The ranks of an MPI job, and the speed of the collectives between ranks.
//!
//! [`Options::tp_degree`](crate::Options::tp_degree) divides a model among ranks without this
//! module. A program needs it to find its own place in a job, such as to print only on rank 0.

mod collectives;

use std::sync::{Arc, OnceLock};
use std::{fmt, thread};

pub(crate) use collectives::BenchmarkError;
pub use collectives::{Collective, CollectiveBenchmark, CollectiveTiming};
use schwann_comm::Rank;
use schwann_runtime::ExecutionContext;

use crate::Error;
use crate::error::Cause;

/// This process's membership in an MPI job.
#[derive(Clone)]
pub struct Job(Arc<Rank>);

/// The job of this process, if a launcher such as `mpiexec` has started it as one of several. The
/// first call waits for all the others.
pub fn job() -> Result<Option<Job>, Error> {
    Ok(schwann_comm::launched().map_err(Cause::Ranks)?.map(Job))
}

impl Job {
    /// The number of this process in the job, from 0.
    pub fn rank(&self) -> usize {
        self.0.index()
    }

    /// The number of processes in the job.
    pub fn world_size(&self) -> usize {
        self.0.count()
    }

    /// Blocks until the ranks can no longer work together, which may be never, and tells why.
    pub fn wait_for_failure(&self) -> Error {
        Cause::Ranks(self.0.breakdown().clone()).into()
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .finish()
    }
}

/// Runs `first` for the first of the `contexts` on this thread, and `other` for each of the rest on
/// a thread of its own. Only the earliest failure is returned, since it causes any later ones.
pub(crate) fn on_each_rank<T, E: From<Error> + Send + Sync>(
    contexts: Vec<ExecutionContext>,
    first: impl FnOnce(&ExecutionContext) -> Result<T, E>,
    other: impl Fn(&ExecutionContext) -> Result<T, E> + Sync,
) -> Result<T, E> {
    let failure = OnceLock::new();
    let record = |error: E| _ = failure.set(error);
    // A rank leaves the job when its context is dropped, which has to follow the record of its
    // failure and precede the joining of the threads.
    let outcome = thread::scope(|scope| {
        let mut contexts = contexts.into_iter();
        let own = contexts.next().expect("a process has a rank");
        for context in contexts {
            let other = &other;
            let work = move || _ = other(&context).map_err(record);
            if let Err(error) = thread::Builder::new().spawn_scoped(scope, work) {
                record(Error::from(Cause::NoThread(error)).into());
                return None;
            }
        }
        first(&own).map_err(record).ok()
    });
    match failure.into_inner() {
        Some(error) => Err(error),
        None => Ok(outcome.expect("no rank has failed")),
    }
}
