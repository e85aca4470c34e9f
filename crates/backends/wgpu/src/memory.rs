//! GPU memory. An allocation larger than one binding is split into parts, among which shaders
//! choose at each access.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use schwann_runtime::{Allocation, Cancellation, RunError};
use wgpu::BufferUsages;

use crate::device::Gpu;

/// The host waits for the GPU once so many bytes are staged. Without resizable BAR, wgpu stages in
/// a heap of about 256 MiB that the desktop shares, and gives up the device if that is full.
const UPLOAD: usize = 8 << 20;
/// The most bytes that are downloaded at a time.
const DOWNLOAD: usize = 64 << 20;
const WORD: usize = size_of::<u32>();

pub(crate) struct Memory {
    gpu: Arc<Gpu>,
    pub buffers: Arc<Buffers>,
}

/// The parts of an allocation. They may outlast it, and then serve another.
pub(crate) struct Buffers {
    /// Unique within the process.
    pub id: u64,
    pub len: usize,
    pub parts: Vec<wgpu::Buffer>,
    /// Whether a [`Memory`] has them.
    is_taken: AtomicBool,
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.buffers.is_taken.store(false, Ordering::Release);
    }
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
        let buffers = Buffers {
            id,
            len,
            parts,
            is_taken: true.into(),
        };
        Ok(Arc::new(Self {
            gpu: gpu.clone(),
            buffers: buffers.into(),
        }))
    }

    /// An allocation in `buffers`, if they have `len` bytes and no other allocation has them.
    pub fn reuse(gpu: &Arc<Gpu>, buffers: Arc<Buffers>, len: usize) -> Option<Arc<Self>> {
        if buffers.len != len || buffers.is_taken.swap(true, Ordering::Acquire) {
            return None;
        }
        Some(Arc::new(Self {
            gpu: gpu.clone(),
            buffers,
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
            (!span.is_empty()).then(|| (&self.buffers.parts[part], offset as u64, span))
        })
    }

    /// Queues a write of `bytes` to the start of this memory, ahead of the next submission.
    pub fn enqueue(&self, bytes: &[u8]) -> Result<(), RunError> {
        let gpu = &self.gpu;
        for (part, offset, span) in self.spans(0..bytes.len(), UPLOAD) {
            let (words, rest) = bytes[span].as_chunks::<WORD>();
            if !words.is_empty() {
                gpu.queue.write(part, offset, words.as_flattened());
            }
            if !rest.is_empty() {
                let last: [u8; WORD] =
                    std::array::from_fn(|place| rest.get(place).copied().unwrap_or(0));
                gpu.queue
                    .write(part, offset + size_of_val(words) as u64, &last);
            }
            if gpu.queue.staged_bytes() >= UPLOAD {
                gpu.submit_and_wait(gpu.encoder(), &[], &Cancellation::default(), |_| ())?;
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
        self.buffers.len
    }

    fn write(&self, bytes: &[u8]) -> Result<(), RunError> {
        if bytes.len() > self.buffers.len {
            return Err(RunError::wrong_size());
        }
        self.gpu.guarded(|| self.enqueue(bytes))
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), RunError> {
        if offset.saturating_add(bytes.len()) > self.buffers.len {
            return Err(RunError::wrong_size());
        }
        // A copy starts on a word.
        let skipped = offset % WORD;
        self.gpu.guarded(|| {
            let readback = self
                .gpu
                .readback_buffer(skipped + bytes.len().min(DOWNLOAD));
            for (start, chunk) in (offset..).step_by(DOWNLOAD).zip(bytes.chunks_mut(DOWNLOAD)) {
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
        // A buffer cannot be copied into itself.
        let scratch = self.gpu.copy_scratch(len)?;
        let commands = self.gpu.guarded(|| {
            let mut encoder = self.gpu.encoder();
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
            Ok(encoder.finish())
        })?;
        // A page of the KV cache is copied in each layer, and one submission takes them all.
        self.gpu.queue.defer(commands);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapter::test_gpu;

    #[test]
    fn uploads_of_any_size_stage_little() {
        let gpu = test_gpu();
        let bytes: Vec<u8> = (0..3 * UPLOAD + 5)
            .map(|place| (place % 251) as u8)
            .collect();
        let memory = Memory::new(&gpu, bytes.len()).unwrap();
        let allocated = || {
            let report = gpu.device.generate_allocator_report();
            report.map_or(0, |report| report.total_allocated_bytes as usize)
        };
        let before = allocated();
        for len in [UPLOAD / 16; 48].into_iter().chain([bytes.len()]) {
            memory.write(&bytes[..len]).unwrap();
            assert!(gpu.queue.staged_bytes() < UPLOAD);
            assert!(allocated() < before + 2 * UPLOAD);
        }
        let mut found = vec![0; bytes.len()];
        memory.read(0, &mut found).unwrap();
        assert!(found == bytes);
    }
}
