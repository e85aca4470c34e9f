//! The part of a model that one rank has: one share of one stage.

use std::collections::{BTreeMap, HashSet};

use schwann_compiler::{Share, TensorPlan, cut_stages, shard};
use schwann_ir::ops::Receive;
use schwann_ir::{Builder, Graph, Name, Type, TypeError};

use crate::mesh::{Axis, Mesh};

/// What a rank has of a variable.
#[derive(Clone, Debug, PartialEq)]
pub struct Holding {
    /// Its elements.
    pub share: Share,
    /// Whether it is the first of the ranks that have those, and so the one to save them.
    pub is_first: bool,
}

#[derive(PartialEq)]
pub(crate) struct Held {
    pub share: Share,
    /// Whether other tensor-parallel ranks have the rest.
    pub is_split: bool,
    /// Those that read it. A tied weight has several.
    pub stages: Vec<usize>,
}

pub(crate) struct Portion {
    /// It has the model's inputs, and receives the rest from the stage before.
    pub graph: Graph,
    /// The number of its first outputs that are for the next stage.
    pub passed: usize,
    pub variables: BTreeMap<Name, Held>,
}

impl Portion {
    pub fn of(model: &Graph, mesh: &Mesh) -> Result<Self, TypeError> {
        let stages = cut_stages(model, mesh.size(Axis::Pipeline))?;
        let own = mesh.place(Axis::Pipeline);
        let common = model.inputs().len();
        let line = mesh.group(&[Axis::Pipeline]);
        let read: Vec<_> = stages.iter().map(Graph::variables).collect();
        let mut seen = HashSet::new();
        let tied = read
            .iter()
            .flatten()
            .map(|variable| &variable.name)
            .filter(|&name| !seen.insert(name))
            .cloned()
            .collect();
        let plan = TensorPlan {
            tied,
            ..mesh.plan.clone()
        };
        let sharded = |stage: usize| {
            let graph = if stage == 0 {
                stages[0].clone()
            } else {
                receiving(&stages[stage], common, line.ranks[stage - 1])?
            };
            shard(&graph, &mesh.group(&[Axis::Tensor]), &plan)
        };
        let mut all = (0..stages.len())
            .map(sharded)
            .collect::<Result<Vec<_>, _>>()?;

        let mut variables = BTreeMap::new();
        for variable in &read[own] {
            let name = &variable.name;
            let whole = Share::whole(element_count(&variable.ty));
            let reads = |&stage: &usize| {
                read[stage]
                    .binary_search_by_key(&name, |other| &other.name)
                    .is_ok()
            };
            let stages: Vec<usize> = (0..stages.len()).filter(reads).collect();
            let share = all[own].shares.get(name);
            if stages
                .iter()
                .any(|&stage| all[stage].shares.get(name) != share)
            {
                return Err(TypeError(format!(
                    "two stages would split `{name}` differently; leave it out of the plan"
                )));
            }
            let updates = |&stage: &usize| {
                read[stage]
                    .iter()
                    .any(|other| other.name == *name && other.update.is_some())
            };
            if stages.iter().any(updates) && !stages.iter().all(updates) {
                return Err(TypeError(format!(
                    "one stage changes `{name}` and another reads it; do without a pipeline"
                )));
            }
            variables.insert(
                name.clone(),
                Held {
                    is_split: share.is_some(),
                    share: share.cloned().unwrap_or(whole),
                    stages,
                },
            );
        }
        let passed = stages
            .get(own + 1)
            .map_or(0, |next| next.inputs().len() - common);
        // A buffer that is only written is just an output.
        for port in stages[own].outputs().iter().skip(passed) {
            if let Some(count) = stages[own].ty(port.value).count().as_size() {
                variables.entry(port.name.clone()).or_insert(Held {
                    share: Share::whole(count),
                    is_split: false,
                    stages: vec![own],
                });
            }
        }
        if mesh.size(Axis::Tensor) > 1 && all.iter().all(|stage| stage.shares.is_empty()) {
            return Err(TypeError(
                "the model has no linear layer or table that ranks could share; divide the data instead".into(),
            ));
        }
        Ok(Self {
            graph: all.swap_remove(own).graph,
            passed,
            variables,
        })
    }

    /// Of a weight; or, if it is `of_optimizer`, of what that keeps for each element of the weight.
    pub fn holding(&self, name: &str, of_optimizer: bool, mesh: &Mesh) -> Option<Holding> {
        let Held {
            share,
            is_split,
            stages,
        } = self.variables.get(name)?;
        let is_divided = of_optimizer && mesh.divides_optimizer;
        let is_first = (*is_split || mesh.place(Axis::Tensor) == 0)
            && (is_divided || mesh.place(Axis::Data) == 0)
            && stages[0] == mesh.place(Axis::Pipeline);
        let piece = || {
            share.narrowed(crate::buckets::piece(
                share.len(),
                mesh.place(Axis::Data),
                mesh.size(Axis::Data),
            ))
        };
        Some(Holding {
            share: if is_divided { piece() } else { share.clone() },
            is_first,
        })
    }
}

pub(crate) fn element_count(ty: &Type) -> usize {
    ty.count().as_size().expect("a weight has a fixed size")
}

/// `stage` with its inputs after the `common` ones coming from a rank.
fn receiving(stage: &Graph, common: usize, from: usize) -> Result<Graph, TypeError> {
    let builder = Builder::new();
    let inputs = stage.inputs().iter().enumerate().map(|(place, port)| {
        let name = port.name.clone();
        let ty = stage.ty(port.value).clone();
        if place < common {
            builder.input(name, ty)
        } else {
            builder.apply(
                Receive {
                    from,
                    channel: name,
                    ty,
                },
                &[],
            )
        }
    });
    let outputs = stage.inline(&builder, &inputs.collect::<Vec<_>>())?;
    for (port, output) in stage.outputs().iter().zip(outputs) {
        builder.output(port.name.clone(), output);
    }
    builder.finish()
}
