//! Runs a segment on a device. A value comes to the host only if something there reads it.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use schwann_ir::{Sizes, Value};
use schwann_plan::{Location, Program, Segment, Storage};

use crate::binding::has_nan;
use crate::outputs::Outputs;
use crate::run::{Frame, Run};
use crate::{Access, Device, DeviceBuffer, DeviceSegment, Inspector, RunError, RunHooks, StepTime};

/// The values that a program reads at each location.
pub(crate) struct Readers(HashSet<(Value, Location)>);

impl Readers {
    pub fn of(program: &Program) -> Self {
        let mut reads = HashSet::new();
        for statement in &program.statements {
            let location = statement.location();
            reads.extend(statement.reads().into_iter().map(|value| (value, location)));
        }
        reads.extend(program.outputs.iter().map(|&value| (value, Location::Host)));
        Self(reads)
    }
}

/// A segment that is ready on its device.
pub(crate) struct Offloaded {
    device: Arc<dyn Device>,
    loaded: Box<dyn DeviceSegment>,
    /// How each buffer is used.
    uses: Vec<BufferUse>,
}

#[derive(Clone, Copy, Default)]
struct BufferUse {
    is_written: bool,
    /// Whether it is an output that the host reads.
    is_for_host: bool,
    /// Whether it is an output that a later segment on the device reads.
    is_for_device: bool,
}

impl Offloaded {
    pub fn new(
        device: &Arc<dyn Device>,
        segment: &Segment,
        contents: &[Option<Bytes>],
        readers: &Readers,
    ) -> Result<Self, RunError> {
        let mut uses = vec![BufferUse::default(); segment.buffers.len()];
        for step in &segment.steps {
            uses[step.output().buffer].is_written = true;
        }
        for (buffer, used) in segment.buffers.iter().zip(&mut uses) {
            if let Storage::Output(value) = buffer.storage {
                used.is_for_host = readers.0.contains(&(value, Location::Host));
                used.is_for_device = readers.0.contains(&(value, Location::Device));
            }
        }
        Ok(Self {
            device: device.clone(),
            loaded: device.load(segment, contents)?,
            uses,
        })
    }
}

impl Run<'_, '_, '_> {
    pub(crate) fn on_device(
        &mut self,
        segment: &Segment,
        offloaded: &Offloaded,
        frame: &mut Frame,
    ) -> Result<(), RunError> {
        for (requirement, origin) in &segment.requirements {
            requirement.check(&frame.sizes, origin)?;
        }
        let mut shapes = Vec::new();
        let mut lens = Vec::new();
        for buffer in &segment.buffers {
            let shape = buffer.ty.eval_shape(&frame.sizes)?;
            lens.push(shape.iter().product::<usize>() * buffer.ty.dtype.size());
            shapes.push(shape);
        }
        let len_on_host = |buffer: usize| offloaded.uses[buffer].is_for_host.then(|| lens[buffer]);
        let mut outputs = Outputs::new(segment, len_on_host, &mut self.workspace, frame)?;

        let mut output_memory = outputs.memory();
        let mut buffers = Vec::new();
        // Outputs that stay on the device, and that the host wants too.
        let mut copies_to_host = Vec::new();
        for ((buffer, used), &len) in segment.buffers.iter().zip(&offloaded.uses).zip(&lens) {
            let mut host_memory = || output_memory.next().expect("made above");
            let access = match &buffer.storage {
                Storage::Output(value) if used.is_for_device => {
                    let allocation = offloaded.device.allocate(len)?;
                    if used.is_for_host {
                        copies_to_host.push((allocation.clone(), host_memory()));
                    }
                    frame.resident.insert(*value, allocation.clone());
                    Access::Resident(allocation)
                }
                Storage::Output(_) if used.is_for_host => Access::Download(host_memory()),
                Storage::Input(value) => match frame.resident.get(value) {
                    Some(allocation) => Access::Resident(allocation.clone()),
                    None => Access::Upload(frame.values[value].tensor()?.bytes()),
                },
                &Storage::State(state) => {
                    let host = self.state.get(state).filter(|host| host.len() == len);
                    let host = host.ok_or_else(RunError::wrong_size)?;
                    let mirror = &mut self.mirrors[state];
                    Access::Resident(mirror.on(&*offloaded.device, host, used.is_written)?)
                }
                _ => Access::Internal,
            };
            buffers.push(DeviceBuffer { len, access });
        }

        self.dispatch(segment, &*offloaded.loaded, &frame.sizes, &mut buffers)?;
        for (allocation, bytes) in copies_to_host {
            allocation.read(bytes)?;
        }
        drop((buffers, output_memory));
        outputs.finish(segment, |buffer| &shapes[buffer], frame);
        Ok(())
    }

    /// Runs the steps of `segment`, and times or checks them if the run asks for that.
    fn dispatch(
        &mut self,
        segment: &Segment,
        loaded: &dyn DeviceSegment,
        sizes: &Sizes,
        buffers: &mut [DeviceBuffer],
    ) -> Result<(), RunError> {
        let find_nan: &Inspector = &|index, written| {
            let step = &segment.steps[index];
            if has_nan(segment, step, sizes, written) {
                return Err(RunError::nan_in(step));
            }
            Ok(())
        };
        let driver = &mut self.driver;
        let mut dispatches = Vec::new();
        let hooks = RunHooks {
            cancellation: driver.cancellation,
            times: driver.times.is_some().then_some(&mut dispatches),
            inspect: driver.finds_nan.then_some(find_nan),
        };
        let flops = loaded.run(segment, sizes, buffers, hooks)?;
        self.context.meter.computed(flops);

        if let Some(times) = &mut driver.times {
            let len = |buffer: usize| buffers[buffer].len;
            for dispatch in dispatches {
                let step = &segment.steps[dispatch.step];
                times.push(StepTime {
                    kernel: dispatch.kernel,
                    ..StepTime::of(segment, step, sizes, len, dispatch.flops, dispatch.time)
                });
            }
        }
        Ok(())
    }
}
