//! A plan that is joined to its weights and ready to run.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use schwann_compiler::{Instruction, Plan, Program, Segment};
use schwann_ir::{Datum, EvalError, Sizes};

use crate::binding::Binding;
use crate::memory::Workspaces;
use crate::run::{Course, Run};
use crate::{Control, Host, Machine, Store, try_lock};

/// Any number of threads may run it at once.
pub struct Executable {
    plan: Plan,
    host: Host,
    /// Mirrors the instructions of the plan's program.
    states: Vec<State>,
    /// For each replica, so that memory stays near the cores that first touched it.
    workspaces: Vec<Workspaces>,
}

pub(crate) enum State {
    Segment(SegmentState),
    Regions(Vec<Vec<State>>),
}

pub(crate) struct SegmentState {
    /// For each buffer, its contents if they are the same in every run.
    pub contents: Vec<Option<Bytes>>,
    /// The latest first.
    bindings: Mutex<Vec<(Sizes, Arc<Binding>)>>,
}

impl Executable {
    /// Joins `plan` to `store`, in which it prepares what is missing.
    pub fn new(plan: Plan, store: &mut Store, host: impl Into<Host>) -> Result<Self, EvalError> {
        let host = host.into();
        let _on_its_cores = host.placement.join();
        store.prepare(&plan, host.machine)?;
        let states = states(&plan.program, store, host.machine)?;
        let workspaces = (0..host.placement.replicas()).map(|_| Workspaces::new(host.meter.clone())).collect();
        Ok(Self { plan, host, states, workspaces })
    }

    /// The plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The outputs for `inputs`. `sizes` may bind symbols beforehand.
    pub fn run(&self, inputs: &[Datum], sizes: &Sizes) -> Result<Vec<Datum>, EvalError> {
        self.run_with(inputs, sizes, Control::default())
    }

    /// As [`Self::run`], under `control`.
    pub fn run_with(&self, inputs: &[Datum], sizes: &Sizes, control: Control) -> Result<Vec<Datum>, EvalError> {
        let Control { state, outputs, workspaces, times, limits, finds_nan } = control;
        let passage = self.host.placement.admit(&limits)?;
        let workspace = workspaces.unwrap_or(&self.workspaces[passage.replica()]).lease();
        let mut run = Run { host: &self.host, workspace, course: Course { passage, times, limits, finds_nan }, state };
        run.program(&self.plan.program, &self.states, inputs, sizes.clone(), outputs)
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
    pub fn binding(&self, segment: &Segment, sizes: &Sizes, host: &Host) -> Result<Arc<Binding>, EvalError> {
        /// Binding costs about a microsecond a step, so only the most recent are worth their memory.
        const KEPT: usize = 16;
        if let Some(mut bindings) = try_lock(&self.bindings)
            && let Some(place) = bindings.iter().position(|(bound, _)| bound == sizes)
        {
            bindings[..=place].rotate_right(1);
            return Ok(bindings[0].1.clone());
        }
        let binding = Arc::new(Binding::new(segment, sizes, host.machine, host.rank.as_ref())?);
        if let Some(mut bindings) = try_lock(&self.bindings) {
            bindings.insert(0, (sizes.clone(), binding.clone()));
            bindings.truncate(KEPT);
        }
        Ok(binding)
    }
}
