//! Work stealing within a step, and the barrier between steps.
//!
//! Every thread goes through the same list of steps. Thread 0 is the caller; any other thread may
//! arrive late or never.
//!
//! - A *serial* step has one chunk. The caller runs it, since its cache holds the results of the
//!   other small steps.
//! - The chunks of a *parallel* step are assigned to the threads in consecutive ranges, so that a
//!   thread tends to find its data in its own cache. A thread claims the chunks of its own range,
//!   and then steals what is left of the next few. Only the caller goes on to all ranges, so the
//!   traffic between cores grows no faster than their number.
//! - Consecutive parallel steps that are independent of each other form a *group*, with no barrier
//!   inside it.
//!
//! The barrier counts finished chunks, not arrived threads, so an absent thread delays nobody. It
//! has one rule: **a group or a serial step starts only when `finished` has reached the number of
//! chunks before it.** A thread adds its chunks to `finished` with release ordering, and waits for
//! the count with acquire ordering, so it then sees all that those chunks wrote.
//!
//! To keep that shared counter quiet, a thread publishes its chunks only at the start and the end
//! of a group. The caller also waits at the end of each group. From there to the next group it is
//! the only thread at work, so serial steps need no synchronization at all.

use std::mem;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::sync::{AtomicBool, AtomicU64, AtomicUsize};
use super::workers::spin_until;

/// The ranges that a thread takes chunks from before it waits: its own, and those after it.
const NEAR_RANGES: usize = 8;

/// What the threads need to know about a step.
#[derive(Clone, Copy)]
pub(crate) struct StepInfo {
    pub chunks: usize,
    /// Whether the step joins the group of the previous step: it is independent of every step in
    /// that group. Both steps must have several chunks.
    pub overlaps: bool,
}

/// A chunk that a thread has claimed.
#[derive(Clone, Copy)]
pub(crate) struct WorkItem {
    pub step: usize,
    pub chunk: usize,
    pub thread_id: usize,
    /// Whether the thread's previous chunk was of the same step.
    pub resumes: bool,
}

/// What one thread does with its chunks and with its waiting time.
pub(super) trait Participant {
    type Error;

    fn run(&mut self, item: WorkItem) -> Result<(), Self::Error>;

    /// Uses the wait before `step`. It should return soon after `is_ready` does.
    fn while_waiting(&mut self, _step: usize, _is_ready: impl Fn() -> bool) {}

    /// Called each time that the thread leaves a step.
    fn leave_step(&mut self) {}
}

/// Keeps a contended counter on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

/// What a thread remembers between its chunks of parallel steps.
struct Thread {
    id: usize,
    previous_step: Option<usize>,
}

/// Some chunk has failed, so the thread stops.
struct Aborted;

/// The state that the threads share during one pass through a list of steps.
pub(super) struct Schedule<'a, E> {
    steps: &'a [StepInfo],
    /// For each thread's range: a step in the upper 32 bits, and the number of chunks claimed in
    /// that step in the lower 32. Thanks to the step, a counter never needs resetting.
    claimed: SmallVec<[CachePadded<AtomicU64>; 8]>,
    /// The number of published chunks, over all steps.
    finished: CachePadded<AtomicUsize>,
    has_failed: AtomicBool,
    failure: OnceLock<(usize, E)>,
}

impl<'a, E> Schedule<'a, E> {
    /// A schedule for `max_threads` threads, or fewer if no step has that many chunks.
    pub fn new(steps: &'a [StepInfo], max_threads: usize) -> Self {
        let max_chunks = steps.iter().map(|step| step.chunks).max().unwrap_or(1);
        let threads = max_threads.min(max_chunks).max(1);
        Self {
            steps,
            claimed: (0..threads).map(|_| CachePadded::default()).collect(),
            finished: CachePadded::default(),
            has_failed: AtomicBool::new(false),
            failure: OnceLock::new(),
        }
    }

    pub fn threads(&self) -> usize {
        self.claimed.len()
    }

    /// The chunks of `step` that `thread_id` runs if nobody steals.
    pub fn assigned(&self, step: usize, thread_id: usize) -> Range<usize> {
        let start = |id: usize| (self.steps[step].chunks * id).div_ceil(self.threads());
        start(thread_id)..start(thread_id + 1)
    }

    /// Takes a thread through the steps. When the caller returns from this, every chunk has run or
    /// one has failed.
    pub fn participate(&self, thread_id: usize, participant: &mut impl Participant<Error = E>) {
        _ = self.run_steps(thread_id, participant);
    }

    /// The first failure, with its step.
    pub fn into_result(self) -> Result<(), (usize, E)> {
        self.failure.into_inner().map_or(Ok(()), Err)
    }

