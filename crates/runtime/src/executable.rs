//! A plan that is joined to its weights and ready to run.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use schwann_compiler::{Instruction, Plan, Program, Segment, Step, Storage};
use schwann_ir::{Datum, EvalError, Sizes, Tensor, Value};
use smallvec::SmallVec;

use crate::binding::{Binding, Memory};
use crate::memory::{Workspace, Workspaces};
use crate::{Machine, Store, try_lock};

/// Any number of threads may run it at once.
pub struct Executable {
    plan: Plan,
    machine: Machine,
    /// Mirrors the instructions of the plan's program.
    states: Vec<State>,
    workspaces: Workspaces,
}

enum State {
    Segment(SegmentState),
    Regions(Vec<Vec<State>>),
}

struct SegmentState {
    /// For each buffer, its contents if they are the same in every run.
    contents: Vec<Option<Bytes>>,
    /// The latest first.
    bindings: Mutex<Vec<(Sizes, Arc<Binding>)>>,
}

/// One kernel call of a timed run.
#[derive(Clone, Debug)]
pub struct StepTime<'a> {
    /// The step.
    pub step: &'a Step,
    /// The sizes that it ran with.
    pub sizes: Arc<Sizes>,
    /// Its arithmetic in matrix products.
    pub flops: u64,
    /// How long it took.
    pub time: Duration,
}

/// A loop fills one in each round, so its hash must be quick.
type Values = FxHashMap<Value, Datum>;

impl Executable {
    /// Joins `plan` to `store`, in which it prepares what is missing.
    pub fn new(plan: Plan, store: &mut Store, machine: Machine) -> Result<Self, EvalError> {
        store.prepare(&plan, machine)?;
        let states = states(&plan.program, store, machine)?;
        Ok(Self { plan, machine, states, workspaces: Workspaces::default() })
    }

    /// The plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The outputs for `inputs`. `sizes` may bind symbols beforehand; `times`, if given, receives every kernel call.
    pub fn run<'a>(
        &'a self,
        inputs: &[Datum],
        sizes: &Sizes,
        times: Option<&mut Vec<StepTime<'a>>>,
    ) -> Result<Vec<Datum>, EvalError> {
        self.run_with_state(inputs, &mut [], sizes, times)
    }

    /// As [`Self::run`], for a graph that has `state`. A run that fails may have updated some of it.
    pub fn run_with_state<'a>(
        &'a self,
        inputs: &[Datum],
        state: &mut [&mut [u8]],
        sizes: &Sizes,
        times: Option<&mut Vec<StepTime<'a>>>,
    ) -> Result<Vec<Datum>, EvalError> {
        Run { machine: self.machine, workspace: self.workspaces.lease(), lent: state, times }.program(
            &self.plan.program,
            &self.states,
            inputs,
            sizes.clone(),
        )
    }
}

fn states(program: &Program, store: &Store, machine: Machine) -> Result<Vec<State>, EvalError> {
    let state = |instruction: &Instruction| match instruction {
        Instruction::Segment(segment) => {
            let contents = segment.buffers.iter().map(|buffer| store.contents(&buffer.storage, machine));
            Ok(State::Segment(SegmentState {
                contents: contents.collect::<Result<_, _>>()?,
                bindings: Mutex::default(),
            }))
        }
        Instruction::Dynamic { regions, .. } => {
            regions.iter().map(|region| states(region, store, machine)).collect::<Result<_, _>>().map(State::Regions)
        }
    };
    program.instructions.iter().map(state).collect()
}

impl SegmentState {
    fn binding(&self, segment: &Segment, sizes: &Sizes, machine: Machine) -> Result<Arc<Binding>, EvalError> {
        /// Binding costs about a microsecond a step, so only the most recent are worth their memory.
        const KEPT: usize = 16;
        if let Some(mut bindings) = try_lock(&self.bindings)
            && let Some(place) = bindings.iter().position(|(bound, _)| bound == sizes)
        {
            bindings[..=place].rotate_right(1);
            return Ok(bindings[0].1.clone());
        }
        let binding = Arc::new(Binding::new(segment, sizes, machine)?);
        if let Some(mut bindings) = try_lock(&self.bindings) {
            bindings.insert(0, (sizes.clone(), binding.clone()));
            bindings.truncate(KEPT);
        }
        Ok(binding)
    }
}

