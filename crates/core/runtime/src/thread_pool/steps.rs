//! Runs a list of steps on the current thread pool.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use schwann_ir::EvalError;

use super::parallel_region;
use super::prefetch::Prefetcher;
use super::schedule::{Participant, Schedule, StepInfo, WorkItem};
use crate::float_mode::with_ieee_floats;
use crate::{RunError, lock};

/// Calls `work` once for each chunk of each step, on up to `threads` threads with distinct ids.
/// Returns the first failure with its step.
///
/// `times`, if given, receives when each step ran. `weights(step, chunks)` gives the memory that is
/// worth prefetching for those chunks.
pub(crate) fn run_steps<'w>(
    steps: &[StepInfo],
    threads: usize,
    times: Option<&mut Vec<Range<Instant>>>,
    weights: impl Fn(usize, Range<usize>) -> &'w [u8] + Sync,
    work: impl Fn(WorkItem) -> Result<(), RunError> + Sync,
) -> Result<(), (usize, RunError)> {
    let schedule = Schedule::new(steps, threads);
    let times = times.map(Mutex::new);
    parallel_region(schedule.threads() - 1, &|thread_id| {
        let own_weights =
            |step| (step < steps.len()).then(|| weights(step, schedule.assigned(step, thread_id)));
        let timer = match &times {
            Some(times) if thread_id == 0 => Some(StepTimer {
                times: lock(times),
                step_start: Instant::now(),
            }),
            _ => None,
        };
        let mut runner = ChunkRunner {
            work: &work,
            prefetcher: Prefetcher::new(own_weights),
            timer,
        };
        with_ieee_floats(|| schedule.participate(thread_id, &mut runner));
    });
    schedule.into_result()
}

/// The state of one thread during [`run_steps`].
struct ChunkRunner<'a, 't, 'w, Work, Weights> {
    work: Work,
    prefetcher: Prefetcher<'w, Weights>,
    timer: Option<StepTimer<'a, 't>>,
}

struct StepTimer<'a, 't> {
    times: MutexGuard<'a, &'t mut Vec<Range<Instant>>>,
    step_start: Instant,
}

impl<'w, Work, Weights> Participant for ChunkRunner<'_, '_, 'w, Work, Weights>
where
    Work: Fn(WorkItem) -> Result<(), RunError>,
    Weights: Fn(usize) -> Option<&'w [u8]>,
{
    type Error = RunError;

    fn run(&mut self, item: WorkItem) -> Result<(), RunError> {
        // A panic must become a failure, or the other threads would wait for the chunk for ever.
        catch_unwind(AssertUnwindSafe(|| (self.work)(item))).unwrap_or_else(|_| {
            Err(EvalError::WrongValue("a kernel failed; please report this".into()).into())
        })
    }

    fn while_waiting(&mut self, step: usize, is_ready: impl Fn() -> bool) {
        self.prefetcher.prefetch(step, is_ready);
    }

    fn leave_step(&mut self) {
        if let Some(timer) = &mut self.timer {
            let now = Instant::now();
            timer.times.push(timer.step_start..now);
            timer.step_start = now;
        }
    }
}
