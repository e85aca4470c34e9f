//! A plan that is joined to its weights and ready to run.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use schwann_ir::{Datum, EvalError, Sizes};
use schwann_plan::{Location, Plan, Program, Segment, Statement};

use crate::binding::{Binding, Kernels};
use crate::memory::Workspaces;
use crate::offload::{Offloaded, Readers};
use crate::run::{Course, Run};
use crate::{Control, ExecutionContext, Mirror, Store, try_lock};

/// Any number of threads may run it at once.
pub struct Executable {
    plan: Plan,
    host: ExecutionContext,
    /// Mirrors the statements of the plan's program.
    states: Vec<State>,
    /// For each replica, so that memory stays near the cores that first touched it.
    workspaces: Vec<Workspaces>,
}

pub(crate) enum State {
    Segment(SegmentState),
    Offloaded(Offloaded),
    Regions(Vec<Vec<State>>),
}

pub(crate) struct SegmentState {
    /// For each buffer, its contents if they are the same in every run.
    pub contents: Vec<Option<Bytes>>,
    kernels: Kernels,
    /// The most recently used first.
    bindings: Mutex<Vec<(Sizes, Arc<Binding>)>>,
}

impl Executable {
    /// Joins `plan` to `store`, in which it prepares what is missing.
    pub fn new(
        plan: Plan,
        store: &mut Store,
        host: impl Into<ExecutionContext>,
    ) -> Result<Self, EvalError> {
        let host = host.into();
        let _on_its_cores = host.placement.join();
        store.prepare(&plan, host.machine)?;
        let states = states(&plan.program, store, &host)?;
        let workspaces = (0..host.placement.replicas())
            .map(|_| Workspaces::new(host.meter.clone()))
            .collect();
        Ok(Self {
            plan,
            host,
            states,
            workspaces,
        })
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
    pub fn run_with(
        &self,
        inputs: &[Datum],
        sizes: &Sizes,
        control: Control,
    ) -> Result<Vec<Datum>, EvalError> {
        let Control {
            state,
            mirrors,
            outputs,
            workspaces,
            times,
            limits,
            finds_nan,
        } = control;
        let passage = self.host.placement.admit(&limits)?;
        let workspace = workspaces
            .unwrap_or(&self.workspaces[passage.replica()])
            .lease();
        let lacks_mirrors = self.host.device.is_some() && mirrors.is_empty();
        let mut passing: Vec<Mirror> = state
            .iter()
            .filter(|_| lacks_mirrors)
            .map(|_| Mirror::default())
            .collect();
        let mirrors = mirrors
            .iter_mut()
            .map(|mirror| &mut **mirror)
            .filter(|_| self.host.device.is_some());
        let mirrors = mirrors.chain(&mut passing).collect();
        let course = Course {
            passage,
            times,
            limits,
            finds_nan,
        };
        let mut run = Run {
            host: &self.host,
            workspace,
            course,
            state: &mut *state,
            mirrors,
        };
        let results = run.program(
            &self.plan.program,
            &self.states,
            inputs,
            sizes.clone(),
            outputs,
        )?;
        drop(run);
        passing
            .iter_mut()
            .zip(state)
            .try_for_each(|(mirror, host)| mirror.fetch(host))?;
        Ok(results)
    }
}

fn states(
    program: &Program,
    store: &Store,
    host: &ExecutionContext,
) -> Result<Vec<State>, EvalError> {
    let device = host
        .device
        .as_ref()
        .map(|device| (device, Readers::of(program)));
    let state = |statement: &Statement| match statement {
        Statement::Segment(segment) => {
            let contents = segment
                .buffers
                .iter()
                .map(|buffer| store.contents(&buffer.storage, host.machine));
            let contents = contents.collect::<Result<Vec<_>, _>>()?;
            match device
                .as_ref()
                .filter(|_| segment.location == Location::Device)
            {
                Some((device, readers)) => {
                    Offloaded::new(device, segment, &contents, readers).map(State::Offloaded)
                }
                None => Ok(State::Segment(SegmentState {
                    contents,
                    kernels: Kernels::new(segment, host.machine, host.rank.as_ref()),
                    bindings: Mutex::default(),
                })),
            }
        }
        Statement::Dynamic { regions, .. } => regions
            .iter()
            .map(|region| states(region, store, host))
            .collect::<Result<_, _>>()
            .map(State::Regions),
    };
    program.statements.iter().map(state).collect()
}

impl SegmentState {
    pub fn binding(&self, segment: &Segment, sizes: &Sizes) -> Result<Arc<Binding>, EvalError> {
        /// Binding costs about a microsecond a step, so only the most recent are worth their
        /// memory.
        const KEPT: usize = 16;
        if let Some(mut bindings) = try_lock(&self.bindings)
            && let Some(place) = bindings.iter().position(|(bound, _)| bound == sizes)
        {
            bindings[..=place].rotate_right(1);
            return Ok(bindings[0].1.clone());
        }
        let binding = Arc::new(Binding::new(segment, &self.kernels, sizes)?);
        if let Some(mut bindings) = try_lock(&self.bindings) {
            bindings.insert(0, (sizes.clone(), binding.clone()));
            bindings.truncate(KEPT);
        }
        Ok(binding)
    }
}
