//! Encodes the launches of a run, submits them, and reads the outputs back.

use std::ops::Range;
use std::time::Instant;

use schwann_gpu::fault;
use schwann_plan::Segment;
use schwann_runtime::{Access, Allocation, DeviceBuffer, Dispatch, RunError, RunHooks};

use super::{Launch, LoadedSegment, Placed, RunCache};
use crate::memory::Memory;
use crate::timing::PassTimer;

/// A part of an output that fits one buffer, and where it goes in the host's memory.
struct Download<'a> {
    memory: &'a Memory,
    start: usize,
    destination: &'a mut [u8],
}

impl LoadedSegment {
    /// Runs the launches in `cache`, waits for them, and downloads the outputs.
    pub(super) fn submit(
        &self,
        cache: &mut RunCache,
        segment: &Segment,
        buffers: &mut [DeviceBuffer],
        placed: &[Placed],
        hooks: RunHooks,
    ) -> Result<(), RunError> {
        let gpu = &self.gpu;
        let count = cache.launches.len();
        let mut encoder = gpu.encoder();
        encoder.clear_buffer(&self.fault, 0, None);
        let mut timer = None;
        let start = Instant::now();
        if let Some(inspect) = hooks.inspect {
            self.run_stepwise(&mut encoder, cache, |step| {
                hooks.cancellation.check()?;
                let (memory, len) = &placed[segment.steps[step].operands[0].buffer];
                let mut written = vec![0; *len];
                memory.read(0, &mut written)?;
                inspect(step, &written)
            })?;
        } else {
            if hooks.times.is_some() && count > 0 {
                timer = Some(PassTimer::new(gpu, count)?);
            }
            self.run_in_batches(&mut encoder, cache, timer.as_ref());
        }

        let mut downloads = downloads(buffers, placed, gpu.part_len);
        let reusable = std::mem::take(&mut cache.readbacks);
        let readbacks = self.encode_readbacks(&mut encoder, &downloads, reusable);
        let mut mapped: Vec<&wgpu::Buffer> = readbacks.iter().collect();
        if let Some(timer) = &timer {
            mapped.push(&timer.readback);
        }
        let mut times = Vec::new();
        let outcome = gpu.submit_and_wait(encoder, &mapped, &hooks.cancellation, |views| {
            for (download, view) in downloads.iter_mut().zip(&views[1..]) {
                let len = download.destination.len();
                download.destination.copy_from_slice(&view[..len]);
            }
            if let Some(timer) = &timer {
                times = timer.times(gpu, &views[views.len() - 1], start);
            }
            fault::check(&views[0], segment)
        })?;
        cache.readbacks = readbacks;
        if let Some(dispatches) = hooks.times {
            dispatches.extend(self.dispatches(&cache.launches, times));
        }
        Ok(outcome?)
    }

    /// The time of each step, from the `times` of its `launches`.
    fn dispatches(&self, launches: &[Launch], times: Vec<Range<Instant>>) -> Vec<Dispatch> {
        let mut dispatches: Vec<Dispatch> = Vec::new();
        for (launch, time) in launches.iter().zip(times) {
            match dispatches.last_mut() {
                Some(last) if last.step == launch.step => {
                    last.flops += launch.flops;
                    last.time.end = time.end;
                }
                _ => dispatches.push(Dispatch {
                    step: launch.step,
                    kernel: self.steps[launch.step].variants[launch.variant]
                        .name
                        .clone(),
                    flops: launch.flops,
                    time,
                }),
            }
        }
        dispatches
    }

    /// Submits the launches in batches that a desktop's watchdog tolerates, without waiting for
    /// any. The last batch is left in `encoder`.
    fn run_in_batches(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        cache: &RunCache,
        timer: Option<&PassTimer>,
    ) {
        let work = cache.launches.iter().map(|launch| launch.work);
        for batch in batches(work, self.gpu.submission_work) {
            if batch.start > 0 {
                self.flush(encoder);
            }
            match timer {
                // Only a pass can have timestamps, so each launch gets its own.
                Some(timer) => {
                    for launch in batch {
                        let timestamps = Some(timer.around(launch));
                        self.encode_pass(encoder, cache, launch..launch + 1, timestamps);
                    }
                }
                None => self.encode_pass(encoder, cache, batch, None),
            }
        }
        if let Some(timer) = timer {
            timer.resolve(&self.gpu, encoder);
        }
    }

