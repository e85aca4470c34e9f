//! A plan that is joined to its weights and ready to run.

use std::sync::Arc;

use bytes::Bytes;
use schwann_ir::{Datum, Sizes};
use schwann_os::machine::numa_nodes;
use schwann_plan::{Location, Plan, Program, Segment, Statement};

use crate::binding::Binding;
use crate::memory::Workspaces;
use crate::offload::{Offloaded, Readers};
use crate::recent::Recent;
use crate::run::{Driver, Frame, Run};
use crate::step_jobs::Kernels;
use crate::topology::{Topology, allowed};
use crate::uploads::Constants;
use crate::{ExecutionContext, Mirror, Placed, RunControl, RunError, Store};

/// A loaded plan. Any number of threads may run it at once.
pub struct Executable {
    plan: Plan,
    context: ExecutionContext,
    /// One for each statement of the plan's program.
    loaded: Vec<LoadedStatement>,
    /// For each input, whether a statement on the host reads it.
    host_reads: Vec<bool>,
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
    bindings: Recent<Binding>,
}

impl Executable {
    /// Joins `plan` to `store`, in which it prepacks and uploads what is missing.
    pub fn new(
        plan: Plan,
        store: &mut Store,
        context: impl Into<ExecutionContext>,
    ) -> Result<Self, RunError> {
        let context = context.into();
        let _on_its_cores = context.placement.enter();
        let constants = store.prepare_on(&plan, context.machine, context.device.as_ref())?;
        let program = &plan.program;
        let readers = Readers::of(program);
        let host_reads = program
            .inputs
            .iter()
            .map(|(value, _)| readers.include(*value, Location::Host));
        let workspaces = (0..context.placement.replicas())
            .map(|_| Workspaces::new(context.meter.clone()))
            .collect();
        let loaded = load(program, store, &constants, &context)?;
        spread_over_nodes(&loaded, &context);
        Ok(Self {
            loaded,
            host_reads: host_reads.collect(),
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
        mut control: RunControl,
    ) -> Result<Vec<Datum>, RunError> {
        let program = &self.plan.program;
        let outputs = std::mem::take(&mut control.outputs);
        self.within_run(control, |run| {
            run.program(program, &self.loaded, inputs, sizes.clone(), outputs)
        })
    }

    /// Like [`Executable::run_with`], for inputs that may be on the plan's device. It leaves
    /// [some outputs](RunControl::device_outputs) there.
    pub fn run_placed(
        &self,
        inputs: &[Placed],
        sizes: &Sizes,
        mut control: RunControl,
    ) -> Result<Vec<Placed>, RunError> {
        let program = &self.plan.program;
        let outputs = std::mem::take(&mut control.outputs);
        let mut frame = Frame::new(program, inputs.len(), sizes.clone(), outputs);
        frame.device_outputs = control.device_outputs;
        self.within_run(control, |run| {
            run.placed_program(program, &self.loaded, inputs, &self.host_reads, frame)
        })
    }

    /// Calls `work` with the threads, the workspace and the state of a run.
    fn within_run<T>(
        &self,
        control: RunControl,
        work: impl FnOnce(&mut Run) -> Result<T, RunError>,
    ) -> Result<T, RunError> {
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
                stream: control.stream,
            },
            state: &mut *control.state,
            mirrors,
        };
        let results = work(&mut run)?;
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
    constants: &Constants,
    context: &ExecutionContext,
) -> Result<Vec<LoadedStatement>, RunError> {
    let device = context.device.as_ref();
    let device = device.map(|device| (device, Readers::of(program)));
    let mut loaded = Vec::new();
    for statement in &program.statements {
        let segment = match statement {
            Statement::Segment(segment) => segment,
            Statement::Dynamic { regions, .. } => {
                let regions = regions
                    .iter()
                    .map(|region| load(region, store, constants, context));
                loaded.push(LoadedStatement::Regions(regions.collect::<Result<_, _>>()?));
                continue;
            }
        };
        loaded.push(match segment.location {
            Location::Host => {
                let mut contents = Vec::new();
                for buffer in &segment.buffers {
                    contents.push(store.contents(&buffer.storage, context.machine)?);
                }
                LoadedStatement::Host(HostSegment {
                    contents,
                    kernels: Kernels::new(segment, context.machine, context.rank.as_ref()),
                    bindings: Recent::default(),
                })
            }
            Location::Device => {
                let (device, readers) = device.as_ref().expect("the plan was made for a device");
                let offloaded = Offloaded::new(device, segment, constants, program, readers)?;
                LoadedStatement::Device(offloaded)
            }
        });
    }
    Ok(loaded)
}

/// Spreads the weights over the NUMA nodes that the threads span. Left on one, they would be read
/// with the bandwidth of that one.
fn spread_over_nodes(loaded: &[LoadedStatement], context: &ExecutionContext) {
    let threads = context.machine.threads * context.placement.replicas();
    let nodes = numa_nodes();
    if nodes.len() < 2 {
        return;
    }
    let Some(cores) = Topology::of_this_machine(&allowed()).spanned_nodes(threads) else {
        return;
    };
    let spanned = nodes
        .iter()
        .filter(|node| cores.iter().any(|core| node.cores.contains(core)));
    let ids = Vec::from_iter(spanned.map(|node| node.id));
    for statement in loaded {
        if let LoadedStatement::Host(segment) = statement {
            for contents in segment.contents.iter().flatten() {
                schwann_os::numa::interleave(contents, &ids);
            }
        }
    }
}

impl HostSegment {
    /// The binding of `segment` for `sizes`, from the cache if it is there.
    pub fn binding(&self, segment: &Segment, sizes: &Sizes) -> Result<Arc<Binding>, RunError> {
        self.bindings
            .get(sizes, || Ok(Binding::new(segment, &self.kernels, sizes)?))
    }
}
