//! Runs a segment on a device. A value comes to the host only if something there reads it.

use std::collections::HashSet;
use std::sync::Arc;

use schwann_ir::{Datum, Sizes, Value};
use schwann_plan::{Location, Program, Segment, Storage};

use crate::binding::has_nan;
use crate::executable::LoadedStatement;
use crate::outputs::Outputs;
use crate::recent::Recent;
use crate::run::{Frame, Run};
use crate::uploads::Constants;
use crate::{
    Access, Device, DeviceBuffer, DeviceOutputs, DeviceSegment, DeviceTensor, Inspector, Placed,
    RunError, RunHooks, StepTime,
};

/// The values that the statements of a program read at each location.
pub(crate) struct Readers(HashSet<(Value, Location)>);

impl Readers {
    pub fn of(program: &Program) -> Self {
        let mut reads = HashSet::new();
        for statement in &program.statements {
            let location = statement.location();
            reads.extend(statement.reads().into_iter().map(|value| (value, location)));
        }
        Self(reads)
    }

    pub fn include(&self, value: Value, location: Location) -> bool {
        self.0.contains(&(value, location))
    }
}

/// A segment that is ready on its device.
pub(crate) struct Offloaded {
    device: Arc<dyn Device>,
    loaded: Box<dyn DeviceSegment>,
    /// How each buffer is used.
    uses: Vec<BufferUse>,
    extents: Recent<Extents>,
}

#[derive(Clone, Default)]
struct BufferUse {
    is_written: bool,
    /// Whether it is an output that a later statement on the host reads.
    is_for_host: bool,
    /// Whether it is an output that a later segment on the device reads.
    is_for_device: bool,
    /// Its indices among the outputs of the program.
    outputs: Vec<usize>,
}

impl BufferUse {
    /// The output of the program that the device can compute in place in this buffer.
    fn device_output(&self, wanted: Option<DeviceOutputs>) -> Option<usize> {
        let wanted = wanted?;
        let mut outputs = self.outputs.iter().copied();
        outputs.find(|&output| wanted.wants(output))
    }

    /// Whether a statement or the caller needs the buffer on the host.
    fn is_downloaded(&self, wanted: Option<DeviceOutputs>) -> bool {
        let stays = |output: usize| wanted.is_some_and(|wanted| wanted.wants(output));
        self.is_for_host || !self.outputs.iter().copied().all(stays)
    }
}

/// The sizes of a segment's buffers in one run.
struct Extents {
    /// The bytes of each buffer.
    lens: Vec<usize>,
    /// The shape of each buffer that is an output. The others have none.
    shapes: Vec<Vec<usize>>,
}

impl Extents {
    fn new(segment: &Segment, sizes: &Sizes) -> Result<Self, RunError> {
        for (requirement, origin) in &segment.requirements {
            requirement.check(sizes, origin)?;
        }
        let mut lens = Vec::with_capacity(segment.buffers.len());
        let mut shapes = vec![Vec::new(); segment.buffers.len()];
        for (buffer, kept) in segment.buffers.iter().zip(&mut shapes) {
            let shape = buffer.ty.eval_shape(sizes)?;
            lens.push(shape.iter().product::<usize>() * buffer.ty.dtype.size());
            if matches!(buffer.storage, Storage::Output(_)) {
                *kept = shape;
            }
        }
        Ok(Self { lens, shapes })
    }
}

impl Offloaded {
    /// Loads a `segment` of `program`, which has these `readers`.
    pub fn new(
        device: &Arc<dyn Device>,
        segment: &Segment,
        constants: &Constants,
        program: &Program,
        readers: &Readers,
    ) -> Result<Self, RunError> {
        let mut uses = vec![BufferUse::default(); segment.buffers.len()];
        for step in &segment.steps {
            uses[step.output().buffer].is_written = true;
        }
        let mut own_constants = Vec::new();
        for (buffer, used) in segment.buffers.iter().zip(&mut uses) {
            own_constants.push(constants.get(&buffer.storage).cloned());
            if let Storage::Output(value) = buffer.storage {
                used.is_for_host = readers.include(value, Location::Host);
                used.is_for_device = readers.include(value, Location::Device);
                used.outputs = (0..program.outputs.len())
                    .filter(|&output| program.outputs[output] == value)
                    .collect();
            }
        }
        Ok(Self {
            device: device.clone(),
            loaded: device.load(segment, &own_constants)?,
            uses,
            extents: Recent::default(),
        })
    }
}

