//! A segment loaded on a GPU: its shaders, memory and bind groups. A new shape changes only the
//! uniforms, and may grow some memory.

mod submit;

use std::sync::Arc;

use parking_lot::Mutex;
use schwann_gpu::fault;
use schwann_gpu::shaders::{Shader, Target, Variant, variants};
use schwann_ir::{Sizes, Type};
use schwann_plan::{Segment, Storage, View};
use schwann_runtime::{Access, Allocation, DeviceBuffer, DeviceSegment, RunError, RunHooks};
use wgpu::BufferUsages;

use crate::bindings::{FAULT_BINDING, FIRST_BUFFER_BINDING, UNIFORMS_BINDING};
use crate::device::Gpu;
use crate::memory::{Buffers, Memory};
use crate::parallel;
use crate::pipeline::Pipeline;
use crate::slots::{self, Scratch};

/// A thread moves some 50 bytes, and a GPU does about 20 operations in the time of one byte.
const WORK_PER_THREAD: u64 = 1000;

pub(crate) struct LoadedSegment {
    gpu: Arc<Gpu>,
    steps: Vec<LoadedStep>,
    /// The buffers whose indices follow the segment's own.
    scratch: Vec<Scratch>,
    /// For each buffer, its memory if it is a constant.
    constants: Vec<Option<Arc<Memory>>>,
    slot_of: Vec<Option<usize>>,
    uniforms: wgpu::Buffer,
    fault: wgpu::Buffer,
    /// Serializes the runs, as the GPU's queue would anyway.
    cache: Mutex<RunCache>,
}

struct LoadedStep {
    variants: Vec<Variant>,
    /// Where the uniforms of each pass are in `uniforms`, in bytes. The variants share these.
    uniform_offsets: Vec<usize>,
}

/// What one run sets up and the next reuses.
#[derive(Default)]
struct RunCache {
    /// The sizes that the uniforms and `launches` were computed for.
    sizes: Option<Sizes>,
    launches: Vec<Launch>,
    /// The bytes of each scratch buffer that `launches` use.
    scratch_lens: Vec<usize>,
    slots: Vec<Option<Arc<Memory>>>,
    /// For each pass of each variant of each step.
    bound: Vec<Vec<Vec<BoundShader>>>,
    readbacks: Vec<wgpu::Buffer>,
    /// The last outputs that stayed on the GPU, kept for the [pool](crate::pool).
    outputs: Vec<Arc<Buffers>>,
}

/// The dispatch of a pass that has work at the current sizes.
struct Launch {
    step: usize,
    variant: usize,
    pass: usize,
    workgroups: u32,
    flops: u64,
    /// A rough measure of its time, in floating-point operations.
    work: u64,
}

/// A shader's pipeline and bind group.
struct BoundShader {
    /// The number of parts of each of the shader's buffers.
    parts: Vec<usize>,
    writes_state: bool,
    pipeline: Arc<Pipeline>,
    /// The bind group, with the ids of the memory that it binds.
    group: Option<(Vec<u64>, wgpu::BindGroup)>,
}

/// The memory of a buffer in one run, and the bytes of it in use.
type Placed = (Arc<Memory>, usize);

impl LoadedSegment {
    pub fn new(
        gpu: &Arc<Gpu>,
        segment: &Segment,
        constants: &[Option<Arc<dyn Allocation>>],
    ) -> Result<Self, RunError> {
        let target = Target {
            tensor_cores: gpu.tensor_cores,
            subgroup_size: None,
        };
        let alignment = gpu.limits.min_uniform_buffer_offset_alignment as usize;
        let mut steps = Vec::new();
        let mut scratch = Vec::new();
        let mut end = 0;
        for (index, step) in segment.steps.iter().enumerate() {
            let mut add_scratch = |ty: &Type| {
                let buffer = segment.buffers.len() + scratch.len();
                scratch.push(Scratch {
                    step: index,
                    ty: ty.clone(),
                });
                View::dense(buffer, ty.dtype, &ty.shape)
            };
            let variants = variants(target, &step.compute, &step.operands, &mut add_scratch);
            let mut uniform_offsets = Vec::new();
            let passes = |pass| variants.iter().filter_map(move |own| own.passes.get(pass));
            while let Some(len) = passes(uniform_offsets.len()).map(uniform_len).max() {
                uniform_offsets.push(end);
                end += len.next_multiple_of(alignment);
            }
            steps.push(LoadedStep {
                variants,
                uniform_offsets,
            });
        }

        let compile = |shader: &Shader| {
            let mut parts = Vec::new();
            for &buffer in &shader.buffers {
                let bytes = slots::bytes_of(segment, &scratch, buffer).as_size();
                parts.push(Memory::parts_for(gpu, bytes.unwrap_or(0)));
            }
            let written = segment.buffers.get(shader.buffers[0]);
            let writes_state = written.is_some_and(|own| matches!(own.storage, Storage::State(_)));
            BoundShader::new(gpu, shader, parts, writes_state)
        };
        let compile_step = |step: &LoadedStep| {
            let passes = |variant: &Variant| variant.passes.iter().map(compile).collect();
            step.variants.iter().map(passes).collect()
        };
        let mut cache = RunCache {
            bound: parallel::try_map(&steps, compile_step)?,
            ..RunCache::default()
        };
        let constants = constants.iter().map(|memory| Memory::of(memory.as_ref()?));
        let slot_of = slots::assign(segment, &scratch);
        cache.slots.resize(
            slot_of.iter().flatten().max().map_or(0, |last| last + 1),
            None,
        );
        Ok(Self {
            gpu: gpu.clone(),
            steps,
            scratch,
            constants: constants.collect(),
            slot_of,
            uniforms: gpu.buffer(end, BufferUsages::UNIFORM | BufferUsages::COPY_DST),
            fault: gpu.buffer(
                fault::LEN,
                BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
            ),
            cache: cache.into(),
        })
    }

