//! Reuses the buffers of values that pass between segments, so that their bind groups last too.
//!
//! The pool keeps nothing alive. A segment holds on to the buffers of its last outputs, so they are
//! freed with the model, and weights are freed as soon as they are dropped.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use schwann_runtime::RunError;

use crate::device::Gpu;
use crate::memory::{Buffers, Memory};

#[derive(Default)]
pub(crate) struct Pool(Mutex<Vec<Weak<Buffers>>>);

impl Pool {
    /// `len` bytes with any contents. The oldest buffers come first, so that each run gets the same.
    pub fn allocate(&self, gpu: &Arc<Gpu>, len: usize) -> Result<Arc<Memory>, RunError> {
        gpu.check()?;
        let mut known = self.0.lock();
        known.retain(|buffers| buffers.strong_count() > 0);
        for buffers in known.iter().filter_map(Weak::upgrade) {
            if let Some(memory) = Memory::reuse(gpu, buffers, len) {
                return Ok(memory);
            }
        }
        let memory = Memory::new(gpu, len)?;
        known.push(Arc::downgrade(&memory.buffers));
        Ok(memory)
    }
}

#[cfg(test)]
mod tests {
    use crate::adapter::test_gpu;

    #[test]
    fn only_buffers_that_are_kept_and_unused_come_back() {
        let gpu = test_gpu();
        let allocate = |len| gpu.pool.allocate(&gpu, len).unwrap();
        let first = allocate(64);
        let kept = first.buffers.clone();
        let other = allocate(64).buffers.id;
        assert_ne!(other, kept.id);

        drop(first);
        assert_ne!(allocate(32).buffers.id, kept.id);
        let again = allocate(64);
        assert_eq!(again.buffers.id, kept.id);
        assert!(![kept.id, other].contains(&allocate(64).buffers.id));
    }
}
