//! Splits a graph over ranks.
//!
//! [`shard`] divides each layer among the ranks of a group: `choice` finds the products, lookups
//! and losses at which work is divided, `layout` carries their splits back to the weights, and
//! `emit` builds one rank's graph with the collectives between them. Whatever a split cannot get
//! through is computed whole on every rank, so any graph gives the right result. [`cut_stages`]
//! divides the layers among the stages of a pipeline.

mod choice;
mod emit;
mod layout;
mod passage;
mod share;
mod split;
mod stages;

use std::collections::{BTreeMap, BTreeSet};

use choice::Chooser;
use emit::Emitter;
use schwann_ir::ops::Group;
use schwann_ir::{Builder, Graph, Name, Op, TypeError};
pub use share::Share;
pub use stages::cut_stages;

/// How the weight of a layer is split. The words are Megatron's, which have the inputs in the rows.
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
    /// If given, only these weights and what goes with them, such as their biases.
    pub styles: Option<BTreeMap<Name, Style>>,
    /// Whether the work between those layers is divided by tokens: sequence parallelism.
    pub splits_tokens: bool,
    /// Weights that other graphs read too. They are split by their outputs or entries, as the
    /// others will split them.
    pub tied: BTreeSet<Name>,
}

/// One rank's part of a graph.
pub struct Sharded {
    /// It takes and gives whole values, except for its state.
    pub graph: Graph,
    /// The weights of which it reads only a part, under the same name.
    pub shares: BTreeMap<Name, Share>,
}

/// The part of `graph` for one rank of `group`. Regions stay whole.
pub fn shard(graph: &Graph, group: &Group, plan: &TensorPlan) -> Result<Sharded, TypeError> {
    if group.size() == 1 {
        return Ok(Sharded {
            graph: graph.clone(),
            shares: BTreeMap::new(),
        });
    }
    let builder = Builder::new();
    let state = graph.state();
    let (ways, inputs) = layout::lay_out(
        graph,
        &Chooser::new(graph, plan, group.size())?,
        plan.splits_tokens,
    );
    let mut emitter = Emitter::new(graph, group, &builder, inputs);
    for (node, way) in graph.nodes().iter().zip(ways) {
        emitter.node(node, way);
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
    let shares = emitter.shares;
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
        .find(|&name| shares.contains_key(name))
    {
        return Err(TypeError(format!(
            "cannot split `{name}`, which a branch or a loop reads too"
        )));
    }
    Ok(Sharded {
        graph: crate::passes::tidy(&builder.finish()?)?,
        shares,
    })
}
