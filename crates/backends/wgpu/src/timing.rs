//! The times of steps, by the GPU's own clock.

use std::ops::Range;
use std::time::{Duration, Instant};

use schwann_runtime::RunError;
use wgpu::BufferUsages;

use crate::device::Gpu;

/// The passes that one query set has room for.
const PASSES_PER_SET: usize = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;
const BYTES_PER_PASS: usize = 2 * size_of::<u64>();

/// Timestamp queries for the beginning and the end of each compute pass.
pub(crate) struct PassTimer {
    sets: Vec<wgpu::QuerySet>,
    count: usize,
    pub readback: wgpu::Buffer,
}

impl PassTimer {
    pub fn new(gpu: &Gpu, count: usize) -> Result<Self, RunError> {
        if !gpu
            .device
            .features()
            .contains(wgpu::Features::TIMESTAMP_QUERY)
        {
            return Err(
                gpu.error("has no timestamps, so its steps cannot be profiled; time whole runs with `schwann bench`")
            );
        }
        let set = |first: usize| {
            let count = 2 * (count - first).min(PASSES_PER_SET) as u32;
            gpu.device.create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty: wgpu::QueryType::Timestamp,
                count,
            })
        };
        Ok(Self {
            sets: (0..count).step_by(PASSES_PER_SET).map(set).collect(),
            count,
            readback: gpu.readback_buffer(count * BYTES_PER_PASS),
        })
    }

    pub fn around(&self, pass: usize) -> wgpu::ComputePassTimestampWrites<'_> {
        let first = 2 * (pass % PASSES_PER_SET) as u32;
        wgpu::ComputePassTimestampWrites {
            query_set: &self.sets[pass / PASSES_PER_SET],
            beginning_of_pass_write_index: Some(first),
            end_of_pass_write_index: Some(first + 1),
        }
    }

    /// Copies the timestamps to the readback buffer.
    pub fn resolve(&self, gpu: &Gpu, encoder: &mut wgpu::CommandEncoder) {
        let resolved = gpu.buffer(
            self.count * BYTES_PER_PASS,
            BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC,
        );
        for (set, first) in self.sets.iter().zip((0..).step_by(PASSES_PER_SET)) {
            encoder.resolve_query_set(
                set,
                0..2 * (self.count - first).min(PASSES_PER_SET) as u32,
                &resolved,
                (first * BYTES_PER_PASS) as u64,
            );
        }
        encoder.copy_buffer_to_buffer(
            &resolved,
            0,
            &self.readback,
            0,
            (self.count * BYTES_PER_PASS) as u64,
        );
    }

    /// When each pass ran, given the contents of the readback buffer. The GPU's and the host's
    /// clocks are aligned at `start`, the beginning of the first pass.
    pub fn times(&self, gpu: &Gpu, readback: &[u8], start: Instant) -> Vec<Range<Instant>> {
        let ticks: Vec<u64> = readback[..self.count * BYTES_PER_PASS]
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_le_bytes)
            .collect();
        let period = gpu.queue.timestamp_period();
        let time = |tick: u64| {
            start + Duration::from_nanos((tick.saturating_sub(ticks[0]) as f64 * period) as u64)
        };
        ticks
            .as_chunks()
            .0
            .iter()
            .map(|&[first, last]| time(first)..time(last.max(first)))
            .collect()
    }
}
