//! The pinned memory through which the host's bytes reach the card, and come back.
#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;

use schwann_runtime::{available_cores, for_each};

use crate::nvidia::{Context, Error, Event, PinnedMemory, Stream};

const SLOTS: usize = 4;
const SLOT_BYTES: usize = 4 << 20;

/// A ring of slots for large transfers. The host's threads fill or empty one slot while the card
/// moves another, which is several times as fast as the driver's own staging on one thread.
pub(crate) struct Staging {
    memory: PinnedMemory,
    /// For each slot, the end of the last transfer through it.
    moved: Vec<Event>,
    next: usize,
    threads: usize,
}

impl Staging {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        /// So many fill the bus.
        const MOST_THREADS: usize = 8;
        let moved = (0..SLOTS).map(|_| Event::new(context, false));
        Ok(Self {
            memory: zeroed(context, SLOTS * SLOT_BYTES)?,
            moved: moved.collect::<Result<_, _>>()?,
            next: 0,
            threads: available_cores().min(MOST_THREADS),
        })
    }

    /// Waits until the card has finished with `slot`, and returns its first `len` bytes.
    fn slot(&mut self, slot: usize, len: usize) -> Result<&mut [u8], Error> {
        self.moved[slot].synchronize()?;
        // SAFETY: the slot lies in the memory, and no transfer through it is under way.
        let all = unsafe { slice::from_raw_parts_mut(self.slot_start(slot), SLOT_BYTES) };
        Ok(&mut all[..len])
    }

    fn slot_start(&self, slot: usize) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(slot * SLOT_BYTES)
    }

    /// Adds a copy of `bytes` to `stream`. It has finished with them when it returns.
    ///
    /// # Safety
    /// There must be room at `to` until the copy has run.
    pub unsafe fn upload(&mut self, stream: &Stream, to: u64, bytes: &[u8]) -> Result<(), Error> {
        let threads = self.threads;
        for (address, part) in (to..).step_by(SLOT_BYTES).zip(bytes.chunks(SLOT_BYTES)) {
            let slot = self.next;
            self.next = (slot + 1) % SLOTS;
            copy_in_parallel(threads, self.slot(slot, part.len())?, part);
            // SAFETY: the slot is left alone until its event is done.
            unsafe { stream.upload(address, self.slot_start(slot), part.len()) }?;
            stream.record(&self.moved[slot])?;
        }
        Ok(())
    }

    /// Fills `bytes` from the card, after the work in `stream`.
    ///
    /// # Safety
    /// There must be as many bytes at `from`.
    pub unsafe fn download(
        &mut self,
        stream: &Stream,
        from: u64,
        bytes: &mut [u8],
    ) -> Result<(), Error> {
        let threads = self.threads;
        let len = bytes.len();
        let mut requested = 0;
        for (index, part) in bytes.chunks_mut(SLOT_BYTES).enumerate() {
            while requested < len.div_ceil(SLOT_BYTES).min(index + SLOTS) {
                let slot = requested % SLOTS;
                let start = requested * SLOT_BYTES;
                let part_len = SLOT_BYTES.min(len - start);
                // SAFETY: the host has emptied the slot, and earlier uploads precede this in the
                // stream.
                unsafe { stream.download(self.slot_start(slot), from + start as u64, part_len) }?;
                stream.record(&self.moved[slot])?;
                requested += 1;
            }
            let staged = self.slot(index % SLOTS, part.len())?;
            copy_in_parallel(threads, part, staged);
        }
        Ok(())
    }
}

fn copy_in_parallel(threads: usize, to: &mut [u8], from: &[u8]) {
    const PART_BYTES: usize = 128 << 10;
    let parts = to.chunks_mut(PART_BYTES).zip(from.chunks(PART_BYTES));
    for_each(threads, parts, |(to, from)| to.copy_from_slice(from));
}

/// The small inputs and outputs of a run, which move in one transfer each way. Its address never
/// changes, so a CUDA graph can include those transfers.
pub(crate) struct Mailbox {
    inputs: PinnedMemory,
    outputs: PinnedMemory,
}

impl Mailbox {
    /// The room in each direction.
    pub const BYTES: usize = 1 << 20;

    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        Ok(Self {
            inputs: zeroed(context, Self::BYTES)?,
            outputs: zeroed(context, Self::BYTES)?,
        })
    }

    /// The bytes that [`Self::send`] uploads.
    ///
    /// # Safety
    /// No such upload may be under way.
    pub unsafe fn inputs(&mut self) -> &mut [u8] {
        // SAFETY: the memory is initialized, and the caller vouches that the card leaves it alone.
        unsafe { slice::from_raw_parts_mut(self.inputs.as_ptr(), Self::BYTES) }
    }

    /// The bytes that [`Self::fetch`] has downloaded.
    ///
    /// # Safety
    /// No such download may be under way.
    pub unsafe fn outputs(&self) -> &[u8] {
        // SAFETY: as for the inputs.
        unsafe { slice::from_raw_parts(self.outputs.as_ptr(), Self::BYTES) }
    }

    /// Adds an upload of the first `len` bytes of the inputs to `stream`.
    ///
    /// # Safety
    /// There must be room at `to` until the copy has run.
    pub unsafe fn send(&self, stream: &Stream, to: u64, len: usize) -> Result<(), Error> {
        assert!(len <= Self::BYTES);
        // SAFETY: the mailbox outlives the work in the stream.
        unsafe { stream.upload(to, self.inputs.as_ptr(), len) }
    }

    /// Adds a download of `len` bytes into the outputs to `stream`.
    ///
    /// # Safety
    /// There must be as many bytes at `from` until the copy has run.
    pub unsafe fn fetch(&self, stream: &Stream, from: u64, len: usize) -> Result<(), Error> {
        assert!(len <= Self::BYTES);
        // SAFETY: the mailbox outlives the work in the stream.
        unsafe { stream.download(self.outputs.as_ptr(), from, len) }
    }
}

fn zeroed(context: &Arc<Context>, len: usize) -> Result<PinnedMemory, Error> {
    let memory = PinnedMemory::new(context, len)?;
    // SAFETY: the memory is new, and that long.
    unsafe { memory.as_ptr().write_bytes(0, len) };
    Ok(memory)
}
