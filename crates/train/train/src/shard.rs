//! The part of a model that one rank holds: one tensor-parallel shard of one pipeline stage.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use schwann_compiler::{Sharded, TensorPlan, TensorShard, cut_stages, shard};
use schwann_ir::ops::Receive;
use schwann_ir::{Builder, Graph, Name, Type, TypeError, Variable};

use crate::{Mesh, MeshAxis};

/// One rank's shard of a model.
pub(crate) struct ModelShard {
    /// Takes the model's inputs, and receives its other operands from the previous stage.
    pub graph: Graph,
    /// How many of the graph's first outputs are activations for the next stage.
    pub sent_outputs: usize,
    /// The weights and buffers that the graph reads or writes.
    pub variables: BTreeMap<Name, VariableLayout>,
}

/// How the model-parallel ranks hold one of the model's variables.
#[derive(PartialEq)]
pub(crate) struct VariableLayout {
    /// The elements that this rank holds.
    pub share: TensorShard,
    /// Whether other tensor-parallel ranks hold the other elements.
    pub is_split: bool,
    /// The pipeline stages that read the variable. A tied weight has several.
    pub stages: Vec<usize>,
}

/// What one rank holds of a weight, or of the optimizer's state for a weight.
pub(crate) struct VariableShard {
    /// The elements that the rank holds.
    pub share: TensorShard,
    /// Whether the rank is the first of those that hold these elements. That rank saves them, and
    /// counts them in the gradient norm.
    pub is_primary: bool,
}

impl ModelShard {
    /// Cuts `model` into stages and shards those, for the rank that `mesh` belongs to.
    pub fn new(model: &Graph, mesh: &Mesh) -> Result<Self, TypeError> {
        let stages = cut_stages(model, mesh.size(MeshAxis::Pipeline))?;
        let own_stage = mesh.index(MeshAxis::Pipeline);
        let model_inputs = model.inputs().len();
        let stage_variables: Vec<Vec<Variable>> = stages.iter().map(Graph::variables).collect();

        // All stages are sharded, to check that they split tied weights alike.
        let plan = TensorPlan {
            tied: tied_weights(&stage_variables),
            ..mesh.plan.clone()
        };
        let pipeline = mesh.group(&[MeshAxis::Pipeline]);
        let mut sharded = Vec::new();
        for (index, stage) in stages.iter().enumerate() {
            let graph = match index {
                0 => stage.clone(),
                _ => with_receives(stage, model_inputs, pipeline.ranks[index - 1])?,
            };
            sharded.push(shard(&graph, &mesh.group(&[MeshAxis::Tensor]), &plan)?);
        }

        let mut variables = BTreeMap::new();
        for variable in &stage_variables[own_stage] {
            let layout = VariableLayout::new(variable, own_stage, &stage_variables, &sharded)?;
            variables.insert(variable.name.clone(), layout);
        }
        let sent_outputs = stages
            .get(own_stage + 1)
            .map_or(0, |next| next.inputs().len() - model_inputs);
        // The graph knows a buffer that it only writes as an output, and not as a variable.
        let stage = &stages[own_stage];
        for port in stage.outputs().iter().skip(sent_outputs) {
            if let Some(count) = stage.ty(port.value).count().as_size() {
                variables
                    .entry(port.name.clone())
                    .or_insert(VariableLayout {
                        share: TensorShard::whole(count),
                        is_split: false,
                        stages: vec![own_stage],
                    });
            }
        }
        if mesh.size(MeshAxis::Tensor) > 1 && sharded.iter().all(|stage| stage.shards.is_empty()) {
            return Err(TypeError(
                "the model has no linear layer or table that ranks could share; divide the data instead".into(),
            ));
        }
        Ok(Self {
            graph: sharded.swap_remove(own_stage).graph,
            sent_outputs,
            variables,
        })
    }

