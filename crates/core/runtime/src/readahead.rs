//! Puts a thread's waiting to use: it reads the weights of its next steps into its cache.
//!
//! While a language model writes a token, memory is the limit, and would otherwise stand idle
//! during each small step.

use std::hint::black_box;

use schwann_cpu::second_cache_bytes;

use crate::memory::ALIGNMENT;

pub(crate) struct Readahead<'a, F> {
    /// What this thread is going to read in a step, or `None` after the last.
    weights_of: F,
    /// The first step that has not been asked about.
    next: usize,
    /// Of the step before that.
    unread: &'a [u8],
    /// More bytes than this would push the first ones out of the cache again.
    room: usize,
}

impl<'a, F: Fn(usize) -> Option<&'a [u8]>> Readahead<'a, F> {
    pub fn new(weights_of: F) -> Self {
        Self {
            weights_of,
            next: 0,
            unread: &[],
            room: 0,
        }
    }

    /// Reads for the steps from `step` on, until `is_due` or there is nothing more to read.
    pub fn until(&mut self, step: usize, is_due: impl Fn() -> bool) {
        /// Enough to keep memory busy, and little enough to be back in about the time of one miss.
        const BURST: usize = 16 * ALIGNMENT;
        if self.next <= step {
            self.next = step;
            self.unread = &[];
            self.room = second_cache_bytes() / 2;
        }
        while self.room > 0 && !is_due() {
            if self.unread.is_empty() {
                let Some(weights) = (self.weights_of)(self.next) else {
                    return;
                };
                self.next = self.next + 1;
                self.unread = weights;
            }
            let burst;
            (burst, self.unread) = self.unread.split_at(BURST.min(self.unread.len()));
            black_box(
                burst
                    .iter()
                    .step_by(ALIGNMENT)
                    .fold(0, |all, byte| all | byte),
            );
            self.room = self.room.saturating_sub(burst.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn reading_stops_when_work_is_due_or_the_cache_is_full() {
        let weights = vec![0; second_cache_bytes() / 4];
        let asked = RefCell::new(Vec::new());
        let mut ahead = Readahead::new(|step| {
            asked.borrow_mut().push(step);
            (step < 8).then_some(if step == 1 { &[] } else { &weights[..] })
        });
        ahead.until(0, || true);
        assert_eq!(asked.take(), [0_usize; 0]);
        ahead.until(0, || false);
        ahead.until(1, || false);
        assert_eq!(asked.take(), [0, 1, 2]);
        ahead.until(7, || false);
        assert_eq!(asked.take(), [7, 8]);
    }
}