impl Run<'_, '_, '_> {
    /// Runs a `program` whose inputs and outputs may be on the device. `host_reads` tells for each
    /// input whether a statement on the host reads it.
    pub(crate) fn placed_program(
        &mut self,
        program: &Program,
        loaded: &[LoadedStatement],
        inputs: &[Placed],
        host_reads: &[bool],
        mut frame: Frame,
    ) -> Result<Vec<Placed>, RunError> {
        for (((value, ty), input), &host_reads) in program.inputs.iter().zip(inputs).zip(host_reads)
        {
            let is_on_host = match input {
                Placed::Host(datum) => {
                    datum.unify(ty, &mut frame.sizes)?;
                    true
                }
                Placed::Device(tensor) => {
                    tensor.unify(ty, &mut frame.sizes)?;
                    frame.resident.insert(*value, tensor.clone());
                    host_reads
                }
            };
            if is_on_host {
                frame.values.insert(*value, input.to_host()?);
            }
        }
        self.statements(program, loaded, &mut frame)?;

        let mut results = Vec::with_capacity(program.outputs.len());
        for (output, value) in program.outputs.iter().enumerate() {
            let wanted = frame.device_outputs.filter(|wanted| wanted.wants(output));
            let in_place = frame.computed_in_place.remove(&output);
            let on_device = frame.resident.get(value);
            results.push(
                match (in_place, wanted, on_device, frame.values.get(value)) {
                    (Some(tensor), ..) => Placed::Device(tensor),
                    (_, Some(wanted), Some(source), _) => {
                        let tensor = wanted.tensor(output, source.dtype, &source.shape)?;
                        tensor
                            .memory
                            .copy_from(&*source.memory, source.byte_len()?)?;
                        Placed::Device(tensor)
                    }
                    (_, Some(wanted), _, Some(Datum::Tensor(source))) => {
                        let tensor = wanted.tensor(output, source.dtype(), source.shape())?;
                        tensor.memory.write(source.bytes())?;
                        Placed::Device(tensor)
                    }
                    (.., Some(datum)) => Placed::Host(datum.clone()),
                    (.., None) => Placed::Host(Datum::Tensor(frame.resident[value].download()?)),
                },
            );
        }
        Ok(results)
    }

    pub(crate) fn on_device(
        &mut self,
        segment: &Segment,
        offloaded: &Offloaded,
        frame: &mut Frame,
    ) -> Result<(), RunError> {
        let sizes = &frame.sizes;
        let extents = offloaded
            .extents
            .get(sizes, || Extents::new(segment, sizes))?;
        let Extents { lens, shapes } = &*extents;
        let wanted = frame.device_outputs;
        let len_on_host = |buffer: usize| {
            offloaded.uses[buffer]
                .is_downloaded(wanted)
                .then(|| lens[buffer])
        };
        let mut outputs = Outputs::new(segment, len_on_host, &mut self.workspace, frame)?;

        let mut output_memory = outputs.memory();
        let mut buffers = Vec::with_capacity(lens.len());
        // Outputs that stay on the device, and that the host wants too.
        let mut copies_to_host = Vec::new();
        for (index, (buffer, used)) in segment.buffers.iter().zip(&offloaded.uses).enumerate() {
            let len = lens[index];
            let access = match &buffer.storage {
                Storage::Output(value) => {
                    let on_device = match wanted.zip(used.device_output(wanted)) {
                        Some((wanted, output)) => {
                            let tensor = wanted.tensor(output, buffer.ty.dtype, &shapes[index])?;
                            frame.computed_in_place.insert(output, tensor.clone());
                            Some(tensor)
                        }
                        None if used.is_for_device => Some(DeviceTensor {
                            dtype: buffer.ty.dtype,
                            shape: shapes[index].clone(),
                            memory: offloaded.device.allocate_uninit(len)?,
                        }),
                        None => None,
                    };
                    let on_host = used
                        .is_downloaded(wanted)
                        .then(|| output_memory.next().expect("made above"));
                    match on_device {
                        Some(tensor) => {
                            let memory = tensor.memory.clone();
                            if let Some(bytes) = on_host {
                                copies_to_host.push((memory.clone(), bytes));
                            }
                            frame.resident.insert(*value, tensor);
                            Access::Resident(memory)
                        }
                        None => on_host.map_or(Access::Internal, Access::Download),
                    }
                }
                Storage::Input(value) => match frame.resident.get(value) {
                    Some(tensor) => Access::Resident(tensor.memory.clone()),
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
            allocation.read(0, bytes)?;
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
            stream: driver.stream,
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
