//! Runs a segment on a GPU. A value comes to the host only if something there reads it.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use schwann_ir::{EvalError, Sizes, Value};
use schwann_plan::{Location, Program, Segment, Storage};

use crate::binding::{has_nan, misfit};
use crate::run::{LentFor, Outputs, Run, Values};
use crate::{Access, Allocation, Device, Dispatch, Inspect, Loaded, StepTime, Watch};

/// The values of a program that are on its device.
pub(crate) type Residents = FxHashMap<Value, Arc<dyn Allocation>>;

/// A segment that is ready on its device.
pub(crate) struct Offloaded {
    device: Arc<dyn Device>,
    loaded: Box<dyn Loaded>,
    /// For each buffer.
    uses: Vec<Use>,
}

#[derive(Clone, Copy, Default)]
struct Use {
    is_written: bool,
    /// Of an output.
    is_for_host: bool,
    is_for_device: bool,
}

/// The values that a program reads on each side.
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

impl Offloaded {
    pub fn new(
        device: &Arc<dyn Device>,
        segment: &Segment,
        contents: &[Option<Bytes>],
        readers: &Readers,
    ) -> Result<Self, EvalError> {
        let mut uses = vec![Use::default(); segment.buffers.len()];
        for step in segment.steps.iter() {
            uses[step.operands[0].buffer].is_written = true;
        }
        for (buffer, used) in segment.buffers.iter().zip(&mut uses) {
            if let Storage::Output(value) = buffer.storage {
                [used.is_for_host, used.is_for_device] = [Location::Host, Location::Device]
                    .map(|side| readers.0.contains(&(value, side)));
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
    pub(crate) fn offload(
        &mut self,
        segment: &Segment,
        Offloaded {
            device,
            loaded,
            uses,
        }: &Offloaded,
        sizes: &Sizes,
        (values, residents): (&mut Values, &mut Residents),
        lent_for: &mut LentFor,
    ) -> Result<(), EvalError> {
        segment
            .requirements
            .iter()
            .try_for_each(|(requirement, origin)| requirement.check(sizes, origin))?;
        let shapes = segment
            .buffers
            .iter()
            .map(|buffer| buffer.ty.eval_shape(sizes))
            .collect::<Result<Vec<_>, _>>()?;
        let len = |index: usize| {
            shapes[index].iter().product::<usize>() * segment.buffers[index].ty.dtype.size()
        };
        let mut outputs = Outputs::new(
            segment,
            |index| uses[index].is_for_host.then(|| len(index)),
            &mut self.workspace,
            lent_for,
        )?;

        let mut unfilled = outputs.memory();
        let mut buffers = Vec::new();
        let mut shared = Vec::new();
        for (index, (buffer, used)) in segment.buffers.iter().zip(uses).enumerate() {
            let on_host = used
                .is_for_host
                .then(|| unfilled.next().expect("made above"));
            let access = match (&buffer.storage, on_host) {
                (Storage::Output(value), on_host) if used.is_for_device => {
                    let own = device.allocate(len(index))?;
                    shared.extend(on_host.map(|bytes| (own.clone(), bytes)));
                    residents.insert(*value, own.clone());
                    Access::Resident(own)
                }
                (_, Some(bytes)) => Access::Download(bytes),
                (Storage::Input(value), _) => match residents.get(value) {
                    Some(own) => Access::Resident(own.clone()),
                    None => Access::Upload(values[value].tensor()?.bytes()),
                },
                (&Storage::State(state), _) => {
                    let host = self
                        .state
                        .get(state)
                        .filter(|host| host.len() == len(index))
                        .ok_or_else(misfit)?;
                    Access::Resident(self.mirrors[state].on(&**device, host, used.is_written)?)
                }
                _ => Access::Own,
            };
            buffers.push((len(index), access));
        }

        let find_nan = |index: usize, written: &[u8]| match &segment.steps[index] {
            step if has_nan(segment, step, sizes, written) => Err(EvalError::NotANumber {
                kernel: step.compute.name(),
                origins: step.origins.clone(),
            }),
            _ => Ok(()),
        };
        let course = &mut self.course;
        let inspect = &find_nan as &Inspect;
        let mut dispatches = Vec::new();
        let watch = Watch {
            limits: course.limits,
            times: course.times.is_some().then_some(&mut dispatches),
            inspect: course.finds_nan.then_some(inspect),
        };
        self.host
            .meter
            .computed(loaded.run(segment, sizes, &mut buffers, watch)?);
        if let Some(times) = &mut course.times {
            times.extend(dispatches.into_iter().map(
                |Dispatch {
                     step,
                     kernel,
                     flops,
                     time,
                 }| StepTime {
                    kernel,
                    ..StepTime::of(segment, &segment.steps[step], sizes, len, flops, time)
                },
            ));
        }
        shared
            .into_iter()
            .try_for_each(|(own, bytes)| own.read(bytes))?;
        drop((buffers, unfilled));
        outputs.finish(segment, |index| &shapes[index], values);
        Ok(())
    }
}
