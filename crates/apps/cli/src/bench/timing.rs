//! Times calls from several threads.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// When a measurement ends.
#[derive(Clone, Copy)]
pub enum StopAfter {
    Time(Duration),
    /// So many runs of all workers together.
    Runs(usize),
    /// So many runs of each worker.
    RunsEach(usize),
}

/// The times of one or more runs.
pub struct Timings {
    /// The seconds of each run, the shortest first.
    sorted: Vec<f64>,
    /// The wall-clock time of the whole measurement.
    pub seconds: f64,
}

/// What the workers of one measurement share.
struct Measuring {
    start: Instant,
    stop: StopAfter,
    runs_begun: AtomicUsize,
    has_failed: AtomicBool,
}

impl Measuring {
    /// `own_runs` are those that the calling worker has made.
    fn may_begin_run(&self, own_runs: usize) -> bool {
        let earlier_runs = self.runs_begun.fetch_add(1, Ordering::Relaxed);
        let is_due = match self.stop {
            StopAfter::Runs(runs) => earlier_runs < runs,
            StopAfter::RunsEach(runs) => own_runs < runs,
            StopAfter::Time(time) => earlier_runs == 0 || self.start.elapsed() < time,
        };
        is_due && !self.has_failed.load(Ordering::Relaxed)
    }

    /// One worker's loop, which gives the seconds of each of its runs.
    fn work(&self, run: impl Fn() -> Result<()>) -> Result<Vec<f64>> {
        let mut times = Vec::new();
        while self.may_begin_run(times.len()) {
            let start = Instant::now();
            run().inspect_err(|_| self.has_failed.store(true, Ordering::Relaxed))?;
            times.push(start.elapsed().as_secs_f64());
        }
        Ok(times)
    }
}

impl Timings {
    /// Lets each of `workers` threads call `run` again and again.
    pub fn measure(
        run: impl Fn() -> Result<()> + Sync,
        workers: usize,
        stop: StopAfter,
    ) -> Result<Self> {
        let measuring = Measuring {
            start: Instant::now(),
            stop,
            runs_begun: AtomicUsize::new(0),
            has_failed: AtomicBool::new(false),
        };
        let work = || measuring.work(&run);
        let mut sorted = thread::scope(|scope| {
            let others: Vec<_> = (1..workers)
                .map(|_| thread::Builder::new().spawn_scoped(scope, work))
                .collect();
            let mut times = work()?;
            for other in others {
                let joined = other.context("cannot start that many workers")?.join();
                times.extend(joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            anyhow::Ok(times)
        })?;
        let seconds = measuring.start.elapsed().as_secs_f64();
        sorted.sort_by(f64::total_cmp);
        Ok(Self { sorted, seconds })
    }

    pub fn runs(&self) -> usize {
        self.sorted.len()
    }

    /// A percentile in seconds.
    pub fn percentile(&self, percent: usize) -> f64 {
        percentile(&self.sorted, percent)
    }
}

/// A percentile of one or more values, by nearest rank, so that it is one that was really seen.
pub fn percentile(sorted: &[f64], percent: usize) -> f64 {
    sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
}
