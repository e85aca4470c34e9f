//! Estimates the memory and the traffic of an update, from the plans that a rank would run.

use std::collections::BTreeMap;

use schwann_ir::{Name, Sizes};
use schwann_runtime::Demand;

use crate::shard::element_count;
use crate::step::{ACCUMULATOR, Phase};
use crate::{Error, Objective, ParamGroup};

/// What one update costs one rank, in bytes.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Estimate {
    /// The rank's shard of the weights.
    pub weights: usize,
    /// The rank's shard of the optimizer's moments.
    pub optimizer: usize,
    /// Accumulated gradients, temporaries, and the saved activations of the batches that are in
    /// later pipeline stages.
    pub work: usize,
    /// What the rank sends to other ranks.
    pub sent: usize,
}

impl Objective {
    /// The cost of an update from this many `batches` of these `sizes`. It needs neither the
    /// weights nor the other ranks.
    pub fn estimate(
        &self,
        sizes: &Sizes,
        batches: usize,
        groups: &[ParamGroup],
    ) -> Result<Estimate, Error> {
        let update = Phase::Update {
            rules: groups.iter().map(ParamGroup::rule).collect(),
            has_accumulated: batches > 1,
        };
        let mut phases = vec![(update, 1)];
        if batches > 1 {
            phases.push((Phase::Accumulate, batches - 1));
        }
        let in_flight = batches.min(self.config.mesh.later_stages() + 1);
        let mut variables = BTreeMap::<Name, usize>::new();
        let mut scratch = 0;
        let mut kept = 0;
        let mut sent = 0;
        for (phase, runs) in phases {
            let step = self.graphs(&phase)?;
            // Each graph comes with the number of batches whose outputs are live together.
            let mut graphs = vec![(step.rest, 1)];
            if let Some(forward) = step.forward {
                graphs.insert(0, (forward, in_flight));
            }
            for (graph, copies) in graphs {
                let demand = Demand::of(&self.plan(&graph), sizes, self.context.machine)?;
                scratch = demand.scratch.max(scratch);
                kept = kept.max(copies * demand.outputs);
                sent += runs * demand.sent;
                for variable in graph.variables() {
                    let bytes = element_count(&variable.ty) * variable.ty.dtype.size();
                    variables.insert(variable.name, bytes);
                }
            }
        }
        let mut estimate = Estimate {
            work: scratch + kept,
            sent,
            ..Estimate::default()
        };
        for (name, bytes) in variables {
            if self.shard.variables.contains_key(&name) {
                estimate.weights += bytes;
            } else if name.ends_with(ACCUMULATOR) {
                estimate.work += bytes;
            } else {
                estimate.optimizer += bytes;
            }
        }
        Ok(estimate)
    }
}
