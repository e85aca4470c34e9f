//! What an update costs one rank, from the plans that it would run.

use std::collections::BTreeMap;

use schwann_ir::{Name, Sizes};
use schwann_runtime::Demand;

use crate::portion::element_count;
use crate::step::{Phase, SUM};
use crate::{Axis, Error, Group, Objective};

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    /// Its share of the weights.
    pub weights: usize,
    /// Its share of the optimizer's moments.
    pub optimizer: usize,
    /// The sums of its gradients, its temporaries, and what it keeps of the batches that are in
    /// later stages.
    pub work: usize,
    /// What it sends to other ranks.
    pub sent: usize,
}

impl Objective {
    /// For an update from so many `batches` of these `sizes`. It needs no weights and no other
    /// ranks.
    pub fn estimate(
        &self,
        sizes: &Sizes,
        batches: usize,
        groups: &[Group],
    ) -> Result<Estimate, Error> {
        let update = Phase::Update {
            rules: groups.iter().map(Group::rule).collect(),
            has_sums: batches > 1,
        };
        let mesh = &self.recipe.mesh;
        let mut variables = BTreeMap::<Name, usize>::new();
        let under_way = batches.min(mesh.size(Axis::Pipeline) - mesh.place(Axis::Pipeline));
        let mut scratch = 0;
        let mut kept = 0;
        let mut sent = 0;
        for (phase, runs) in [(update, 1), (Phase::Accumulate, batches - 1)]
            .into_iter()
            .filter(|&(_, runs)| runs > 0)
        {
            let (forward, rest) = self.graphs(&phase)?;
            for (graph, copies) in forward
                .map(|own| (own, under_way))
                .into_iter()
                .chain([(rest, 1)])
            {
                let demand = Demand::of(&self.plan(&graph), sizes, self.host.machine)?;
                scratch = demand.scratch.max(scratch);
                kept = kept.max(copies * demand.outputs);
                sent = sent + runs * demand.sent;
                variables.extend(
                    graph
                        .variables()
                        .into_iter()
                        .map(|own| (own.name, element_count(&own.ty) * own.ty.dtype.size())),
                );
            }
        }
        let mut estimate = Estimate {
            work: scratch + kept,
            sent,
            ..Estimate::default()
        };
        for (name, bytes) in variables {
            if self.portion.variables.contains_key(&name) {
                estimate.weights += bytes;
            } else if name.ends_with(SUM) {
                estimate.work += bytes;
            } else {
                estimate.optimizer += bytes;
            }
        }
        Ok(estimate)
    }
}
