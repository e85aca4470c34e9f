//! Limits how much all requests together tokenize or decode at once, since both take many times a
//! request's size.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Tokenizing takes about a hundred times the bytes of a text.
const PROMPT_BYTES: u32 = 2 << 20;

pub struct Budgets {
    /// The bytes of the prompts that are being tokenized.
    pub prompts: Budget,
    /// The pixels of the images that are being decoded.
    pub images: Budget,
}

/// Work waits until there is room for its size. Small work has room of its own, so it never queues
/// behind large work.
pub struct Budget {
    size: u32,
    large: Arc<Semaphore>,
    small: Arc<Semaphore>,
}

impl Budgets {
    pub fn new(max_pixels: u32) -> Self {
        Self {
            prompts: Budget::new(PROMPT_BYTES),
            images: Budget::new(max_pixels),
        }
    }
}

impl Budget {
    fn new(size: u32) -> Self {
        Self {
            size,
            large: Semaphore::new(size as usize).into(),
            small: Semaphore::new(size as usize / 4).into(),
        }
    }

    pub fn size(&self) -> usize {
        self.size as usize
    }

    pub fn is_large(&self, size: usize) -> bool {
        size > self.size() / 16
    }

    /// Work that is larger than the whole budget runs alone. Move the permit into the work, which
    /// outlives a client that leaves.
    pub async fn acquire(&self, size: usize) -> OwnedSemaphorePermit {
        let room = if self.is_large(size) {
            &self.large
        } else {
            &self.small
        };
        room.clone()
            .acquire_many_owned(size.min(self.size()) as u32)
            .await
            .expect("it is never closed")
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn large_work_takes_turns_and_small_work_passes_it() {
        let budget = Budget::new(1600);
        let huge = budget.acquire(usize::MAX).now_or_never().unwrap();
        let mut waiting = Box::pin(budget.acquire(101));
        assert!((&mut waiting).now_or_never().is_none());
        assert!(budget.acquire(100).now_or_never().is_some());
        drop(huge);
        assert!(waiting.now_or_never().is_some());
    }
}
