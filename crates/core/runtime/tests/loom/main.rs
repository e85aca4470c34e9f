//! Model-checks the thread pool with loom, which tries the interleavings of the threads and the
//! values that weak memory ordering allows a load to see.
//!
//! The two lock-free modules are compiled here from their source, with loom's primitives as their
//! `sync`. Loom fails a test on a data race in a [`Shared`], and on a deadlock.
#![allow(unsafe_code)]

#[path = "../../src/thread_pool/schedule.rs"]
mod schedule;
mod sync;
#[path = "../../src/thread_pool/workers.rs"]
mod workers;

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use schedule::{Participant, Schedule, StepInfo, WorkItem};
use workers::{Workers, spin_until};

/// What a worker does when it has no task.
#[derive(Clone, Copy)]
enum Idle {
    Spins,
    Parks,
}

/// Runs `test` under every schedule that has at most so many `preemptions`.
fn model(preemptions: usize, idle: Idle, test: impl Fn() + Send + Sync + 'static) {
    sync::ELAPSED.set(match idle {
        Idle::Spins => Duration::ZERO,
        Idle::Parks => Duration::MAX,
    });
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(test);
}

/// A number in plain memory, like an element of a tensor.
#[derive(Default)]
struct Shared(sync::UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and panics at an access that is not synchronized.
unsafe impl Sync for Shared {}

impl Shared {
    fn get(&self) -> usize {
        // SAFETY: loom checks the access.
        self.0.with(|value| unsafe { *value })
    }

    fn add(&self, amount: usize) {
        // SAFETY: loom checks the access.
        self.0.with_mut(|value| unsafe { *value += amount });
    }
}

/// Leases one worker, and keeps the caller's part of the task going until the worker has started.
fn run_on_worker(workers: &mut Workers, work: impl Fn() + Sync) {
    let has_started = sync::AtomicBool::new(false);
    workers.acquire(1).run(&|thread_id| {
        if thread_id == 0 {
            spin_until(|| has_started.load(Relaxed));
        } else {
            has_started.store(true, Relaxed);
            work();
        }
    });
}

#[test]
fn a_worker_wakes_for_each_task_and_shares_memory_with_its_caller() {
    // Two threads that spin at once have far more interleavings.
    for (idle, preemptions) in [(Idle::Spins, 1), (Idle::Parks, 2)] {
        model(preemptions, idle, || {
            let mut workers = Workers::new(1);
            let value = Shared::default();
            for round in 1..=2 {
                value.add(10);
                run_on_worker(&mut workers, || value.add(1));
                assert_eq!(value.get(), 11 * round);
            }
        });
    }
}

#[test]
fn a_withdrawn_task_never_runs() {
    for idle in [Idle::Spins, Idle::Parks] {
        model(2, idle, || {
            let mut workers = Workers::new(1);
            let current = Shared::default();
            let runs = [Shared::default(), Shared::default()];
            for (round, runs) in runs.iter().enumerate() {
                workers.acquire(1).run(&|thread_id| {
                    if thread_id == 1 {
                        // Any other round than its own counts as many runs.
                        runs.add(if current.get() == round { 1 } else { 100 });
                    }
                });
                current.add(1);
            }
            drop(workers);
            assert!(runs.iter().all(|runs| runs.get() <= 1));
        });
    }
}

#[test]
fn concurrent_callers_never_share_a_worker() {
    model(2, Idle::Parks, || {
        let workers = Arc::new(loom::sync::Mutex::new(Workers::new(1)));
        let call = move || {
            let runs = Shared::default();
            let lease = workers.lock().unwrap().acquire(1);
            lease.run(&|thread_id| {
                if thread_id == 1 {
                    runs.add(1);
                }
            });
            assert!(runs.get() <= 1);
        };
        let other = sync::Builder::new().spawn(call.clone()).unwrap();
        call();
        other.join().unwrap();
    });
}

#[test]
fn a_worker_survives_a_panic() {
    model(2, Idle::Parks, || {
        let mut workers = Workers::new(1);
        run_on_worker(&mut workers, || resume_unwind(Box::new(())));
        let value = Shared::default();
        run_on_worker(&mut workers, || value.add(1));
        assert_eq!(value.get(), 1);
    });
}

#[test]
fn workers_shut_down_without_ever_getting_a_task() {
    model(2, Idle::Parks, || drop(Workers::new(2).acquire(2)));
}

const fn step(chunks: usize) -> StepInfo {
    StepInfo {
        chunks,
        overlaps: false,
    }
}

const fn overlapping(chunks: usize) -> StepInfo {
    StepInfo {
        chunks,
        overlaps: true,
    }
}

/// Steps in which each chunk reads all that the steps before its group wrote.
struct Program {
    steps: &'static [StepInfo],
    /// The step whose last chunk fails.
    failing_step: Option<usize>,
    /// For each step, how often each chunk has run.
    runs: Vec<Vec<Shared>>,
}

impl Program {
    fn new(steps: &'static [StepInfo], failing_step: Option<usize>) -> Self {
        let counters = |info: &StepInfo| (0..info.chunks).map(|_| Shared::default()).collect();
        Self {
            steps,
            failing_step,
            runs: steps.iter().map(counters).collect(),
        }
    }

    fn has_run_once(&self, steps: usize) -> bool {
        self.runs[..steps]
            .iter()
            .flatten()
            .all(|runs| runs.get() == 1)
    }
}

/// One thread's part in a [`Program`].
struct Checker<'a> {
    program: &'a Program,
    schedule: &'a Schedule<'a, ()>,
    previous_step: Option<usize>,
    has_stolen: &'a AtomicBool,
}

