//! A segment that is loaded on a card, and its runs.
#![allow(unsafe_code)]

mod binding;
mod graphs;
mod launch;
mod layout;
mod stepwise;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use schwann_gpu::fault;
use schwann_ir::Sizes;
use schwann_plan::{Segment, Storage};
use schwann_runtime::{Access, Allocation, DeviceBuffer, DeviceSegment, RunError, RunHooks};

use self::binding::{Binding, Compiled, KernelId, Shape};
use self::launch::Addresses;
use crate::device::Gpu;
use crate::kernels::{ExtraBuffer, Generator, Variant};
use crate::memory::Memory;
use crate::nvidia::Error;
use crate::queue::Queue;

/// The shapes whose bindings and graphs are kept. A server's batches come in many sizes.
const MOST_BINDINGS: usize = 128;

pub(crate) struct LoadedSegment {
    gpu: Arc<Gpu>,
    /// For each step, the ways to compute it.
    variants: Vec<Vec<Variant>>,
    extra_buffers: Vec<ExtraBuffer>,
    /// For each buffer, its address if it is a constant, and the memory there.
    constants: Vec<Option<(u64, Arc<dyn Allocation>)>>,
    /// The inputs, the outputs and the state: the buffers that each run brings.
    external: Vec<usize>,
    cache: Mutex<Cache>,
}

/// What earlier runs have worked out.
#[derive(Default)]
struct Cache {
    /// The most recently used is first.
    bindings: Vec<Binding>,
    /// The function for each group of kernels that has been launched together.
    functions: HashMap<Vec<KernelId>, Compiled>,
}

impl LoadedSegment {
    pub fn new(
        gpu: &Arc<Gpu>,
        segment: &Segment,
        constants: &[Option<Arc<dyn Allocation>>],
    ) -> Result<Self, RunError> {
        let mut generator = Generator::new(gpu.context.card(), segment);
        let variants = segment.steps.iter().map(|step| generator.variants(step));
        let variants = variants.collect();

        let mut own_constants = Vec::new();
        let mut external = Vec::new();
        for (index, (buffer, constant)) in segment.buffers.iter().zip(constants).enumerate() {
            own_constants.push(match constant {
                Some(memory) => {
                    let len = buffer.bytes().as_size().ok_or_else(RunError::wrong_size)?;
                    Some((Memory::of(&**memory, gpu)?.range(0, len)?, memory.clone()))
                }
                None => None,
            });
            if constant.is_none() && buffer.storage != Storage::Temporary {
                external.push(index);
            }
        }
        Ok(Self {
            gpu: gpu.clone(),
            variants,
            extra_buffers: generator.extra_buffers,
            constants: own_constants,
            external,
            cache: Mutex::default(),
        })
    }