    /// What this rank holds of the weight or buffer `name`.
    pub fn weight_shard(&self, name: &str, mesh: &Mesh) -> Option<VariableShard> {
        let layout = self.variables.get(name)?;
        Some(VariableShard {
            share: layout.share.clone(),
            is_primary: layout.is_primary_in_replica(mesh) && mesh.index(MeshAxis::Data) == 0,
        })
    }

    /// What this rank holds of the reduced gradient and the moments of the parameter `name`.
    pub fn optimizer_shard(&self, name: &str, mesh: &Mesh) -> Option<VariableShard> {
        if !mesh.zero1 {
            return self.weight_shard(name, mesh);
        }
        let layout = self.variables.get(name)?;
        let range = zero1_range(
            layout.share.len(),
            mesh.index(MeshAxis::Data),
            mesh.size(MeshAxis::Data),
        );
        Some(VariableShard {
            share: layout.share.narrowed(range),
            is_primary: layout.is_primary_in_replica(mesh),
        })
    }
}

impl VariableLayout {
    /// The layout of a `variable` of `own_stage`. Fails if the stages that read it disagree.
    fn new(
        variable: &Variable,
        own_stage: usize,
        stage_variables: &[Vec<Variable>],
        sharded: &[Sharded],
    ) -> Result<Self, TypeError> {
        let name = &variable.name;
        let share = sharded[own_stage].shards.get(name);
        let mut stages = Vec::new();
        let mut updating_stages = 0;
        for (stage, variables) in stage_variables.iter().enumerate() {
            let Ok(found) = variables.binary_search_by_key(&name, |other| &other.name) else {
                continue;
            };
            if sharded[stage].shards.get(name) != share {
                return Err(TypeError(format!(
                    "two stages would split `{name}` differently; leave it out of the plan"
                )));
            }
            stages.push(stage);
            if variables[found].update.is_some() {
                updating_stages += 1;
            }
        }
        if updating_stages > 0 && updating_stages < stages.len() {
            return Err(TypeError(format!(
                "one stage changes `{name}` and another reads it; do without a pipeline"
            )));
        }
        Ok(Self {
            is_split: share.is_some(),
            share: share
                .cloned()
                .unwrap_or(TensorShard::whole(element_count(&variable.ty))),
            stages,
        })
    }

    /// Whether no earlier rank of this data-parallel replica holds the same elements.
    fn is_primary_in_replica(&self, mesh: &Mesh) -> bool {
        (self.is_split || mesh.index(MeshAxis::Tensor) == 0)
            && self.stages[0] == mesh.index(MeshAxis::Pipeline)
    }
}

/// Of `len` elements, the range that replica `index` of `count` updates under ZeRO-1.
pub(crate) fn zero1_range(len: usize, index: usize, count: usize) -> Range<usize> {
    len * index / count..len * (index + 1) / count
}

pub(crate) fn element_count(ty: &Type) -> usize {
    ty.count().as_size().expect("a weight has a fixed size")
}

/// The variables that more than one stage reads.
fn tied_weights(stage_variables: &[Vec<Variable>]) -> BTreeSet<Name> {
    let mut seen = BTreeSet::new();
    let mut tied = BTreeSet::new();
    for variable in stage_variables.iter().flatten() {
        if !seen.insert(&variable.name) {
            tied.insert(variable.name.clone());
        }
    }
    tied
}

/// `stage`, with each input after the first `model_inputs` replaced by a receive from rank `from`.
fn with_receives(stage: &Graph, model_inputs: usize, from: usize) -> Result<Graph, TypeError> {
    let builder = Builder::new();
    let mut inputs = Vec::new();
    for (index, port) in stage.inputs().iter().enumerate() {
        let name = port.name.clone();
        let ty = stage.ty(port.value).clone();
        if index < model_inputs {
            inputs.push(builder.input(name, ty));
        } else {
            inputs.push(builder.apply(
                Receive {
                    from,
                    channel: name,
                    ty,
                },
                &[],
            ));
        }
    }
    let outputs = stage.inline(&builder, &inputs)?;
    for (port, output) in stage.outputs().iter().zip(outputs) {
        builder.output(port.name.clone(), output);
    }
    builder.finish()
}