    fn shader(&self, launch: &Launch) -> &Shader {
        &self.steps[launch.step].variants[launch.variant].passes[launch.pass]
    }

    /// Chooses each step's variant, and writes the uniforms of its passes for `sizes`.
    fn launches(&self, segment: &Segment, sizes: &Sizes) -> Result<Vec<Launch>, RunError> {
        let mut launches = Vec::new();
        let mut uniforms = vec![0_u32; self.uniforms.size() as usize / size_of::<u32>()];
        for (index, (step, loaded)) in segment.steps.iter().zip(&self.steps).enumerate() {
            let shape = &step.output().shape;
            if shape.iter().any(|size| size.eval(sizes) == Some(0)) {
                continue;
            }
            let suits = |own: &Variant| own.limit.iter().all(|limit| limit.admits(sizes));
            let variant = loaded.variants.iter().position(suits);
            let variant = variant.expect("the last variant suits all sizes");
            for (pass, shader) in loaded.variants[variant].passes.iter().enumerate() {
                let grid = shader.grid(index, sizes);
                let grid = grid.ok_or_else(|| self.too_large(step))?;
                if grid.workgroups == 0 {
                    continue;
                }
                let start = loaded.uniform_offsets[pass] / size_of::<u32>();
                uniforms[start..][..grid.uniforms.len()].copy_from_slice(&grid.uniforms);
                let flops = 2 * shader.multiply_adds.eval(sizes).unwrap_or(0) as u64;
                let threads = u64::from(grid.workgroups) * shader.threads as u64;
                launches.push(Launch {
                    step: index,
                    variant,
                    pass,
                    workgroups: grid.workgroups,
                    flops,
                    work: flops.saturating_add(threads * WORK_PER_THREAD),
                });
            }
        }
        self.gpu
            .queue
            .write(&self.uniforms, 0, bytemuck::cast_slice(&uniforms));
        Ok(launches)
    }

    /// The bytes of each scratch buffer, or 0 if none of the `launches` writes it.
    fn scratch_lens(
        &self,
        segment: &Segment,
        sizes: &Sizes,
        launches: &[Launch],
    ) -> Result<Vec<usize>, RunError> {
        let mut lens = vec![0; self.scratch.len()];
        for launch in launches {
            let written = self.shader(launch).buffers[0];
            if let Some(own) = written.checked_sub(segment.buffers.len()) {
                let bytes = slots::bytes_of(segment, &self.scratch, written).eval(sizes);
                let bytes = bytes.filter(|bytes| u32::try_from(bytes / 4).is_ok());
                lens[own] = bytes.ok_or_else(|| self.too_large(&self.scratch[own].ty))? as usize;
            }
        }
        Ok(lens)
    }

    fn too_large(&self, what: impl std::fmt::Display) -> RunError {
        self.gpu.error(format_args!(
            "cannot count the elements of `{what}` in 32 bits; use smaller inputs"
        ))
    }

    /// Gives each buffer its memory, and sends the inputs there.
    fn place(
        &self,
        cache: &mut RunCache,
        segment: &Segment,
        buffers: &[DeviceBuffer],
    ) -> Result<Vec<Placed>, RunError> {
        let mut needed = vec![None; cache.slots.len()];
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
        let scratch_slots = self.slot_of[buffers.len()..].iter().flatten();
        for (&slot, &len) in scratch_slots.clone().zip(&cache.scratch_lens) {
            needed[slot] = needed[slot].max(Some(len));
        }
        for (slot, len) in needed
            .into_iter()
            .enumerate()
            .filter_map(|(slot, len)| Some((slot, len?)))
        {
            if let Some(old) = cache.slots[slot].take_if(|memory| memory.buffers.len < len) {
                // A bind group would keep the old memory alive.
                for bound in cache.bound.iter_mut().flatten().flatten() {
                    _ = bound
                        .group
                        .take_if(|(ids, _)| ids.contains(&old.buffers.id));
                }
            }
            if cache.slots[slot].is_none() {
                // Headroom, so that slowly growing requests do not each allocate.
                let granule = 1 << len.max(8).ilog2().saturating_sub(3);
                cache.slots[slot] = Some(Memory::new(&self.gpu, len.next_multiple_of(granule))?);
            }
        }
        let place = |(index, DeviceBuffer { len, access }): (usize, &DeviceBuffer)| {
            let memory = match access {
                Access::Resident(memory) => Memory::of(memory),
                _ => self.constants[index]
                    .clone()
                    .or_else(|| cache.slots[self.slot_of[index]?].clone()),
            };
            let memory = memory.filter(|memory: &Arc<Memory>| memory.buffers.len >= *len);
            let memory = memory.ok_or_else(RunError::wrong_size)?;
            if let Access::Upload(bytes) = access {
                memory.enqueue(bytes)?;
            }
            Ok((memory, *len))
        };
        let scratch = scratch_slots.zip(&cache.scratch_lens).map(|(&slot, &len)| {
            let memory = cache.slots[slot].clone();
            Ok((memory.expect("its slot was filled above"), len))
        });
        let own = buffers.iter().enumerate().map(place);
        own.chain(scratch).collect()
    }

