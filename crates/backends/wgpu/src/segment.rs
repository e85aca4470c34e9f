//! A segment on a GPU. A new shape changes only a few numbers, and perhaps grows some memory.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use schwann_ir::Sizes;
use schwann_plan::{Segment, Storage};
use schwann_runtime::{Access, Allocation, DeviceBuffer, DeviceSegment, Dispatch, RunHooks};
use wgpu::BufferUsages;

use schwann_runtime::RunError;

use crate::device::Gpu;
use crate::memory::Memory;
use crate::pipeline::Pipeline;
use crate::shaders::{Program, Word, programs};
use crate::timing::Stopwatch;
use crate::{fault, slots};

pub(crate) struct LoadedSegment {
    gpu: Arc<Gpu>,
    /// For each step, its programs and its place in `words`.
    steps: Vec<(Vec<Program>, usize)>,
    /// For each buffer.
    constants: Vec<Option<Arc<Memory>>>,
    slot_of: Vec<Option<usize>>,
    words: wgpu::Buffer,
    fault: wgpu::Buffer,
    /// Runs take turns, as they would on the GPU anyway.
    kept: Mutex<Kept>,
}

/// What one run leaves for the next.
#[derive(Default)]
struct Kept {
    /// Those that `words` and `calls` are for.
    sizes: Option<Sizes>,
    calls: Vec<Call>,
    slots: Vec<Option<Arc<Memory>>>,
    /// For each program of each step.
    bound: Vec<Vec<Bound>>,
    outboxes: Vec<wgpu::Buffer>,
}

/// A step that has work at the sizes at hand.
struct Call {
    step: usize,
    program: usize,
    workgroups: u32,
    flops: u64,
}

struct Bound {
    /// For each of the program's buffers.
    parts: Vec<usize>,
    pipeline: Arc<Pipeline>,
    /// With the memory that it is for.
    group: Option<(Vec<u64>, wgpu::BindGroup)>,
}

/// The memory of a buffer in one run, and how much of that it takes.
type Placed = (Arc<Memory>, usize);

impl LoadedSegment {
    pub fn new(
        gpu: &Arc<Gpu>,
        segment: &Segment,
        contents: &[Option<Bytes>],
    ) -> Result<Self, RunError> {
        let mut steps = Vec::new();
        let mut kept = Kept::default();
        let mut end = 0;
        let parts_of = |&buffer: &usize| {
            Memory::parts_for(gpu, segment.buffers[buffer].bytes().as_size().unwrap_or(0))
        };
        for step in &segment.steps {
            let mut programs = programs(step, gpu.tensor_cores);
            let writes_state = matches!(
                segment.buffers[step.operands[0].buffer].storage,
                Storage::State(_)
            );
            for program in programs.iter_mut() {
                program.writes_state = writes_state;
            }
            let bound = programs.iter().map(|program| {
                Bound::new(gpu, program, program.buffers.iter().map(parts_of).collect())
            });
            kept.bound.push(bound.collect::<Result<_, _>>()?);
            let len = programs.iter().map(Program::uniform_len).max().unwrap_or(0);
            steps.push((programs, end));
            end += len.next_multiple_of(gpu.limits.min_uniform_buffer_offset_alignment as usize);
        }
        let constants = contents.iter().map(|bytes| {
            bytes
                .as_ref()
                .map(|bytes| Memory::of_constant(gpu, bytes))
                .transpose()
        });
        let slot_of = slots::assign(segment);
        kept.slots.resize(
            slot_of.iter().flatten().max().map_or(0, |last| last + 1),
            None,
        );
        Ok(Self {
            gpu: gpu.clone(),
            steps,
            constants: constants.collect::<Result<_, _>>()?,
            slot_of,
            words: gpu.buffer(end, BufferUsages::UNIFORM | BufferUsages::COPY_DST),
            fault: gpu.buffer(
                fault::LEN,
                BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
            ),
            kept: kept.into(),
        })
    }