    /// Submits what `encoder` holds, and leaves it empty.
    fn flush(&self, encoder: &mut wgpu::CommandEncoder) {
        let full = std::mem::replace(encoder, self.gpu.encoder());
        self.gpu.queue.submit(full);
    }

    /// Submits one step at a time, and calls `after` with the index of each.
    fn run_stepwise(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        cache: &RunCache,
        mut after: impl FnMut(usize) -> Result<(), RunError>,
    ) -> Result<(), RunError> {
        let mut done = 0;
        for of_step in cache.launches.chunk_by(|a, b| a.step == b.step) {
            self.encode_pass(encoder, cache, done..done + of_step.len(), None);
            done += of_step.len();
            self.flush(encoder);
            after(of_step[0].step)?;
        }
        Ok(())
    }

    /// Encodes `launches` as one compute pass.
    fn encode_pass(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        cache: &RunCache,
        launches: Range<usize>,
        timestamp_writes: Option<wgpu::ComputePassTimestampWrites>,
    ) {
        let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
            label: None,
            timestamp_writes,
        });
        let max_per_axis = self.gpu.limits.max_compute_workgroups_per_dimension;
        for launch in &cache.launches[launches] {
            let bound = &cache.bound[launch.step][launch.variant][launch.pass];
            let grid_rows = launch.workgroups.div_ceil(max_per_axis).max(1);
            pass.set_pipeline(&bound.pipeline.compute);
            pass.set_bind_group(0, bound.group.as_ref().map(|(_, group)| group), &[]);
            pass.dispatch_workgroups(launch.workgroups.div_ceil(grid_rows), grid_rows, 1);
        }
    }

    /// Encodes copies of the fault record and then of each download into readback buffers, and
    /// returns those. It takes them from `reusable` where they are large enough.
    fn encode_readbacks(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        downloads: &[Download],
        reusable: Vec<wgpu::Buffer>,
    ) -> Vec<wgpu::Buffer> {
        let mut reusable = reusable.into_iter();
        let mut next_buffer = |len: usize| match reusable.next() {
            Some(buffer) if buffer.size() >= len as u64 => buffer,
            _ => self.gpu.readback_buffer(len),
        };
        let mut readbacks = vec![next_buffer(fault::LEN)];
        encoder.copy_buffer_to_buffer(&self.fault, 0, &readbacks[0], 0, fault::LEN as u64);
        for download in downloads {
            let len = download.destination.len();
            let readback = next_buffer(len);
            let bytes = download.start..download.start + len;
            download.memory.copy_to(encoder, bytes, &readback, 0);
            readbacks.push(readback);
        }
        readbacks
    }
}

/// Cuts launches with this `work` into batches of at most `most`. A larger launch is by itself.
fn batches(work: impl IntoIterator<Item = u64>, most: u64) -> Vec<Range<usize>> {
    let mut batches: Vec<Range<usize>> = Vec::new();
    let mut total = 0_u64;
    for (launch, own) in work.into_iter().enumerate() {
        total = total.saturating_add(own);
        match batches.last_mut() {
            Some(last) if total <= most => last.end += 1,
            _ => {
                batches.push(launch..launch + 1);
                total = own;
            }
        }
    }
    batches
}

/// The outputs among `buffers`, in parts of at most `part_len` bytes.
fn downloads<'a>(
    buffers: &'a mut [DeviceBuffer],
    placed: &'a [Placed],
    part_len: usize,
) -> Vec<Download<'a>> {
    let mut downloads = Vec::new();
    for (buffer, (memory, _)) in buffers.iter_mut().zip(placed) {
        let Access::Download(bytes) = &mut buffer.access else {
            continue;
        };
        for (part, destination) in bytes.chunks_mut(part_len).enumerate() {
            downloads.push(Download {
                memory,
                start: part * part_len,
                destination,
            });
        }
    }
    downloads
}

#[cfg(test)]
mod tests {
    use super::batches;

    #[test]
    fn a_batch_is_within_the_limit_or_one_launch() {
        assert_eq!(batches([], 10), []);
        assert_eq!(
            batches([30, 4, 6, 1, 30, 2], 10),
            [0..1, 1..3, 3..4, 4..5, 5..6]
        );
    }
}
