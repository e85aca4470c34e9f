//! Lets several threads walk through a list of steps together.
//!
//! The chunks of a step are dealt out in consecutive runs, one for each seat, so that a thread
//! tends to find its data in its own cache. Who finishes early takes chunks from the others. A step
//! ends when its chunks are done, not when all threads have arrived, so a thread that is late or
//! absent delays nobody. Nobody waits for that if the next step does not depend on it.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use schwann_cpu::with_ieee_floats;
use schwann_ir::EvalError;
use smallvec::SmallVec;

use crate::lock;
use crate::pool::{spin_until, with_helpers};
use crate::readahead::Readahead;

/// What the threads need to know of a step.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    pub chunks: usize,
    /// Whether it may run beside the step before, and so beside all that that one may. Both have
    /// several chunks.
    pub overlaps: bool,
}

/// A chunk in the hands of a thread.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub step: usize,
    pub chunk: usize,
    pub seat: usize,
    /// Whether the seat's previous turn was in this step too.
    pub resumes: bool,
}

/// Runs `work` for each chunk of each step, in their order, on up to `threads` threads with
/// distinct seats. Returns the first failure with its step. `times`, if given, receives when each
/// step ran. `weights(step, chunks)` is what is worth reading ahead for those.
pub(crate) fn walk<'w>(
    steps: &[Pace],
    threads: usize,
    times: Option<&mut Vec<Range<Instant>>>,
    weights: impl Fn(usize, Range<usize>) -> &'w [u8] + Sync,
    work: impl Fn(Turn) -> Result<(), EvalError> + Sync,
) -> Result<(), (usize, EvalError)> {
    let seats = threads
        .min(steps.iter().map(|step| step.chunks).max().unwrap_or(1))
        .max(1);
    let walk = Walk {
        steps,
        claims: (0..seats).map(|_| Padded::default()).collect(),
        finished: Padded::default(),
        has_failed: AtomicBool::new(false),
        failure: OnceLock::new(),
        times: times.map(Mutex::new),
    };
    with_helpers(seats - 1, &|seat| {
        with_ieee_floats(|| _ = walk.take_part(seat, &weights, &work))
    });
    walk.failure.into_inner().map_or(Ok(()), Err)
}

/// Keeps a busy counter on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

struct Walk<'a> {
    steps: &'a [Pace],
    /// For each seat: a step in the upper half, and how many of the seat's chunks in it are taken
    /// in the lower. The step makes resetting needless.
    claims: SmallVec<[Padded<AtomicU64>; 8]>,
    /// The chunks that are done, over all steps.
    finished: Padded<AtomicUsize>,
    has_failed: AtomicBool,
    failure: OnceLock<(usize, EvalError)>,
    times: Option<Mutex<&'a mut Vec<Range<Instant>>>>,
}

impl Walk<'_> {
    /// Stops at a failure, which is then in `failure`.
    fn take_part<'w>(
        &self,
        seat: usize,
        weights: &impl Fn(usize, Range<usize>) -> &'w [u8],
        work: &impl Fn(Turn) -> Result<(), EvalError>,
    ) -> Result<(), ()> {
        let mut ahead = Readahead::new(|step| {
            (step < self.steps.len()).then(|| weights(step, self.dealt(step, seat)))
        });
        let mut clock = self
            .times
            .as_ref()
            .filter(|_| seat == 0)
            .map(|times| (lock(times), Instant::now()));
        // A lone chunk stays with the caller, whose cache holds the other small steps' results. The
        // others hear of it only before the next step that they share, and leave after the last.
        let end = if seat == 0 {
            self.steps.len()
        } else {
            self.steps
                .iter()
                .rposition(|step| step.chunks > 1)
                .map_or(0, |last| last + 1)
        };
        let mut due = 0;
        let mut unreported = 0;
        for (step, &Pace { chunks, overlaps }) in self.steps[..end].iter().enumerate() {
            let mut resumes = false;
            let mut run = |chunk: usize| {
                let turn = Turn {
                    step,
                    chunk,
                    seat,
                    resumes: std::mem::replace(&mut resumes, true),
                };
                let panicked = |_| {
                    Err(EvalError::WrongValue(
                        "a kernel failed; please report this".into(),
                    ))
                };
                catch_unwind(AssertUnwindSafe(|| work(turn)))
                    .unwrap_or_else(panicked)
                    .map_err(|error| {
                        _ = self.failure.set((step, error));
                        self.has_failed.store(true, Release);
                    })
            };
            if seat == 0 && (chunks == 1 || self.claims.len() == 1) {
                (0..chunks).try_for_each(run)?;
                unreported += chunks;
            } else if chunks > 1 {
                if step == 0 || !overlaps {
                    self.meet(std::mem::take(&mut unreported), due, |is_due| {
                        ahead.until(step, is_due)
                    })?;
                }
                for owner in (seat..seat + self.claims.len()).map(|owner| owner % self.claims.len())
                {
                    while let Some(chunk) = self.claim(step, owner) {
                        run(chunk)?;
                        unreported += 1;
                    }
                }
                if !self.steps.get(step + 1).is_some_and(|next| next.overlaps) {
                    // Only the caller may go on to work without another meeting.
                    let due = if seat == 0 { due + chunks } else { 0 };
                    self.meet(std::mem::take(&mut unreported), due, |is_due| {
                        ahead.until(step + 1, is_due)
                    })?;
                }
            }
            due += chunks;
            if let Some((times, start)) = &mut clock {
                let now = Instant::now();
                times.push(std::mem::replace(start, now)..now);
            }
        }
        Ok(())
    }

    /// Reports chunks as `done`, and waits until `due` are, or one has failed. `meanwhile` can ask
    /// whether that is so.
    fn meet(
        &self,
        done: usize,
        due: usize,
        meanwhile: impl FnOnce(&dyn Fn() -> bool),
    ) -> Result<(), ()> {
        if done > 0 {
            self.finished.0.fetch_add(done, Release);
        }
        let is_due =
            || due == 0 || self.finished.0.load(Acquire) >= due || self.has_failed.load(Acquire);
        meanwhile(&is_due);
        spin_until(is_due);
        if self.has_failed.load(Relaxed) {
            Err(())
        } else {
            Ok(())
        }
    }

    fn dealt(&self, step: usize, seat: usize) -> Range<usize> {
        let first = |seat: usize| (self.steps[step].chunks * seat).div_ceil(self.claims.len());
        first(seat)..first(seat + 1)
    }

    /// Takes the next of the chunks that were dealt to `owner` in `step`.
    fn claim(&self, step: usize, owner: usize) -> Option<usize> {
        let dealt = self.dealt(step, owner);
        let first = dealt.start;
        let count = dealt.len() as u64;
        let start = (step as u64) << 32;
        let taken = |claim: u64| claim.max(start) - start;
        let claim = self.claims[owner]
            .0
            .fetch_update(Relaxed, Relaxed, |claim| {
                (taken(claim) < count).then(|| claim.max(start) + 1)
            });
        claim.ok().map(|claim| first + taken(claim) as usize)
    }
}
