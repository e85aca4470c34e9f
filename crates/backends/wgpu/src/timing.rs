//! The times of steps, by the GPU's own clock.

use std::ops::Range;
use std::time::{Duration, Instant};

use wgpu::BufferUsages;

use schwann_runtime::RunError;

use crate::device::Gpu;

/// The steps that one set of queries has room for.
const IN_A_SET: usize = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;
const PAIR: usize = 2 * size_of::<u64>();

/// Takes the beginning and the end of each of some passes.
pub(crate) struct Stopwatch {
    sets: Vec<wgpu::QuerySet>,
    count: usize,
    pub outbox: wgpu::Buffer,
}

impl Stopwatch {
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
            let count = 2 * (count - first).min(IN_A_SET) as u32;
            gpu.device.create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty: wgpu::QueryType::Timestamp,
                count,
            })
        };
        Ok(Self {
            sets: (0..count).step_by(IN_A_SET).map(set).collect(),
            count,
            outbox: gpu.outbox(count * PAIR),
        })
    }

    pub fn around(&self, pass: usize) -> wgpu::ComputePassTimestampWrites<'_> {
        let first = 2 * (pass % IN_A_SET) as u32;
        wgpu::ComputePassTimestampWrites {
            query_set: &self.sets[pass / IN_A_SET],
            beginning_of_pass_write_index: Some(first),
            end_of_pass_write_index: Some(first + 1),
        }
    }

    /// Sends the timestamps to the outbox.
    pub fn resolve(&self, gpu: &Gpu, encoder: &mut wgpu::CommandEncoder) {
        let resolved = gpu.buffer(
            self.count * PAIR,
            BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC,
        );
        for (set, first) in self.sets.iter().zip((0..).step_by(IN_A_SET)) {
            encoder.resolve_query_set(
                set,
                0..2 * (self.count - first).min(IN_A_SET) as u32,
                &resolved,
                (first * PAIR) as u64,
            );
        }
        encoder.copy_buffer_to_buffer(&resolved, 0, &self.outbox, 0, (self.count * PAIR) as u64);
    }

    /// When each pass ran, given the contents of the outbox. The two clocks are aligned at the
    /// `start` of the first.
    pub fn times(&self, gpu: &Gpu, outbox: &[u8], start: Instant) -> Vec<Range<Instant>> {
        let ticks: Vec<u64> = outbox[..self.count * PAIR]
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_le_bytes)
            .collect();
        let period = f64::from(gpu.queue.get_timestamp_period());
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