impl Participant for Checker<'_> {
    type Error = ();

    fn run(&mut self, item: WorkItem) -> Result<(), ()> {
        let steps = self.program.steps;
        let group_start = steps[..=item.step].iter().rposition(|info| !info.overlaps);
        assert!(self.program.has_run_once(group_start.unwrap()));
        let previous_step = self.previous_step.replace(item.step);
        assert_eq!(item.resumes, previous_step == Some(item.step));
        let assigned = self.schedule.assigned(item.step, item.thread_id);
        if item.thread_id > 0 && !assigned.contains(&item.chunk) {
            self.has_stolen.store(true, Relaxed);
        }
        let is_last = item.chunk + 1 == steps[item.step].chunks;
        if is_last && self.program.failing_step == Some(item.step) {
            return Err(());
        }
        self.program.runs[item.step][item.chunk].add(1);
        Ok(())
    }
}

/// Checks that each chunk runs once, and after the writes of the steps that it depends on.
fn check_steps(threads: usize, steps: &'static [StepInfo], failing_step: Option<usize>) {
    check_steps_on(threads, (1..threads).collect(), steps, failing_step);
}

/// As [`check_steps`], where only these `workers` of so many `threads` ever arrive.
fn check_steps_on(
    threads: usize,
    workers: Vec<usize>,
    steps: &'static [StepInfo],
    failing_step: Option<usize>,
) {
    let ever_stolen = Arc::new(AtomicBool::new(false));
    let has_stolen = ever_stolen.clone();
    let preemptions = if threads == 2 { 2 } else { 1 };
    model(preemptions, Idle::Parks, move || {
        let program = Arc::new(Program::new(steps, failing_step));
        let schedule = Arc::new(Schedule::new(steps, threads));
        let participate = |thread_id| {
            let program = program.clone();
            let schedule = schedule.clone();
            let has_stolen = has_stolen.clone();
            move || {
                let mut checker = Checker {
                    program: &program,
                    schedule: &schedule,
                    previous_step: None,
                    has_stolen: &has_stolen,
                };
                schedule.participate(thread_id, &mut checker);
            }
        };
        let spawn = |thread_id| sync::Builder::new().spawn(participate(thread_id)).unwrap();
        let others: Vec<_> = workers.iter().copied().map(spawn).collect();
        participate(0)();
        if failing_step.is_none() {
            // Before the others are joined, so that only the barrier can have made this visible.
            assert!(program.has_run_once(steps.len()));
        }
        for other in others {
            other.join().unwrap();
        }
        let result = Arc::into_inner(schedule).unwrap().into_result();
        assert_eq!(result.err(), failing_step.map(|step| (step, ())));
    });
    assert!(ever_stolen.load(Relaxed), "no worker ever stole a chunk");
}

#[test]
fn the_caller_runs_the_chunks_that_are_far_from_every_worker() {
    check_steps_on(
        18,
        vec![9],
        const { &[step(18), overlapping(2), step(2)] },
        None,
    );
}

#[test]
fn a_parallel_step_sees_the_previous_one() {
    check_steps(2, const { &[step(3), step(2)] }, None);
}

#[test]
fn serial_and_parallel_steps_see_each_other() {
    let steps = const { &[step(1), step(2), step(1), step(1), step(2), step(1)] };
    check_steps(2, steps, None);
}

#[test]
fn a_step_waits_for_the_whole_group_before_it() {
    check_steps(2, const { &[step(2), overlapping(2), step(2)] }, None);
}

/// One group, so that only the caller waits. Loom does not finish when two threads spin at once.
#[test]
fn three_threads_steal_from_each_other() {
    check_steps(3, const { &[step(3), overlapping(2)] }, None);
}

#[test]
fn a_failure_stops_every_thread_before_the_next_step() {
    check_steps(2, const { &[step(2), step(2), step(2)] }, Some(1));
}