    /// The binding for `shape`, which becomes the most recently used.
    fn binding<'a>(
        &self,
        cache: &'a mut Cache,
        segment: &Segment,
        shape: Shape,
        buffers: &[DeviceBuffer],
    ) -> Result<&'a mut Binding, RunError> {
        match cache.bindings.iter().position(|known| known.shape == shape) {
            Some(index) => cache.bindings[..=index].rotate_right(1),
            None => {
                let binding = self.bind(segment, shape, buffers, &mut cache.functions)?;
                if cache.bindings.len() == MOST_BINDINGS {
                    // A convolution's plan may own the kernel that is running.
                    self.gpu.queue.settle()?;
                    cache.bindings.pop();
                }
                cache.bindings.insert(0, binding);
            }
        }
        Ok(&mut cache.bindings[0])
    }

    /// Where the arena and the resident buffers are in this run.
    fn addresses(
        &self,
        queue: &mut Queue,
        binding: &Binding,
        buffers: &[DeviceBuffer],
    ) -> Result<Addresses, RunError> {
        let mut resident = Vec::new();
        for &index in &self.external {
            if let Access::Resident(memory) = &buffers[index].access {
                resident.push(Memory::of(&**memory, &self.gpu)?.range(0, buffers[index].len)?);
            }
        }
        Ok(Addresses {
            arena: queue.arena(binding.layout.len, &self.gpu)?,
            counters: queue.counters(),
            resident,
        })
    }

    /// Adds the uploads that do not fit the mailbox to the stream, and puts the others there.
    fn upload(
        &self,
        queue: &mut Queue,
        binding: &Binding,
        addresses: &Addresses,
        buffers: &[DeviceBuffer],
    ) -> Result<(), Error> {
        let layout = &binding.layout;
        if layout.has_inputs_in_mailbox() {
            self.gpu.queue.settle()?;
        }
        for &index in &self.external {
            let Access::Upload(bytes) = buffers[index].access else {
                continue;
            };
            let place = layout.places[index];
            match place.offset_in(&layout.sent) {
                Some(offset) => {
                    // SAFETY: the earlier turns have ended, and this one has sent nothing yet.
                    let inputs = unsafe { queue.mailbox.inputs() };
                    inputs[offset..][..bytes.len()].copy_from_slice(bytes);
                }
                // SAFETY: the layout has room for the buffer.
                None => unsafe {
                    queue
                        .staging
                        .upload(&queue.stream, addresses.of(place), bytes)
                }?,
            }
        }
        Ok(())
    }

    /// Checks for a fault, and fills the outputs. The stream must be idle.
    fn download(
        &self,
        queue: &mut Queue,
        segment: &Segment,
        binding: &Binding,
        addresses: &Addresses,
        buffers: &mut [DeviceBuffer],
    ) -> Result<(), RunError> {
        let layout = &binding.layout;
        // SAFETY: the stream is idle.
        let fetched = unsafe { queue.mailbox.outputs() };
        if binding.may_fail {
            fault::check(&fetched[layout.fault..][..fault::LEN], segment)?;
        }
        for &index in &self.external {
            let Access::Download(bytes) = &mut buffers[index].access else {
                continue;
            };
            let place = layout.places[index];
            match place.offset_in(&layout.fetched) {
                Some(offset) => bytes.copy_from_slice(&fetched[offset..][..bytes.len()]),
                // SAFETY: the layout has room for the buffer.
                None => unsafe {
                    queue
                        .staging
                        .download(&queue.stream, addresses.of(place), bytes)
                }?,
            }
        }
        Ok(())
    }

    fn run_in_turn(
        &self,
        queue: &mut Queue,
        segment: &Segment,
        sizes: &Sizes,
        buffers: &mut [DeviceBuffer],
        mut hooks: RunHooks,
    ) -> Result<u64, RunError> {
        let is_stepwise = hooks.times.is_some() || hooks.inspect.is_some();
        let shape = Shape::new(
            sizes,
            self.external.iter().map(|&own| &buffers[own]),
            is_stepwise,
        );
        // Only the thread whose turn it is comes here.
        let cache = &mut *self.cache.lock();
        let binding = self.binding(cache, segment, shape, buffers)?;
        let addresses = self.addresses(queue, binding, buffers)?;
        self.upload(queue, binding, &addresses, buffers)?;
        if is_stepwise {
            self.run_stepwise(queue, segment, binding, &addresses, buffers, &mut hooks)?;
        } else {
            // SAFETY: the addresses are those of the binding's buffers, which outlive the work.
            unsafe { binding.enqueue(&self.gpu, queue, &addresses) }?;
        }
        if hooks.stream.is_none() || binding.may_fail || binding.shape.has_downloads() {
            queue.wait(&hooks.cancellation)?;
            self.download(queue, segment, binding, &addresses, buffers)?;
        }
        Ok(binding.flops)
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
        let (caller, cancellation) = (hooks.stream, hooks.cancellation);
        let work = |queue: &mut Queue| self.run_in_turn(queue, segment, sizes, buffers, hooks);
        // SAFETY: a run's stream is one of this card.
        unsafe {
            self.gpu
                .queue
                .take_turn(caller.as_slice(), &cancellation, work)
        }
    }
}

impl Drop for LoadedSegment {
    fn drop(&mut self) {
        // A convolution's plan may own the kernel that is running.
        _ = self.gpu.queue.settle();
    }
}
