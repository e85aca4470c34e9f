//! Prefetches the weights of a thread's next steps into L2 while it waits at a barrier.
//!
//! Decode is bound by memory bandwidth, and memory would otherwise stand idle during each serial
//! step.

use std::hint::black_box;

use crate::memory::ALIGNMENT;
use crate::topology::l2_cache_bytes;

pub(super) struct Prefetcher<'a, F> {
    /// The weights that this thread will read in a step, or `None` past the last step.
    weights_of: F,
    /// The first step whose weights have not been looked up.
    next_step: usize,
    /// What is left to prefetch of the step before `next_step`.
    unread: &'a [u8],
    /// The bytes that may still be prefetched. More would evict the first ones again.
    budget: usize,
}

impl<'a, F: Fn(usize) -> Option<&'a [u8]>> Prefetcher<'a, F> {
    pub fn new(weights_of: F) -> Self {
        Self {
            weights_of,
            next_step: 0,
            unread: &[],
            budget: 0,
        }
    }

    /// Prefetches for the steps from `step` on, until `is_ready` or nothing more is worth reading.
    pub fn prefetch(&mut self, step: usize, is_ready: impl Fn() -> bool) {
        /// Enough to keep memory busy, and little enough to be back in about the time of one miss.
        const BURST: usize = 16 * ALIGNMENT;
        if self.next_step <= step {
            self.next_step = step;
            self.unread = &[];
            self.budget = l2_cache_bytes() / 2;
        }
        while self.budget > 0 && !is_ready() {
            if self.unread.is_empty() {
                let Some(weights) = (self.weights_of)(self.next_step) else {
                    return;
                };
                self.next_step += 1;
                self.unread = weights;
            }
            let (burst, rest) = self.unread.split_at(BURST.min(self.unread.len()));
            self.unread = rest;
            let one_per_line = burst.iter().step_by(ALIGNMENT);
            black_box(one_per_line.fold(0, |all, byte| all | byte));
            self.budget = self.budget.saturating_sub(burst.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn prefetching_stops_when_the_barrier_opens_or_the_cache_is_full() {
        let weights = vec![0; l2_cache_bytes() / 4];
        let asked = RefCell::new(Vec::new());
        let mut prefetcher = Prefetcher::new(|step| {
            asked.borrow_mut().push(step);
            (step < 8).then_some(if step == 1 { &[] } else { &weights[..] })
        });
        prefetcher.prefetch(0, || true);
        assert_eq!(asked.take(), [0_usize; 0]);
        prefetcher.prefetch(0, || false);
        prefetcher.prefetch(1, || false);
        assert_eq!(asked.take(), [0, 1, 2]);
        prefetcher.prefetch(7, || false);
        assert_eq!(asked.take(), [7, 8]);
    }
}
