//! Finds the weights that tolerate quantization, and which of their axes is the K of a matmul.

use std::collections::{BTreeMap, BTreeSet};

use schwann_ir::ops::BinaryFn;
use schwann_ir::{Graph, Name, Node, Op, Value};

use crate::Layer;
use crate::axes::sources;
use crate::precision::weight_behind;

/// How the graph uses a weight. Of several uses, the one that sorts last counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Use {
    /// K runs along its first axes; the axes from `first` on index the outputs.
    Columns { first: usize },
    /// K runs along its last axes.
    Rows,
    /// Its rows are looked up, as embeddings.
    Table,
}

impl Use {
    /// Whether the sums run down the weight's columns.
    pub fn is_by_columns(self) -> bool {
        matches!(self, Self::Columns { .. })
    }

    /// The number of sums and their length, for a weight of this `shape`.
    pub fn matrix(self, shape: &[usize]) -> (usize, usize) {
        let count = |sizes: &[usize]| sizes.iter().product();
        match self {
            Self::Columns { first } => (count(&shape[first..]), count(&shape[..first])),
            Self::Rows | Self::Table => (shape[0], count(&shape[1..])),
        }
    }
}

pub(super) fn find_uses(graph: &Graph, uses: &mut BTreeMap<Name, Use>) {
    let is_summed = summed_values(graph);
    // A small error in a router's scores would choose other experts.
    let has_experts = graph
        .nodes()
        .iter()
        .any(|node| matches!(node.op, Op::GroupedMatMul(_)));
    let sorts = graph
        .nodes()
        .iter()
        .filter(|node| has_experts && matches!(node.op, Op::ArgSort(_)));
    let router_scores: BTreeSet<Value> = sorts.map(|node| node.operands[0]).collect();
    for node in graph.nodes() {
        for region in node.op.regions() {
            find_uses(region, uses);
        }
        let found = match &node.op {
            Op::Gather(gather) if gather.axis == 0 && is_summed[node.results[0].index()] => {
                let table = weight_behind(graph, node.operands[0]);
                table
                    .filter(|name| axis_in(graph, node.operands[0], 0, name) == Some((0, 2)))
                    .map(|name| (name.clone(), Use::Table))
            }
            _ => Layer::of(graph, node)
                .filter(|layer| layer.is_weighted && !router_scores.contains(&node.results[0]))
                .and_then(|layer| {
                    let used = use_in_layer(graph, node, &layer.name)?;
                    Some((layer.name, used))
                }),
        };
        if let Some((name, used)) = found {
            uses.entry(name)
                .and_modify(|earlier| *earlier = used.max(*earlier))
                .or_insert(used);
        }
    }
}

fn use_in_layer(graph: &Graph, layer: &Node, weight: &Name) -> Option<Use> {
    if let Op::Conv(_) = layer.op {
        return Some(Use::Rows);
    }
    let is_right = weight_behind(graph, layer.operands[1]) == Some(weight);
    let operand = layer.operands[usize::from(is_right)];
    let last = graph.ty(layer.results[0]).rank() - 1;
    let [k_axis, other] = if is_right {
        [last - 1, last]
    } else {
        [last, last - 1]
    }
    .map(|axis| axis_in(graph, operand, axis, weight));
    match (k_axis, other) {
        (Some((axis, rank)), _) if axis + 1 < rank => Some(Use::Columns { first: axis + 1 }),
        (None, Some((first @ 1.., rank))) if first + 1 == rank => Some(Use::Columns { first }),
        (None, None) => None,
        _ => Some(Use::Rows),
    }
}

/// The axis of `weight` that becomes `axis` of `value`, and the rank of `weight`.
fn axis_in(
    graph: &Graph,
    mut value: Value,
    mut axis: usize,
    weight: &Name,
) -> Option<(usize, usize)> {
    loop {
        let node = graph.producer(value)?;
        if let Op::Param(param) = &node.op {
            return Some((axis, param.ty.rank()));
        }
        let operand = node
            .operands
            .iter()
            .position(|&operand| weight_behind(graph, operand) == Some(weight))?;
        value = node.operands[operand];
        axis = sources(graph, node, axis)?[operand]?;
    }
}

/// For each value, whether it goes linearly into some sum. Positions, angles and indices do not.
fn summed_values(graph: &Graph) -> Vec<bool> {
    let mut is_summed = vec![false; graph.value_count()];
    for node in graph.nodes().iter().rev() {
        let passes_on = match &node.op {
            Op::Binary(binary) => matches!(
                binary.function,
                BinaryFn::Add | BinaryFn::Sub | BinaryFn::Mul
            ),
            Op::Cast(cast) => cast.to.is_float(),
            op => matches!(
                op,
                Op::Reshape(_)
                    | Op::Transpose(_)
                    | Op::Broadcast(_)
                    | Op::Slice(_)
                    | Op::Concat(_)
                    | Op::Pad(_)
            ),
        };
        let sums = matches!(
            node.op,
            Op::MatMul(_) | Op::GroupedMatMul(_) | Op::Conv(_) | Op::Norm(_) | Op::Reduce(_)
        );
        if sums || passes_on && is_summed[node.results[0].index()] {
            for operand in node.operands.iter() {
                is_summed[operand.index()] = true;
            }
        }
    }
    is_summed
}
