//! What a plan runs on.

use std::sync::Arc;

use schwann_comm::Rank;
use schwann_compiler::{Backends, Precision};
use schwann_ir::ops::Operators;
use schwann_ir::{Graph, TypeError};
use schwann_plan::Plan;

use crate::counters::Meter;
use crate::kernel::KernelLibrary;
use crate::{Device, Placement};

/// The host's part of an [`ExecutionContext`]: enough to run a host segment.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// The kernels for the CPU's instruction set.
    pub kernels: &'static dyn KernelLibrary,
    /// The most threads for one run, the caller's included.
    pub threads: usize,
}

impl Machine {
    /// The name of the instruction set.
    pub fn isa_name(self) -> String {
        self.kernels.backend().name()
    }
}

/// All that a plan needs of its surroundings.
#[derive(Clone)]
pub struct ExecutionContext {
    /// The kernels, and the threads of each pipeline stage of each replica.
    pub machine: Machine,
    /// The cores, and how replicas and stages divide them.
    pub placement: Arc<Placement>,
    /// The code of the custom operators.
    pub operators: Operators,
    /// Counts the arithmetic and the memory of runs, for monitoring.
    pub meter: Meter,
    /// The connection to the other ranks, if there are several.
    pub rank: Option<Arc<Rank>>,
    /// The accelerator, if one is to be used.
    pub device: Option<Arc<dyn Device>>,
    /// The artifact that the weights are mapped from.
    pub weights_file: Option<schwann_os::Watch>,
}

impl ExecutionContext {
    /// The back ends that plans for this context are made for.
    pub fn backends(&self) -> Backends<'_> {
        Backends {
            host: self.machine.kernels.backend(),
            device: self.device.as_ref().map(|device| device.backend()),
        }
    }

    /// `graph` after the passes that pay here.
    pub fn optimize(&self, graph: &Graph) -> Result<Graph, TypeError> {
        if self.device.is_some() {
            schwann_compiler::optimize_for_device(graph)
        } else {
            schwann_compiler::optimize(graph)
        }
    }

    /// The plan for running `graph` here.
    pub fn plan(&self, graph: &Graph, precision: &Precision) -> Plan {
        schwann_compiler::plan(graph, self.backends(), precision)
    }

    /// `cpu`, or the name of the device.
    pub fn device_name(&self) -> String {
        self.device
            .as_ref()
            .map_or("cpu".into(), |device| device.name())
    }

    /// What the arithmetic depends on: the name of the device, or else the instruction set.
    pub fn processor(&self) -> String {
        match &self.device {
            Some(device) => device.name(),
            None => self.machine.isa_name(),
        }
    }

    /// The threads of all stages and replicas together.
    pub fn threads(&self) -> usize {
        self.machine.threads * self.placement.concurrency()
    }
}

impl From<Machine> for ExecutionContext {
    fn from(machine: Machine) -> Self {
        Self {
            machine,
            placement: Arc::default(),
            operators: Operators::default(),
            meter: Meter::default(),
            rank: None,
            device: None,
            weights_file: None,
        }
    }
}
