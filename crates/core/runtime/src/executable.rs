//! A plan that is joined to its weights and ready to run.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use schwann_ir::{Datum, Sizes};
use schwann_plan::{Location, Plan, Program, Segment, Statement};

use crate::binding::Binding;
use crate::memory::Workspaces;
use crate::offload::{Offloaded, Readers};
use crate::run::{Driver, Run};
use crate::step_jobs::Kernels;
use crate::{ExecutionContext, Mirror, RunControl, RunError, Store, try_lock};

/// A loaded plan. Any number of threads may run it at once.
pub struct Executable {
    plan: Plan,
    context: ExecutionContext,
    /// One for each statement of the plan's program.
    loaded: Vec<LoadedStatement>,
    /// One for each replica, so that memory stays near the cores that first touched it.
    workspaces: Vec<Workspaces>,
}

/// What loading has made of a [`Statement`].
pub(crate) enum LoadedStatement {
    Host(HostSegment),
    Device(Offloaded),
    /// The statements of each region of a dynamic operator.
    Regions(Vec<Vec<LoadedStatement>>),
}

/// A segment that is ready on the host.
pub(crate) struct HostSegment {
    /// For each buffer, its contents if they are the same in every run.
    pub contents: Vec<Option<Bytes>>,
    kernels: Kernels,
    /// The most recently used first.
    bindings: Mutex<Vec<(Sizes, Arc<Binding>)>>,
}

impl Executable {
    /// Joins `plan` to `store`, in which it prepacks what is missing.
    pub fn new(
        plan: Plan,
        store: &mut Store,
        context: impl Into<ExecutionContext>,
    ) -> Result<Self, RunError> {
        let context = context.into();
        let _on_its_cores = context.placement.enter();
        store.prepare(&plan, context.machine)?;
        let workspaces = (0..context.placement.replicas())
            .map(|_| Workspaces::new(context.meter.clone()))
            .collect();
        Ok(Self {
            loaded: load(&plan.program, store, &context)?,
            plan,
            context,
            workspaces,
        })
    }

    /// The plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The outputs for `inputs`. `sizes` may bind symbols beforehand.
    pub fn run(&self, inputs: &[Datum], sizes: &Sizes) -> Result<Vec<Datum>, RunError> {
        self.run_with(inputs, sizes, RunControl::default())
    }

    /// The outputs for `inputs`, from a run with the state, memory and deadline in `control`.
    pub fn run_with(
        &self,
        inputs: &[Datum],
        sizes: &Sizes,
        control: RunControl,
    ) -> Result<Vec<Datum>, RunError> {
        let placement = self.context.placement.admit(&control.cancellation)?;
        let own_workspaces = &self.workspaces[placement.replica()];
        let workspace = control.workspaces.unwrap_or(own_workspaces).lease();

        // Without the caller's mirrors, state goes to the device and back within this run.
        let mut transient: Vec<Mirror> = Vec::new();
        let mut mirrors: Vec<&mut Mirror> = Vec::new();
        if self.context.device.is_some() {
            if control.mirrors.is_empty() {
                transient.resize_with(control.state.len(), Mirror::default);
            }
            mirrors.extend(control.mirrors.iter_mut().map(|mirror| &mut **mirror));
            mirrors.extend(&mut transient);
        }

        let mut run = Run {
            context: &self.context,
            workspace,
            driver: Driver {
                placement,
                times: control.times,
                cancellation: control.cancellation,
                finds_nan: control.finds_nan,
            },
            state: &mut *control.state,
            mirrors,
        };
        let program = &self.plan.program;
        let results = run.program(
            program,
            &self.loaded,
            inputs,
            sizes.clone(),
            control.outputs,
        )?;
        drop(run);
        for (mirror, host) in transient.iter_mut().zip(control.state) {
            mirror.fetch(host)?;
        }
        Ok(results)
    }
}

fn load(
    program: &Program,
    store: &Store,
    context: &ExecutionContext,
) -> Result<Vec<LoadedStatement>, RunError> {
    let device = context.device.as_ref();
    let device = device.map(|device| (device, Readers::of(program)));
    let mut loaded = Vec::new();
    for statement in &program.statements {
        let segment = match statement {
            Statement::Segment(segment) => segment,
            Statement::Dynamic { regions, .. } => {
                let regions = regions.iter().map(|region| load(region, store, context));
                loaded.push(LoadedStatement::Regions(regions.collect::<Result<_, _>>()?));
                continue;
            }
        };
        let mut contents = Vec::new();
        for buffer in &segment.buffers {
            contents.push(store.contents(&buffer.storage, context.machine)?);
        }
        loaded.push(match segment.location {
            Location::Host => LoadedStatement::Host(HostSegment {
                contents,
                kernels: Kernels::new(segment, context.machine, context.rank.as_ref()),
                bindings: Mutex::default(),
            }),
            Location::Device => {
                let (device, readers) = device.as_ref().expect("the plan was made for a device");
                LoadedStatement::Device(Offloaded::new(device, segment, &contents, readers)?)
            }
        });
    }
    Ok(loaded)
}

impl HostSegment {
    /// The binding of `segment` for `sizes`, from the cache if it is there.
    pub fn binding(&self, segment: &Segment, sizes: &Sizes) -> Result<Arc<Binding>, RunError> {
        /// Binding costs about a microsecond a step, so only the most recent are worth their
        /// memory.
        const KEPT: usize = 16;
        if let Some(mut bindings) = try_lock(&self.bindings)
            && let Some(index) = bindings.iter().position(|(bound, _)| bound == sizes)
        {
            bindings[..=index].rotate_right(1);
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
