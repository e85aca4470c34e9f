//! One run of a plan: statement by statement, and each long segment through all stages of its
//! pipeline.

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use schwann_ir::ops::Custom;
use schwann_ir::{Datum, EvalError, Name, Op, Sizes, Tensor, Value};
use schwann_plan::{Program, Segment, Statement, Storage};
use smallvec::SmallVec;

use crate::binding::Binding;
use crate::executable::{SegmentState, State};
use crate::launch::{Launch, Memory};
use crate::memory::Workspace;
use crate::offload::Residents;
use crate::placement::Passage;
use crate::{ExecutionContext, Lent, Limits, Mirror, StepTime};

/// A loop fills one in each round, so its hash must be quick.
pub(crate) type Values = FxHashMap<Value, Datum>;

/// Gives the caller's memory for a value of some size, if there is any.
pub(crate) type LentFor<'a> = dyn FnMut(Value, usize) -> Option<Box<dyn Lent>> + 'a;

pub(crate) struct Run<'a, 'c, 's> {
    pub host: &'a ExecutionContext,
    pub workspace: Workspace<'a>,
    pub course: Course<'a, 'c>,
    pub state: &'c mut [&'s mut [u8]],
    /// One for each of those, if the host has a GPU.
    pub mirrors: Vec<&'c mut Mirror>,
}

/// Where a run is, and what it watches for on its way.
pub(crate) struct Course<'a, 'c> {
    pub passage: Passage<'a>,
    pub times: Option<&'c mut Vec<StepTime>>,
    pub limits: Limits<'c>,
    pub finds_nan: bool,
}

/// The values that leave a segment, each with the index of its buffer.
pub(crate) struct Outputs(SmallVec<[(usize, Value, Output); 4]>);

enum Output {
    Own(Vec<u8>),
    Lent(Box<dyn Lent>, usize),
}

impl Run<'_, '_, '_> {
    /// `lent` has memory for some of the outputs.
    pub fn program(
        &mut self,
        program: &Program,
        states: &[State],
        inputs: &[Datum],
        mut sizes: Sizes,
        lent: &mut [Option<Box<dyn Lent>>],
    ) -> Result<Vec<Datum>, EvalError> {
        assert_eq!(
            inputs.len(),
            program.inputs.len(),
            "one value for each input"
        );
        self.course.limits.check()?;
        let mut values = Values::with_capacity_and_hasher(
            program.inputs.len() + program.outputs.len(),
            Default::default(),
        );
        for ((value, ty), input) in program.inputs.iter().zip(inputs) {
            input.unify(ty, &mut sizes)?;
            values.insert(*value, input.clone());
        }
        let mut residents = Residents::default();
        let mut lent_for = |value: Value, len: usize| {
            let mut offered = lent
                .iter_mut()
                .zip(&program.outputs)
                .filter(|(_, own)| **own == value);
            offered
                .find_map(|(memory, _)| memory.take_if(|memory| (**memory).as_ref().len() >= len))
        };
        for (index, pair) in program.statements.iter().zip(states).enumerate() {
            match pair {
                (Statement::Segment(segment), State::Segment(state)) => {
                    self.segment(segment, state, &sizes, &mut values, &mut lent_for)?
                }
                (Statement::Segment(segment), State::Offloaded(state)) => self.offload(
                    segment,
                    state,
                    &sizes,
                    (&mut values, &mut residents),
                    &mut lent_for,
                )?,
                (
                    Statement::Dynamic {
                        node,
                        types,
                        regions,
                    },
                    State::Regions(states),
                ) => {
                    let operands: Vec<Datum> = node
                        .operands
                        .iter()
                        .map(|operand| values[operand].clone())
                        .collect();
                    let mut region = |region: usize, inputs: &[Datum]| {
                        self.program(
                            &regions[region],
                            &states[region],
                            inputs,
                            sizes.clone(),
                            &mut [],
                        )
                    };
                    let results = match &node.op {
                        Op::Custom(custom) => self.custom(custom, &operands, &node.origin),
                        op => op
                            .run_dynamic(&operands, &mut region)
                            .expect("a dynamic operator"),
                    };
                    let results = results.map_err(|error| error.at(&node.origin))?;
                    for ((value, ty), result) in node.results.iter().zip(types).zip(results) {
                        result
                            .unify(ty, &mut sizes)
                            .map_err(|error| error.at(&node.origin))?;
                        values.insert(*value, result);
                    }
                }
                _ => unreachable!("states mirror statements"),
            }
            for value in &program.last_uses[index] {
                residents.remove(value);
                if let Some(Datum::Tensor(tensor)) = values.remove(value) {
                    self.workspace.recycle(tensor.into_bytes());
                }
            }
            for symbol in program.last_symbols[index].iter() {
                sizes.forget(symbol);
            }
        }
        Ok(program
            .outputs
            .iter()
            .map(|output| values[output].clone())
            .collect())
    }

    fn custom(
        &mut self,
        custom: &Custom,
        operands: &[Datum],
        origin: &Name,
    ) -> Result<Vec<Datum>, EvalError> {
        let course = &mut self.course;
        let start = Instant::now();
        let results = custom.run(&self.host.operators, operands, self.host.machine.threads)?;
        let kernel = || format!("custom {}", custom.name);
        let time = start..Instant::now();
        let tensors = || results.iter().flat_map(Datum::tensor);
        if course.finds_nan && tensors().any(Tensor::has_nan) {
            return Err(EvalError::NotANumber {
                kernel: kernel(),
                origins: vec![origin.clone()],
            });
        }
        if let Some(times) = &mut course.times {
            times.push(StepTime {
                kernel: kernel(),
                shape: tensors().take(1).flat_map(Tensor::shape).copied().collect(),
                origins: vec![origin.clone()],
                flops: 0,
                bytes: tensors()
                    .chain(operands.iter().flat_map(Datum::tensor))
                    .map(|tensor| tensor.bytes().len() as u64)
                    .sum(),
                stage: course.passage.stage(),
                spans: vec![(0, time.clone())],
                time,
                temporaries: Vec::new(),
            });
        }
        course.limits.check().map(|()| results)
    }

    fn segment(
        &mut self,
        segment: &Segment,
        state: &SegmentState,
        sizes: &Sizes,
        values: &mut Values,
        lent_for: &mut LentFor,
    ) -> Result<(), EvalError> {
        let binding = state.binding(segment, sizes)?;
        let mut outputs = Outputs::new(
            segment,
            |index| Some(binding.buffers[index].bytes),
            &mut self.workspace,
            lent_for,
        )?;
        if !self.mirrors.is_empty() {
            self.recall(segment, &binding)?;
        }

        let mut unfilled = outputs.memory();
        let mut lent: Vec<_> = self.state.iter_mut().map(Some).collect();
        let memory = segment
            .buffers
            .iter()
            .zip(&state.contents)
            .map(|(buffer, contents)| match (&buffer.storage, contents) {
                (_, Some(contents)) => Memory::Read(contents),
                (Storage::Input(value), _) => {
                    Memory::Read(values[value].tensor().map_or(&[], |tensor| tensor.bytes()))
                }
                (Storage::Output(_), _) => Memory::Write(unfilled.next().expect("made above")),
                (Storage::State(index), _) => lent
                    .get_mut(*index)
                    .and_then(Option::take)
                    .map_or(Memory::Read(&[]), |bytes| Memory::Write(bytes)),
                _ => Memory::Temporary,
            });
        let workspace = self.workspace.get(binding.workspace())?;
        binding.launch(segment, memory, workspace, |launch| {
            self.course.follow(launch, sizes)
        })?;
        self.host.meter.computed(binding.flops);
        drop(unfilled);
        outputs.finish(segment, |index| &binding.buffers[index].shape, values);
        Ok(())
    }

    /// Fetches the state that a segment on the CPU uses.
    fn recall(&mut self, segment: &Segment, binding: &Binding) -> Result<(), EvalError> {
        for (buffer, bound) in segment.buffers.iter().zip(&binding.buffers) {
            if let Storage::State(index) = buffer.storage
                && let Some((mirror, host)) =
                    self.mirrors.get_mut(index).zip(self.state.get_mut(index))
            {
                mirror.fetch(host)?;
                if bound.is_written {
                    mirror.outdate();
                }
            }
        }
        Ok(())
    }
}