    fn run_steps(
        &self,
        thread_id: usize,
        participant: &mut impl Participant<Error = E>,
    ) -> Result<(), Aborted> {
        let is_caller = thread_id == 0;
        let end = if is_caller {
            self.steps.len()
        } else {
            // A worker leaves after the last parallel step.
            let last = self.steps.iter().rposition(|info| self.is_parallel(info));
            last.map_or(0, |last| last + 1)
        };
        let mut chunks_before = 0;
        let mut unpublished = 0;
        let mut group_start = 0;
        let mut thread = Thread {
            id: thread_id,
            previous_step: None,
        };
        for (step, info) in self.steps[..end].iter().enumerate() {
            if self.is_parallel(info) {
                if self.is_group_boundary(step) {
                    self.publish(mem::take(&mut unpublished));
                    self.wait_for(chunks_before, step, participant)?;
                    group_start = step;
                }
                for distance in 0..self.threads().min(NEAR_RANGES) {
                    let owner = (thread_id + distance) % self.threads();
                    unpublished += self.run_range(step, owner, &mut thread, participant)?;
                }
                if self.is_group_boundary(step + 1) {
                    self.publish(mem::take(&mut unpublished));
                    if is_caller {
                        let end = chunks_before + info.chunks;
                        self.run_far_ranges(group_start..step + 1, end, &mut thread, participant)?;
                        self.wait_for(end, step + 1, participant)?;
                    }
                }
            } else if is_caller {
                self.run_serial(step, participant)?;
                unpublished += info.chunks;
            }
            chunks_before += info.chunks;
            participant.leave_step();
        }
        Ok(())
    }

    fn is_parallel(&self, info: &StepInfo) -> bool {
        info.chunks > 1 && self.threads() > 1
    }

    /// Whether no group spans both `step` and the step before it.
    fn is_group_boundary(&self, step: usize) -> bool {
        step == 0 || !self.steps.get(step).is_some_and(|info| info.overlaps)
    }

    fn run_serial(
        &self,
        step: usize,
        participant: &mut impl Participant<Error = E>,
    ) -> Result<(), Aborted> {
        for chunk in 0..self.steps[step].chunks {
            let item = WorkItem {
                step,
                chunk,
                thread_id: 0,
                resumes: chunk > 0,
            };
            self.run_chunk(item, participant)?;
        }
        Ok(())
    }

    /// Runs the chunks of `step` that are assigned to `owner`, until none is unclaimed. Returns how
    /// many this thread ran.
    fn run_range(
        &self,
        step: usize,
        owner: usize,
        thread: &mut Thread,
        participant: &mut impl Participant<Error = E>,
    ) -> Result<usize, Aborted> {
        let mut count = 0;
        while let Some(chunk) = self.claim(step, owner) {
            let item = WorkItem {
                step,
                chunk,
                thread_id: thread.id,
                resumes: thread.previous_step.replace(step) == Some(step),
            };
            self.run_chunk(item, participant)?;
            count += 1;
        }
        Ok(count)
    }

    /// The caller takes what absent or slow threads have left of a `group`, unless `finished`
    /// reaches `end` first.
    fn run_far_ranges(
        &self,
        group: Range<usize>,
        end: usize,
        caller: &mut Thread,
        participant: &mut impl Participant<Error = E>,
    ) -> Result<(), Aborted> {
        for step in group {
            for owner in NEAR_RANGES..self.threads() {
                if self.finished.0.load(Relaxed) >= end {
                    return Ok(());
                }
                self.publish(self.run_range(step, owner, caller, participant)?);
            }
        }
        Ok(())
    }

    fn run_chunk(
        &self,
        item: WorkItem,
        participant: &mut impl Participant<Error = E>,
    ) -> Result<(), Aborted> {
        participant.run(item).map_err(|error| {
            _ = self.failure.set((item.step, error));
            self.has_failed.store(true, Release);
            Aborted
        })
    }

    /// Claims the next of the chunks of `step` that are assigned to `owner`.
    fn claim(&self, step: usize, owner: usize) -> Option<usize> {
        let assigned = self.assigned(step, owner);
        let step_start = (step as u64) << 32;
        // A counter from an earlier step reads as 0, and one from a later step as exhausted.
        let claimed_in_step = |counter: u64| counter.saturating_sub(step_start);
        let advance = |counter: u64| {
            let claimed = claimed_in_step(counter);
            (claimed < assigned.len() as u64).then(|| step_start + claimed + 1)
        };
        let counter = &self.claimed[owner].0;
        let previous = counter.fetch_update(Relaxed, Relaxed, advance).ok()?;
        Some(assigned.start + claimed_in_step(previous) as usize)
    }

    /// Counts `chunks` as finished, and releases their writes.
    fn publish(&self, chunks: usize) {
        if chunks > 0 {
            self.finished.0.fetch_add(chunks, Release);
        }
    }

    /// The barrier before `step`: waits until `chunks` are finished, and acquires their writes.
    fn wait_for(
        &self,
        chunks: usize,
        step: usize,
        participant: &mut impl Participant<Error = E>,
    ) -> Result<(), Aborted> {
        let is_ready = || self.finished.0.load(Acquire) >= chunks || self.has_failed.load(Acquire);
        participant.while_waiting(step, is_ready);
        spin_until(is_ready);
        if self.has_failed.load(Relaxed) {
            return Err(Aborted);
        }
        Ok(())
    }
}