    /// Chooses each step's program, and tells it the `sizes`.
    fn calls(&self, segment: &Segment, sizes: &Sizes) -> Result<Vec<Call>, RunError> {
        let mut calls = Vec::new();
        let mut words = vec![0_u32; self.words.size() as usize / size_of::<u32>()];
        for (index, (step, (programs, start))) in segment.steps.iter().zip(&self.steps).enumerate()
        {
            if step.operands[0]
                .shape
                .iter()
                .any(|size| size.eval(sizes) == Some(0))
            {
                continue;
            }
            let suits = |program: &Program| {
                program
                    .limit
                    .iter()
                    .all(|[own, most]| own.eval(sizes) <= most.eval(sizes))
            };
            let chosen = programs
                .iter()
                .position(suits)
                .expect("the last program suits all sizes");
            let program = &programs[chosen];
            let too_large = || self.too_large(step);
            let workgroups = Word::Size(program.workgroups.clone())
                .value(sizes)
                .ok_or_else(too_large)?;
            let values = [Some(index as u32), Some(workgroups)]
                .into_iter()
                .chain(program.words.iter().map(|word| word.value(sizes)));
            for (word, value) in words[start / size_of::<u32>()..].iter_mut().zip(values) {
                *word = value.ok_or_else(too_large)?;
            }
            let flops = 2 * program.products.eval(sizes).unwrap_or(0) as u64;
            calls.push(Call {
                step: index,
                program: chosen,
                workgroups,
                flops,
            });
        }
        self.gpu
            .queue
            .write_buffer(&self.words, 0, bytemuck::cast_slice(&words));
        Ok(calls)
    }

    fn too_large(&self, what: impl std::fmt::Display) -> RunError {
        self.gpu.error(format_args!(
            "cannot count the elements of `{what}` in 32 bits; use smaller inputs"
        ))
    }

    /// Gives each buffer its memory, and sends the inputs there.
    fn place(
        &self,
        kept: &mut Kept,
        segment: &Segment,
        buffers: &[DeviceBuffer],
    ) -> Result<Vec<Placed>, RunError> {
        let mut needed = vec![None; kept.slots.len()];
        for ((DeviceBuffer { len, access }, slot), buffer) in
            buffers.iter().zip(&self.slot_of).zip(&segment.buffers)
        {
            if u32::try_from(len / buffer.ty.dtype.size().min(size_of::<u32>())).is_err() {
                return Err(self.too_large(&buffer.ty));
            }
            if let Some(slot) = slot.filter(|_| !matches!(access, Access::Resident(_))) {
                needed[slot] = needed[slot].max(Some(*len));
            }
        }
        for (slot, len) in needed
            .into_iter()
            .enumerate()
            .filter_map(|(slot, len)| Some((slot, len?)))
        {
            if let Some(old) = kept.slots[slot].take_if(|memory| memory.len < len) {
                // They would keep it alive.
                for bound in kept.bound.iter_mut().flatten() {
                    _ = bound.group.take_if(|(ids, _)| ids.contains(&old.id));
                }
            }
            if kept.slots[slot].is_none() {
                // The headroom spares slowly growing requests new memory each.
                let granule = 1 << len.max(8).ilog2().saturating_sub(3);
                kept.slots[slot] = Some(Memory::new(&self.gpu, len.next_multiple_of(granule))?);
            }
        }
        let place = |(index, DeviceBuffer { len, access }): (usize, &DeviceBuffer)| {
            let memory = match access {
                Access::Resident(memory) => (memory.clone() as Arc<dyn Any + Send + Sync>)
                    .downcast()
                    .ok(),
                _ => self.constants[index]
                    .clone()
                    .or_else(|| kept.slots[self.slot_of[index]?].clone()),
            };
            let memory = memory.filter(|memory: &Arc<Memory>| memory.len >= *len);
            let memory = memory.ok_or_else(RunError::wrong_size)?;
            if let Access::Upload(bytes) = access {
                memory.enqueue(bytes)?;
            }
            Ok((memory, *len))
        };
        buffers.iter().enumerate().map(place).collect()
    }