struct Run<'a, 't, 's> {
    machine: Machine,
    workspace: Workspace<'a>,
    /// The graph's state.
    lent: &'t mut [&'s mut [u8]],
    times: Option<&'t mut Vec<StepTime<'a>>>,
}

impl<'a> Run<'a, '_, '_> {
    fn program(
        &mut self,
        program: &'a Program,
        states: &[State],
        inputs: &[Datum],
        mut sizes: Sizes,
    ) -> Result<Vec<Datum>, EvalError> {
        assert_eq!(inputs.len(), program.inputs.len(), "one value for each input");
        let mut values =
            Values::with_capacity_and_hasher(program.inputs.len() + program.outputs.len(), Default::default());
        for ((value, ty), input) in program.inputs.iter().zip(inputs) {
            input.unify(ty, &mut sizes)?;
            values.insert(*value, input.clone());
        }
        for (index, pair) in program.instructions.iter().zip(states).enumerate() {
            match pair {
                (Instruction::Segment(segment), State::Segment(state)) => {
                    self.segment(segment, state, &sizes, &mut values)?
                }
                (Instruction::Dynamic { node, types, regions }, State::Regions(states)) => {
                    let operands: Vec<Datum> = node.operands.iter().map(|operand| values[operand].clone()).collect();
                    let results = node.op.run_dynamic(&operands, &mut |region, inputs| {
                        self.program(&regions[region], &states[region], inputs, sizes.clone())
                    });
                    let results = results.expect("a dynamic operator").map_err(|error| error.at(&node.origin))?;
                    for ((value, ty), result) in node.results.iter().zip(types).zip(results) {
                        result.unify(ty, &mut sizes).map_err(|error| error.at(&node.origin))?;
                        values.insert(*value, result);
                    }
                }
                _ => unreachable!("states mirror instructions"),
            }
            for value in &program.last_uses[index] {
                if let Some(Datum::Tensor(tensor)) = values.remove(value) {
                    self.workspace.recycle(tensor.into_bytes());
                }
            }
            program.last_symbols[index].iter().for_each(|symbol| sizes.forget(symbol));
        }
        Ok(program.outputs.iter().map(|output| values[output].clone()).collect())
    }

    fn segment(
        &mut self,
        segment: &'a Segment,
        state: &SegmentState,
        sizes: &Sizes,
        values: &mut Values,
    ) -> Result<(), EvalError> {
        let binding = state.binding(segment, sizes, self.machine)?;
        let mut outputs = SmallVec::<[(usize, Value, Vec<u8>); 4]>::new();
        for (index, buffer) in segment.buffers.iter().enumerate() {
            if let Storage::Output(value) = buffer.storage {
                outputs.push((index, value, self.workspace.allocate(binding.buffers[index].bytes)?));
            }
        }

        let mut unfilled = outputs.iter_mut();
        let mut lent: Vec<_> = self.lent.iter_mut().map(Some).collect();
        let memory =
            segment.buffers.iter().zip(&state.contents).map(|(buffer, contents)| match (&buffer.storage, contents) {
                (_, Some(contents)) => Memory::Read(contents),
                (Storage::Input(value), _) => Memory::Read(values[value].tensor().map_or(&[], |tensor| tensor.bytes())),
                (Storage::Output(_), _) => Memory::Write(&mut unfilled.next().expect("made above").2),
                (Storage::State(index), _) => {
                    lent.get_mut(*index).and_then(Option::take).map_or(Memory::Read(&[]), |bytes| Memory::Write(bytes))
                }
                _ => Memory::Temporary,
            });
        let mut durations = Vec::new();
        let timed = self.times.is_some().then_some(&mut durations);
        binding.run(segment, memory, self.workspace.get(binding.workspace())?, timed)?;

        for (index, value, bytes) in outputs {
            let tensor = Tensor::from_bytes(segment.buffers[index].ty.dtype, &binding.buffers[index].shape, bytes);
            values.insert(value, Datum::Tensor(tensor.expect("the buffer was made for this shape")));
        }
        if let Some(times) = &mut self.times {
            let sizes = Arc::new(sizes.clone());
            times.extend(binding.calls.iter().zip(durations).map(|(call, time)| StepTime {
                step: &segment.steps[call.step],
                sizes: sizes.clone(),
                flops: call.job.work().flops,
                time,
            }));
        }
        Ok(())
    }
}