impl Outputs {
    /// Memory for those to whose buffers `len` gives a size.
    pub fn new(
        segment: &Segment,
        len: impl Fn(usize) -> Option<usize>,
        workspace: &mut Workspace,
        lent_for: &mut LentFor,
    ) -> Result<Self, EvalError> {
        let mut outputs = SmallVec::new();
        for (index, buffer) in segment.buffers.iter().enumerate() {
            if let Storage::Output(value) = buffer.storage
                && let Some(len) = len(index)
            {
                let lent = lent_for(value, len).map(|memory| Ok(Output::Lent(memory, len)));
                outputs.push((
                    index,
                    value,
                    lent.unwrap_or_else(|| workspace.allocate(len).map(Output::Own))?,
                ));
            }
        }
        Ok(Self(outputs))
    }

    pub fn memory(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.0.iter_mut().map(|(.., output)| output.as_mut())
    }

    /// Adds them to `values`, once they are filled.
    pub fn finish<'a>(
        self,
        segment: &Segment,
        shape: impl Fn(usize) -> &'a Vec<usize>,
        values: &mut Values,
    ) {
        for (index, value, output) in self.0 {
            let tensor = Tensor::from_bytes(
                segment.buffers[index].ty.dtype,
                shape(index),
                output.freeze(),
            );
            values.insert(
                value,
                Datum::Tensor(tensor.expect("the buffer was made for this shape")),
            );
        }
    }
}

impl Course<'_, '_> {
    fn follow(&mut self, launch: &mut Launch, sizes: &Sizes) -> Result<(), EvalError> {
        let stages = launch.binding.stages(self.passage.stages());
        for (stage, calls) in stages
            .iter()
            .enumerate()
            .filter(|(_, calls)| !calls.is_empty())
        {
            if stages.len() > 1 {
                self.passage.go_to(stage, &self.limits)?;
            }
            if !self.finds_nan {
                self.calls(launch, calls.clone(), sizes)?;
                continue;
            }
            for call in calls.clone() {
                self.calls(launch, call..call + 1, sizes)?;
                if launch.gave_nan(call, sizes) {
                    let step = launch.step(call);
                    return Err(EvalError::NotANumber {
                        kernel: step.compute.name(),
                        origins: step.origins.clone(),
                    });
                }
            }
        }
        Ok(())
    }

    fn calls(
        &mut self,
        launch: &mut Launch,
        calls: Range<usize>,
        sizes: &Sizes,
    ) -> Result<(), EvalError> {
        let Some(times) = &mut self.times else {
            return launch.run(calls, &self.limits);
        };
        let timed = launch.run_timed(calls, &self.limits, sizes)?;
        times.extend(timed.into_iter().map(|call| StepTime {
            stage: self.passage.stage(),
            ..call
        }));
        Ok(())
    }
}

impl Output {
    fn as_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Lent(memory, len) => &mut (**memory).as_mut()[..*len],
        }
    }

    fn freeze(self) -> Bytes {
        match self {
            Self::Own(bytes) => bytes.into(),
            Self::Lent(memory, len) => memory.freeze().slice(..len),
        }
    }
}
