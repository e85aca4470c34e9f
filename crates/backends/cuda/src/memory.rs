//! The allocations that outlast a run of one segment: weights, state, and tensors on the card.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use schwann_runtime::{Allocation, Cancellation, ForeignMemory, RunError};

use crate::device::Gpu;
use crate::nvidia::{DeviceMemory, Error};
use crate::queue::Queue;

/// `len`, rounded up by at most an eighth, so that slowly growing requests do not each allocate.
pub(crate) fn with_headroom(len: usize) -> usize {
    let granule = (1 << len.max(1).ilog2().saturating_sub(3)).max(256);
    len.checked_next_multiple_of(granule).unwrap_or(len)
}

/// Keeps freed memory for the next run, since the driver waits for the card when it frees any.
/// All work is on one stream, so a block may be handed out while earlier work still uses it.
///
/// The most recently freed is last. Taking that one makes addresses repeat, as graphs need.
#[derive(Default)]
pub(crate) struct Pool(Mutex<Vec<DeviceMemory>>);

impl Pool {
    const MOST_BLOCKS: usize = 256;
    const MOST_BYTES: usize = 256 << 20;

    /// The most recently freed block of `len` bytes.
    fn take(&self, len: usize) -> Option<DeviceMemory> {
        // In a forked child, the lock may never be released.
        let mut blocks = self.0.try_lock()?;
        let index = blocks.iter().rposition(|block| block.len() == len)?;
        Some(blocks.remove(index))
    }

    /// Takes `block`, and returns those for which there is no room.
    fn keep(&self, block: DeviceMemory) -> Vec<DeviceMemory> {
        let blocks = self.0.try_lock();
        let Some(mut blocks) = blocks.filter(|_| block.len() <= Self::MOST_BYTES) else {
            return vec![block];
        };
        blocks.push(block);
        let mut bytes = 0;
        let newest = blocks.iter().rev().take(Self::MOST_BLOCKS);
        let kept = newest.take_while(|block| {
            bytes += block.len();
            bytes <= Self::MOST_BYTES
        });
        let excess = blocks.len() - kept.count();
        blocks.drain(..excess).collect()
    }
}

impl Gpu {
    /// A block of exactly `len` bytes.
    pub fn allocate(&self, len: usize) -> Result<DeviceMemory, Error> {
        if let Some(block) = self.pool.take(len) {
            return Ok(block);
        }
        match DeviceMemory::new(&self.context, len) {
            Err(Error::OutOfMemory) => {
                let unused = std::mem::take(&mut *self.pool.0.lock());
                self.queue.settle()?;
                drop(unused);
                DeviceMemory::new(&self.context, len)
            }
            outcome => outcome,
        }
    }
}

/// Memory on the card.
pub(crate) struct Memory {
    gpu: Arc<Gpu>,
    address: u64,
    len: usize,
    /// Our own block, unless the memory is `foreign`.
    block: Option<DeviceMemory>,
    foreign: Option<ForeignMemory>,
}

impl Memory {
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Self, Error> {
        // Larger blocks are mostly weights, which would waste their headroom.
        const MOST_ROUNDED: usize = 1 << 20;
        let block_len = if len <= MOST_ROUNDED {
            with_headroom(len)
        } else {
            len
        };
        let block = gpu.allocate(block_len)?;
        Ok(Self {
            gpu: gpu.clone(),
            address: block.address(),
            len,
            block: Some(block),
            foreign: None,
        })
    }

    pub fn zeroed(gpu: &Arc<Gpu>, len: usize) -> Result<Self, RunError> {
        let memory = Self::new(gpu, len)?;
        // SAFETY: the memory is that long.
        memory.transfer(None, |queue| unsafe {
            queue.stream.zero(memory.address, len)
        })?;
        Ok(memory)
    }

    /// # Safety
    /// The fields of `memory` must be as they are documented.
    pub unsafe fn foreign(gpu: &Arc<Gpu>, memory: ForeignMemory) -> Self {
        Self {
            gpu: gpu.clone(),
            address: memory.address as u64,
            len: memory.len,
            block: None,
            foreign: Some(memory),
        }
    }

    /// `allocation`, if it is on `gpu`.
    pub fn of<'a>(allocation: &'a dyn Allocation, gpu: &Arc<Gpu>) -> Result<&'a Self, RunError> {
        let memory = (allocation as &dyn Any).downcast_ref::<Self>();
        memory
            .filter(|own| Arc::ptr_eq(&own.gpu, gpu))
            .ok_or_else(|| {
                RunError::Device(
                    "a tensor is on another device than the model; move it there".into(),
                )
            })
    }

    /// The address of the `len` bytes from `offset` on, if the memory has them.
    pub fn range(&self, offset: usize, len: usize) -> Result<u64, RunError> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(self.address + offset as u64),
            _ => Err(RunError::wrong_size()),
        }
    }

    /// Takes a turn with the queue, in order with the owners of this memory and of the `other`.
    fn transfer(
        &self,
        other: Option<&Self>,
        work: impl FnOnce(&mut Queue) -> Result<(), Error>,
    ) -> Result<(), RunError> {
        let foreign = other.into_iter().chain([self]).flat_map(|own| &own.foreign);
        let callers: Vec<usize> = foreign.map(|own| own.stream).collect();
        let never = Cancellation::default();
        // SAFETY: foreign memory comes with a stream of this card.
        unsafe {
            self.gpu
                .queue
                .take_turn(&callers, &never, |queue| Ok(work(queue)?))
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else {
            return;
        };
        let excess = self.gpu.pool.keep(block);
        if !excess.is_empty() {
            _ = self.gpu.queue.settle();
        }
        drop(excess);
    }
}

impl Allocation for Memory {
    fn size(&self) -> usize {
        self.len
    }

    fn address(&self) -> Option<usize> {
        Some(self.address as usize)
    }

    fn write(&self, bytes: &[u8]) -> Result<(), RunError> {
        let to = self.range(0, bytes.len())?;
        // SAFETY: the range has been checked.
        self.transfer(None, |queue| unsafe {
            queue.staging.upload(&queue.stream, to, bytes)
        })
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), RunError> {
        let from = self.range(offset, bytes.len())?;
        // SAFETY: the range has been checked.
        self.transfer(None, |queue| unsafe {
            queue.staging.download(&queue.stream, from, bytes)
        })
    }

    fn copy_from(&self, source: &dyn Allocation, len: usize) -> Result<(), RunError> {
        let source = Self::of(source, &self.gpu)?;
        let (to, from) = (self.range(0, len)?, source.range(0, len)?);
        self.transfer(Some(source), |queue| copy(queue, to, from, len))
    }

    fn copy_within(&self, pairs: &[[usize; 2]], len: usize) -> Result<(), RunError> {
        let mut addresses = Vec::new();
        for &[from, to] in pairs {
            addresses.push((self.range(to, len)?, self.range(from, len)?));
        }
        self.transfer(None, |queue| {
            addresses
                .iter()
                .try_for_each(|&(to, from)| copy(queue, to, from, len))
        })
    }
}

/// Copies between two ranges that have been checked, and that are the same or apart.
fn copy(queue: &Queue, to: u64, from: u64, len: usize) -> Result<(), Error> {
    if to == from {
        return Ok(());
    }
    assert!(to.abs_diff(from) >= len as u64, "the ranges overlap");
    // SAFETY: memory is freed only after the work that uses it.
    unsafe { queue.stream.copy(to, from, len) }
}
