//! GPU memory. An allocation larger than one binding is split into parts, among which shaders
//! choose at each access.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use schwann_runtime::{Allocation, Cancellation, RunError};
use wgpu::BufferUsages;

use crate::device::Gpu;

/// The most bytes that go through the host's staging memory at a time.
const TRANSFER: usize = 64 << 20;
const WORD: usize = size_of::<u32>();

pub(crate) struct Memory {
    gpu: Arc<Gpu>,
    /// Unique within the process, and never reused.
    pub id: u64,
    pub len: usize,
    pub parts: Vec<wgpu::Buffer>,
    /// The host's copy of an uploaded constant. Its address is a key of [`Uploads`], so it must
    /// stay allocated.
    _source: Option<Bytes>,
}

/// The weights on a GPU, by their address in the host's memory, so that all plans of a model share
/// them.
#[derive(Default)]
pub(crate) struct Uploads(Mutex<HashMap<Range<usize>, Weak<Memory>>>);

impl Memory {
    /// Allocates `len` bytes of zeros.
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Arc<Self>, RunError> {
        Self::allocate(gpu, len, None)
    }

    /// Uploads `bytes`, or shares an earlier upload of them.
    pub fn of_constant(gpu: &Arc<Gpu>, bytes: &Bytes) -> Result<Arc<Self>, RunError> {
        let place = bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
        let mut uploads = gpu.uploads.0.lock();
        if let Some(known) = uploads.get(&place).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let memory = Self::allocate(gpu, bytes.len(), Some(bytes.clone()))?;
        memory.write(bytes)?;
        if uploads.len() == uploads.capacity() {
            uploads.retain(|_, known| known.strong_count() > 0);
        }
        uploads.insert(place, Arc::downgrade(&memory));
        Ok(memory)
    }

    fn allocate(gpu: &Arc<Gpu>, len: usize, source: Option<Bytes>) -> Result<Arc<Self>, RunError> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let count = Self::parts_for(gpu, len);
        if count >= gpu.limits.max_storage_buffers_per_shader_stage as usize {
            return Err(gpu.error(format_args!(
                "cannot address a tensor of {len} bytes; use smaller inputs"
            )));
        }
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let part = |part: usize| {
            gpu.guarded(|| Ok(gpu.buffer((len - part * gpu.part_len).min(gpu.part_len), usage)))
        };
        let id = IDS.fetch_add(1, Ordering::Relaxed);
        let parts = (0..count).map(part).collect::<Result<_, _>>()?;
        Ok(Arc::new(Self {
            gpu: gpu.clone(),
            id,
            len,
            parts,
            _source: source,
        }))
    }

    /// The number of bindings that `len` bytes take.
    pub fn parts_for(gpu: &Gpu, len: usize) -> usize {
        len.div_ceil(gpu.part_len).max(1)
    }

    /// Cuts `bytes` into spans that lie in one part and are at most `most` long. Yields the part,
    /// the offset in it, and the span.
    fn spans(
        &self,
        mut bytes: Range<usize>,
        most: usize,
    ) -> impl Iterator<Item = (&wgpu::Buffer, u64, Range<usize>)> {
        std::iter::from_fn(move || {
            let part = bytes.start / self.gpu.part_len;
            let offset = bytes.start % self.gpu.part_len;
            let span =
                bytes.start..bytes.start + bytes.len().min(most).min(self.gpu.part_len - offset);
            bytes.start = span.end;
            (!span.is_empty()).then(|| (&self.parts[part], offset as u64, span))
        })
    }

    /// Queues a write of `bytes` to the start of this memory, ahead of the next submission.
    pub fn enqueue(&self, bytes: &[u8]) -> Result<(), RunError> {
        for (part, offset, span) in self.spans(0..bytes.len(), TRANSFER) {
            let (words, rest) = bytes[span.clone()].as_chunks::<WORD>();
            if !words.is_empty() {
                self.gpu
                    .queue
                    .write_buffer(part, offset, words.as_flattened());
            }
            if !rest.is_empty() {
                let last: [u8; WORD] =
                    std::array::from_fn(|place| rest.get(place).copied().unwrap_or(0));
                self.gpu
                    .queue
                    .write_buffer(part, offset + size_of_val(words) as u64, &last);
            }
            if span.len() == TRANSFER {
                self.gpu.submit_and_wait(
                    self.gpu.encoder(),
                    &[],
                    &Cancellation::default(),
                    |_| (),
                )?;
            }
        }
        Ok(())
    }

    /// Copies the range `bytes`, which starts on a word, to `other` at `start`.
    pub fn copy_to(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        bytes: Range<usize>,
        other: &wgpu::Buffer,
        start: usize,
    ) {
        for (part, offset, span) in
            self.spans(bytes.start..bytes.end.next_multiple_of(WORD), usize::MAX)
        {
            let to = start + span.start - bytes.start;
            encoder.copy_buffer_to_buffer(part, offset, other, to as u64, span.len() as u64);
        }
    }
}

impl Allocation for Memory {
    fn write(&self, bytes: &[u8]) -> Result<(), RunError> {
        // The staging memory is given back only by a submission.
        const WORTH_WAITING: usize = 1 << 20;
        self.gpu.guarded(|| {
            self.enqueue(bytes)?;
            let wait = || {
                self.gpu
                    .submit_and_wait(self.gpu.encoder(), &[], &Cancellation::default(), |_| ())
            };
            if bytes.len() >= WORTH_WAITING {
                wait()
            } else {
                Ok(())
            }
        })
    }

    fn read(&self, bytes: &mut [u8]) -> Result<(), RunError> {
        self.gpu.guarded(|| {
            let readback = self.gpu.readback_buffer(bytes.len().min(TRANSFER));
            for (start, chunk) in (0..).step_by(TRANSFER).zip(bytes.chunks_mut(TRANSFER)) {
                let mut encoder = self.gpu.encoder();
                let len = chunk.len();
                self.copy_to(&mut encoder, start..start + len, &readback, 0);
                self.gpu.submit_and_wait(
                    encoder,
                    &[&readback],
                    &Cancellation::default(),
                    |views| chunk.copy_from_slice(&views[0][..len]),
                )?;
            }
            Ok(())
        })
    }

    fn copy_within(&self, pairs: &[[usize; 2]], len: usize) -> Result<(), RunError> {
        self.gpu.guarded(|| {
            // A buffer cannot be copied into itself.
            let mut encoder = self.gpu.encoder();
            let scratch = self
                .gpu
                .buffer(len, BufferUsages::COPY_SRC | BufferUsages::COPY_DST);
            for &[from, to] in pairs {
                self.copy_to(&mut encoder, from..from + len, &scratch, 0);
                for (part, offset, span) in self.spans(to..to + len, usize::MAX) {
                    encoder.copy_buffer_to_buffer(
                        &scratch,
                        (span.start - to) as u64,
                        part,
                        offset,
                        span.len() as u64,
                    );
                }
            }
            self.gpu.queue.submit([encoder.finish()]);
            Ok(())
        })
    }
}