    /// Renews the bindings whose memory has changed.
    fn bind(
        &self,
        Kept { calls, bound, .. }: &mut Kept,
        placed: &[Placed],
    ) -> Result<(), RunError> {
        for call in calls {
            let (programs, start) = &self.steps[call.step];
            let bound = &mut bound[call.step][call.program];
            let program = &programs[call.program];
            let operands = programs[call.program]
                .buffers
                .iter()
                .map(|&buffer| &placed[buffer]);
            let parts = operands
                .clone()
                .map(|(_, len)| Memory::parts_for(&self.gpu, *len));
            let ids = operands.clone().map(|(memory, _)| memory.id);
            if !parts.clone().eq(bound.parts.iter().copied()) {
                *bound = Bound::new(&self.gpu, program, parts.collect())?;
            }
            if bound
                .group
                .as_ref()
                .is_some_and(|(known, _)| ids.clone().eq(known.iter().copied()))
            {
                continue;
            }
            let size = wgpu::BufferSize::new(program.uniform_len() as u64);
            let words = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer: &self.words,
                offset: *start as u64,
                size,
            });
            let storage = operands
                .zip(&bound.parts)
                .flat_map(|((memory, _), &parts)| &memory.parts[..parts]);
            let resources = [words].into_iter().chain(
                [&self.fault]
                    .into_iter()
                    .chain(storage)
                    .map(wgpu::Buffer::as_entire_binding),
            );
            let entries: Vec<_> = resources
                .zip(0..)
                .map(|(resource, binding)| wgpu::BindGroupEntry { binding, resource })
                .collect();
            let descriptor = wgpu::BindGroupDescriptor {
                label: None,
                layout: &bound.pipeline.layout,
                entries: &entries,
            };
            bound.group = Some((
                ids.collect(),
                self.gpu.device.create_bind_group(&descriptor),
            ));
        }
        Ok(())
    }

    fn encode(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        kept: &Kept,
        calls: Range<usize>,
        stopwatch: Option<&Stopwatch>,
    ) {
        // Only a pass can have timestamps.
        let in_a_pass = if stopwatch.is_some() {
            1
        } else {
            calls.len().max(1)
        };
        for (first, calls) in calls
            .clone()
            .step_by(in_a_pass)
            .zip(kept.calls[calls].chunks(in_a_pass))
        {
            let timestamp_writes = stopwatch.map(|stopwatch| stopwatch.around(first));
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
                label: None,
                timestamp_writes,
            });
            for call in calls {
                let bound = &kept.bound[call.step][call.program];
                let lines = call
                    .workgroups
                    .div_ceil(self.gpu.limits.max_compute_workgroups_per_dimension)
                    .max(1);
                pass.set_pipeline(&bound.pipeline.compute);
                pass.set_bind_group(0, bound.group.as_ref().map(|(_, group)| group), &[]);
                pass.dispatch_workgroups(call.workgroups.div_ceil(lines), lines, 1);
            }
        }
    }

    fn submit(
        &self,
        kept: &mut Kept,
        segment: &Segment,
        (buffers, placed): (&mut [DeviceBuffer], &[Placed]),
        hooks: RunHooks,
    ) -> Result<(), RunError> {
        let gpu = &self.gpu;
        let mut encoder = self.gpu.encoder();
        let mut remaining = 0..kept.calls.len();
        encoder.clear_buffer(&self.fault, 0, None);
        if let Some(inspect) = hooks.inspect {
            for call in remaining.by_ref() {
                self.encode(&mut encoder, kept, call..call + 1, None);
                gpu.queue
                    .submit([std::mem::replace(&mut encoder, gpu.encoder()).finish()]);
                let step = kept.calls[call].step;
                let limits = hooks.cancellation.check();
                let (memory, len) = &placed[segment.steps[step].operands[0].buffer];
                let mut written = vec![0; *len];
                limits
                    .and_then(|()| memory.read(&mut written))
                    .and_then(|()| inspect(step, &written))?;
            }
        }
        let is_timed = hooks.times.is_some() && hooks.inspect.is_none() && !remaining.is_empty();
        let stopwatch = is_timed
            .then(|| Stopwatch::new(gpu, remaining.len()))
            .transpose()?;
        self.encode(&mut encoder, kept, remaining, stopwatch.as_ref());
        for stopwatch in stopwatch.iter() {
            stopwatch.resolve(gpu, &mut encoder);
        }

        // The fault comes first, and then each part of each output.
        let mut downloads: Vec<(&Memory, usize, &mut [u8])> = Vec::new();
        for (DeviceBuffer { access, .. }, (memory, _)) in buffers.iter_mut().zip(placed) {
            let Access::Download(bytes) = access else {
                continue;
            };
            downloads.extend(
                (0..)
                    .step_by(gpu.part_len)
                    .zip(bytes.chunks_mut(gpu.part_len))
                    .map(|(start, part)| (&**memory, start, part)),
            );
        }
        let mut earlier = std::mem::take(&mut kept.outboxes).into_iter();
        let lens = [fault::LEN]
            .into_iter()
            .chain(downloads.iter().map(|(.., part)| part.len()));
        let fitting = |len: usize| {
            earlier
                .next()
                .filter(|outbox| outbox.size() >= len as u64)
                .unwrap_or_else(|| gpu.outbox(len))
        };
        let outboxes: Vec<wgpu::Buffer> = lens.map(fitting).collect();
        encoder.copy_buffer_to_buffer(&self.fault, 0, &outboxes[0], 0, fault::LEN as u64);
        for ((memory, start, part), outbox) in downloads.iter().zip(&outboxes[1..]) {
            memory.copy_to(&mut encoder, *start..start + part.len(), outbox, 0);
        }

        let all = Vec::from_iter(
            outboxes
                .iter()
                .chain(stopwatch.iter().map(|own| &own.outbox)),
        );
        let start = Instant::now();
        let (found, times) = gpu.complete(encoder, &all, &hooks.cancellation, |views| {
            for ((.., part), view) in downloads.iter_mut().zip(&views[1..]) {
                part.copy_from_slice(&view[..part.len()]);
            }
            let times = stopwatch
                .iter()
                .flat_map(|stopwatch| stopwatch.times(gpu, &views[views.len() - 1], start));
            (fault::check(&views[0], segment), times.collect::<Vec<_>>())
        })?;
        kept.outboxes = outboxes;
        let dispatches = kept.calls.iter().zip(times).map(
            |(
                &Call {
                    step,
                    program,
                    flops,
                    ..
                },
                time,
            )| Dispatch {
                step,
                kernel: self.steps[step].0[program].name.clone(),
                flops,
                time,
            },
        );
        if let Some(all) = hooks.times {
            all.extend(dispatches);
        }
        found
    }
}

