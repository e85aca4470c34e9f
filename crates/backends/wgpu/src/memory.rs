//! GPU memory. An allocation larger than one binding is split into parts, among which shaders
//! choose at each access.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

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
}

impl Memory {
    /// The memory behind `allocation`, unless it is another back end's.
    pub fn of(allocation: &Arc<dyn Allocation>) -> Option<Arc<Self>> {
        let any: Arc<dyn Any + Send + Sync> = allocation.clone();
        any.downcast().ok()
    }

    /// Allocates `len` bytes of zeros.
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Arc<Self>, RunError> {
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
    fn size(&self) -> usize {
        self.len
    }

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

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), RunError> {
        if offset.saturating_add(bytes.len()) > self.len {
            return Err(RunError::wrong_size());
        }
        // A copy starts on a word.
        let skipped = offset % WORD;
        self.gpu.guarded(|| {
            let readback = self
                .gpu
                .readback_buffer(skipped + bytes.len().min(TRANSFER));
            for (start, chunk) in (offset..).step_by(TRANSFER).zip(bytes.chunks_mut(TRANSFER)) {
                let mut encoder = self.gpu.encoder();
                let len = chunk.len();
                self.copy_to(&mut encoder, start - skipped..start + len, &readback, 0);
                self.gpu.submit_and_wait(
                    encoder,
                    &[&readback],
                    &Cancellation::default(),
                    |views| chunk.copy_from_slice(&views[0][skipped..][..len]),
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
