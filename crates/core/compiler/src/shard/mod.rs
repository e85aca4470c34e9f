//! Splits a graph over ranks.
//!
//! [`shard`] implements tensor parallelism. `choice` finds the matmuls, embedding lookups and
//! losses at which work is divided, `layout` propagates their splits back to the weights, and
//! `emit` builds one rank's graph with the collectives between them. Whatever a split cannot
//! propagate through is replicated on every rank, so any graph gives the right result.
//! [`cut_stages`] divides the layers among the stages of a pipeline.

mod choice;
mod emit;
mod layout;
mod propagate;
mod split;
mod stages;
mod tensor_shard;

use std::collections::{BTreeMap, BTreeSet};

use choice::Chooser;
use emit::Emitter;
use schwann_ir::ops::Group;
use schwann_ir::{Builder, Graph, Name, Op, TypeError};
pub use stages::cut_stages;
pub use tensor_shard::TensorShard;

/// How the weight of a layer is split. The terms are Megatron's, where a weight's rows are its
/// inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Each rank computes some of the outputs.
    Column,
    /// Each rank reads some of the inputs, and the outputs are summed.
    Row,
    /// Each rank has some of the entries of a table, also where a layer uses that as its weight.
    Vocabulary,
}

impl Style {
    /// Every style.
    pub const ALL: [Self; 3] = [Self::Column, Self::Row, Self::Vocabulary];

    /// The name that users write.
    pub fn name(self) -> &'static str {
        match self {
            Self::Column => "column",
            Self::Row => "row",
            Self::Vocabulary => "vocabulary",
        }
    }

    fn use_case(self) -> &'static str {
        match self {
            Self::Column | Self::Row => "that is for the weight of a linear layer",
            Self::Vocabulary => {
                "that is for a table of embeddings, with an entry for each rank at least"
            }
        }
    }
}

/// What to split. By default every layer that gains from it.
#[derive(Clone, Debug, Default)]
pub struct TensorPlan {
    /// If given, only these weights are split, with what goes with them, such as their biases.
    pub styles: Option<BTreeMap<Name, Style>>,
    /// Sequence parallelism: whether the work between the split layers is divided by tokens.
    pub splits_tokens: bool,
    /// Weights that other graphs read too. They are split by their outputs or table rows, as those
    /// graphs will split them.
    pub tied: BTreeSet<Name>,
}

/// One rank's part of a graph.
pub struct Sharded {
    /// The rank's graph. Its inputs and outputs are whole, except for its state.
    pub graph: Graph,
    /// The weights of which the rank reads only a shard. They keep their names.
    pub shards: BTreeMap<Name, TensorShard>,
}

/// The part of `graph` for one rank of `group`. Regions stay whole.
pub fn shard(graph: &Graph, group: &Group, plan: &TensorPlan) -> Result<Sharded, TypeError> {
    if group.size() == 1 {
        return Ok(Sharded {
            graph: graph.clone(),
            shards: BTreeMap::new(),
        });
    }
    let builder = Builder::new();
    let state = graph.state();
    let (strategies, inputs) = layout::lay_out(
        graph,
        &Chooser::new(graph, plan, group.size())?,
        plan.splits_tokens,
    );
    let mut emitter = Emitter::new(graph, group, &builder, inputs);
    for (node, strategy) in graph.nodes().iter().zip(strategies) {
        emitter.node(node, strategy);
        builder
            .check()
            .map_err(|error| TypeError(format!("cannot split node `{}`: {error}", node.origin)))?;
    }
    for port in graph.outputs() {
        builder.output(
            port.name.clone(),
            emitter.output(port.value, state.iter().any(|own| own.name == port.name)),
        );
    }
    let shards = emitter.shards;
    let inner = graph
        .nodes()
        .iter()
        .flat_map(|node| node.op.regions())
        .flat_map(Graph::all_nodes);
    if let Some(name) = inner
        .filter_map(|node| {
            if let Op::Param(param) = &node.op {
                Some(&param.name)
            } else {
                None
            }
        })
        .find(|&name| shards.contains_key(name))
    {
        return Err(TypeError(format!(
            "cannot split `{name}`, which a branch or a loop reads too"
        )));
    }
    Ok(Sharded {
        graph: crate::passes::tidy(&builder.finish()?)?,
        shards,
    })
}