impl Bound {
    fn new(gpu: &Gpu, program: &Program, parts: Vec<usize>) -> Result<Self, RunError> {
        Ok(Self {
            pipeline: Pipeline::of(gpu, program, &parts)?,
            parts,
            group: None,
        })
    }
}

impl DeviceSegment for LoadedSegment {
    fn run(
        &self,
        segment: &Segment,
        sizes: &Sizes,
        buffers: &mut [DeviceBuffer],
        hooks: RunHooks,
    ) -> Result<u64, RunError> {
        self.gpu.check()?;
        let kept = &mut *self.kept.lock();
        let outcome = self.gpu.guarded(|| {
            hooks.cancellation.check()?;
            if kept.sizes.as_ref() != Some(sizes) {
                kept.calls = self.calls(segment, sizes)?;
                kept.sizes = Some(sizes.clone());
            }
            let placed = self.place(kept, segment, buffers)?;
            self.bind(kept, &placed)?;
            self.submit(kept, segment, (buffers, &placed), hooks)
        });
        if let Err(RunError::Device(_)) = outcome {
            // Some of it may be invalid, and a request that was too large must not keep its memory.
            (kept.sizes, kept.outboxes) = Default::default();
            kept.slots.fill(None);
            for bound in kept.bound.iter_mut().flatten() {
                bound.group = None;
            }
        }
        outcome.map(|()| {
            kept.calls
                .iter()
                .map(|call| call.flops)
                .fold(0, u64::saturating_add)
        })
    }
}
