//! From the steps of a host segment to their jobs: kernels, and communication.

use std::collections::HashMap;
use std::sync::Arc;

use schwann_comm::Rank;
use schwann_ir::Sizes;
use schwann_plan::{Compute, Segment, Step};

use crate::Machine;
use crate::collective::CommunicationJob;
use crate::kernel::{BindContext, HostKernel, Job, Layout, Work};

/// The kernels of a host segment, which do not depend on the sizes.
pub(crate) struct Kernels {
    pub machine: Machine,
    rank: Option<Arc<Rank>>,
    /// One for each step, except for those that communicate.
    of_steps: Vec<Option<Arc<dyn HostKernel>>>,
}

impl Kernels {
    pub fn new(segment: &Segment, machine: Machine, rank: Option<&Arc<Rank>>) -> Self {
        let mut shared = HashMap::new();
        let kernel = |step: &Step| {
            if let Compute::Communication(_) = *step.compute {
                return None;
            }
            let kernel = shared
                .entry(Arc::as_ptr(&step.compute))
                .or_insert_with(|| machine.kernels.kernel(&step.compute));
            Some(Arc::clone(kernel))
        };
        Self {
            machine,
            rank: rank.cloned(),
            of_steps: segment.steps.iter().map(kernel).collect(),
        }
    }

    /// Binds `step`, which has this `index` in the segment.
    pub fn bind(&self, index: usize, step: &Step, layouts: &[Layout], sizes: &Sizes) -> StepJob {
        if let Compute::Communication(communication) = &*step.compute {
            let library = self.machine.kernels;
            let rank = self.rank.as_ref();
            let job = CommunicationJob::new(communication, layouts, sizes, library, rank);
            return StepJob::Communication(job.into());
        }
        let kernel = self.of_steps[index].as_ref();
        let kernel = kernel.expect("every other step has a kernel");
        let threads = self.machine.threads;
        StepJob::Kernel(kernel.bind(layouts, BindContext { threads, sizes }).into())
    }
}

/// A step that is bound to the layouts of its operands.
#[derive(Clone)]
pub(crate) enum StepJob {
    Kernel(Arc<dyn Job>),
    Communication(Arc<CommunicationJob>),
}

impl StepJob {
    pub fn work(&self) -> Work {
        match self {
            Self::Kernel(job) => job.work(),
            Self::Communication(job) => job.work(),
        }
    }

    /// The bytes that it sends to other ranks.
    pub fn sent(&self) -> usize {
        match self {
            Self::Kernel(_) => 0,
            Self::Communication(job) => job.sent(),
        }
    }

    /// Roughly how long it takes one core. A matmul takes the time of its arithmetic and of reading
    /// its right operand; any other job, of passing over its output.
    pub fn cycles(&self, operands: &[Layout]) -> u64 {
        const FLOPS_PER_CYCLE: u64 = 32;
        const BYTES_PER_CYCLE: u64 = 8;
        let bytes =
            |layout: &Layout| (layout.count() as u64).saturating_mul(layout.dtype.size() as u64);
        match self.work().flops {
            0 => bytes(&operands[0]) / BYTES_PER_CYCLE * 2,
            flops => flops / FLOPS_PER_CYCLE + operands.get(2).map_or(0, bytes) / BYTES_PER_CYCLE,
        }
    }
}