    /// Renews the bindings whose memory has changed.
    fn bind(
        &self,
        RunCache {
            launches, bound, ..
        }: &mut RunCache,
        placed: &[Placed],
    ) -> Result<(), RunError> {
        for launch in launches {
            let bound = &mut bound[launch.step][launch.variant][launch.pass];
            let shader = self.shader(launch);
            let operands = shader.buffers.iter().map(|&buffer| &placed[buffer]);
            let parts = operands
                .clone()
                .map(|(_, len)| Memory::parts_for(&self.gpu, *len));
            let ids = operands.clone().map(|(memory, _)| memory.buffers.id);
            if !parts.clone().eq(bound.parts.iter().copied()) {
                *bound = BoundShader::new(&self.gpu, shader, parts.collect(), bound.writes_state)?;
            }
            if bound
                .group
                .as_ref()
                .is_some_and(|(known, _)| ids.clone().eq(known.iter().copied()))
            {
                continue;
            }
            let size = wgpu::BufferSize::new(uniform_len(shader) as u64);
            let uniforms = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer: &self.uniforms,
                offset: self.steps[launch.step].uniform_offsets[launch.pass] as u64,
                size,
            });
            let storage = operands
                .zip(&bound.parts)
                .flat_map(|((memory, _), &parts)| &memory.buffers.parts[..parts]);
            let entry = |binding, resource| wgpu::BindGroupEntry { binding, resource };
            let mut entries = vec![entry(UNIFORMS_BINDING, uniforms)];
            if bound.pipeline.uses_fault {
                entries.push(entry(FAULT_BINDING, self.fault.as_entire_binding()));
            }
            for (part, binding) in storage.zip(FIRST_BUFFER_BINDING..) {
                entries.push(entry(binding, part.as_entire_binding()));
            }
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
}

/// The buffers of the outputs of `segment` that stay on the GPU.
fn resident_outputs(
    segment: &Segment,
    buffers: &[DeviceBuffer],
    placed: &[Placed],
) -> Vec<Arc<Buffers>> {
    let mut outputs = Vec::new();
    for ((planned, buffer), (memory, _)) in segment.buffers.iter().zip(buffers).zip(placed) {
        if let (Storage::Output(_), Access::Resident(_)) = (&planned.storage, &buffer.access) {
            outputs.push(memory.buffers.clone());
        }
    }
    outputs
}

/// The bytes of the uniform buffer of `shader`.
fn uniform_len(shader: &Shader) -> usize {
    shader.uniform_vectors() * size_of::<[u32; 4]>()
}

impl BoundShader {
    fn new(
        gpu: &Gpu,
        shader: &Shader,
        parts: Vec<usize>,
        writes_state: bool,
    ) -> Result<Self, RunError> {
        Ok(Self {
            pipeline: Pipeline::of(gpu, shader, &parts, writes_state)?,
            parts,
            writes_state,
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
        let cache = &mut *self.cache.lock();
        let outcome = self.gpu.guarded(|| {
            hooks.cancellation.check()?;
            if cache.sizes.as_ref() != Some(sizes) {
                cache.launches = self.launches(segment, sizes)?;
                cache.scratch_lens = self.scratch_lens(segment, sizes, &cache.launches)?;
                cache.sizes = Some(sizes.clone());
            }
            let placed = self.place(cache, segment, buffers)?;
            self.bind(cache, &placed)?;
            cache.outputs = resident_outputs(segment, buffers, &placed);
            self.submit(cache, segment, buffers, &placed, hooks)
        });
        if let Err(RunError::Device(_)) = outcome {
            // The cached objects may be invalid, and a request that was too large must not keep its
            // memory.
            cache.sizes = None;
            cache.readbacks.clear();
            cache.outputs.clear();
            cache.slots.fill(None);
            for bound in cache.bound.iter_mut().flatten().flatten() {
                bound.group = None;
            }
        }
        outcome.map(|()| {
            cache
                .launches
                .iter()
                .map(|launch| launch.flops)
                .fold(0, u64::saturating_add)
        })
    }
}
