//! Times calls from several threads.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// When to stop.
#[derive(Clone, Copy)]
pub enum Extent {
    Time(Duration),
    Runs(usize),
}

/// There is at least one run.
pub struct Times {
    /// The seconds of each, the shortest first.
    sorted: Vec<f64>,
    pub seconds: f64,
}

impl Times {
    /// Lets each of `workers` call `run` again and again.
    pub fn of(run: impl Fn() -> Result<()> + Sync, workers: usize, extent: Extent) -> Result<Self> {
        let begun = AtomicUsize::new(0);
        let has_failed = AtomicBool::new(false);
        let start = Instant::now();
        let goes_on = || match (begun.fetch_add(1, Ordering::Relaxed), extent) {
            _ if has_failed.load(Ordering::Relaxed) => false,
            (earlier, Extent::Runs(runs)) => earlier < runs,
            (earlier, Extent::Time(time)) => earlier == 0 || start.elapsed() < time,
        };
        let work = || {
            let timed = || {
                goes_on()
                    .then(Instant::now)
                    .map(|before| run().map(|()| before.elapsed().as_secs_f64()))
            };
            std::iter::from_fn(timed)
                .collect::<Result<Vec<f64>>>()
                .inspect_err(|_| has_failed.store(true, Ordering::Relaxed))
        };
        let mut sorted = thread::scope(|scope| {
            let others: Vec<_> = (1..workers)
                .map(|_| thread::Builder::new().spawn_scoped(scope, work))
                .collect();
            others.into_iter().try_fold(work()?, |mut times, other| {
                let joined = other.context("cannot start that many workers")?.join();
                times.extend(joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
                anyhow::Ok(times)
            })
        })?;
        let seconds = start.elapsed().as_secs_f64();
        sorted.sort_by(f64::total_cmp);
        Ok(Self { sorted, seconds })
    }

    pub fn runs(&self) -> usize {
        self.sorted.len()
    }

    /// By nearest rank, so it is a time that was really seen.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.sorted[(self.runs() * percent).div_ceil(100).max(1) - 1]
    }
}
