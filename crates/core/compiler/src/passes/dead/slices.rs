//! Moves slices towards the inputs. A classifier that reads one token then computes its last layer
//! for that one.

use std::collections::HashSet;

use schwann_ir::ops::Slice;
use schwann_ir::{Builder, Dim, Expr, Graph, Node, Op, TypeError};

use super::{Copies, Demand, demands};
use crate::axes::{as_slice, resized, sources};

/// `graph` with its slices moved up, or `None` if no slice gets past a matmul, an attention or a
/// lookup.
pub(crate) fn move_up(graph: &Graph) -> Result<Option<Graph>, TypeError> {
    // A size that depends on data may not be known yet further up.
    let known: HashSet<_> = graph
        .inputs()
        .iter()
        .flat_map(|port| &graph.ty(port.value).shape)
        .flat_map(Dim::symbols)
        .collect();
    let can_move = |slice: &Slice| {
        [&slice.start, &slice.len]
            .into_iter()
            .flat_map(Dim::symbols)
            .all(|s| known.contains(s))
    };
    let demands = demands(graph, |node, needed| {
        needed
            .and_then(|slice| propagate(graph, node, slice))
            .unwrap_or_else(|| {
                let mut demand = Demand::whole(node);
                if let Some(slice) = as_slice(graph, node).filter(can_move) {
                    demand.operands[0] = Some(slice);
                }
                demand
            })
    });

    // Above anything else a slice would save little, and could separate a convolution from its
    // epilogue.
    let mut is_sliced = vec![false; graph.value_count()];
    for (node, _) in graph
        .nodes()
        .iter()
        .zip(&demands)
        .filter(|(_, demand)| demand.result.is_some())
    {
        let pays = matches!(node.op, Op::MatMul(_) | Op::Attention(_) | Op::Gather(_));
        is_sliced[node.results[0].index()] = pays
            || node
                .operands
                .iter()
                .any(|operand| is_sliced[operand.index()]);
    }
    if !is_sliced.contains(&true) {
        return Ok(None);
    }

    let builder = Builder::new();
    let mut copies = Copies::of_inputs(graph, &builder);
    for (node, demand) in graph.nodes().iter().zip(demands) {
        builder.set_origin(node.origin.clone());
        let operands: Vec<(Expr, Option<Slice>)> = node
            .operands
            .iter()
            .map(|&operand| copies.get(operand))
            .collect();
        if let Some(slice) = demand.result.filter(|_| is_sliced[node.results[0].index()]) {
            let parts = operands
                .into_iter()
                .zip(demand.operands)
                .map(|operand| match operand {
                    ((whole, None), Some(slice)) => take(whole, slice),
                    ((x, _), _) => x,
                });
            let op = resized(node.op.clone(), slice.axis, &slice.len);
            copies.define(
                node,
                builder.apply(op, &parts.collect::<Vec<_>>()),
                Some(slice),
            );
        } else if let Some(&(part, Some(_))) = operands.first() {
            copies.define(node, part.reshape(&graph.ty(node.results[0]).shape), None);
        } else {
            copies.keep(
                node,
                &operands
                    .into_iter()
                    .map(|(whole, _)| whole)
                    .collect::<Vec<_>>(),
            )?;
        }
    }
    copies.add_outputs(graph);
    builder.finish().map(Some)
}

fn propagate(graph: &Graph, node: &Node, slice: Slice) -> Option<Demand<Slice>> {
    let along = |source: Option<usize>| {
        source.map(|axis| Slice {
            axis,
            ..slice.clone()
        })
    };
    Some(Demand {
        operands: sources(graph, node, slice.axis)?
            .into_iter()
            .map(along)
            .collect(),
        result: Some(slice),
    })
}

/// The slice of `x`, beneath its broadcast, so that a scalar or a weight is still seen to be one.
fn take(x: Expr<'_>, slice: Slice) -> Expr<'_> {
    let source = x.unbroadcast();
    let mut shape = x.shape();
    let size = std::mem::replace(&mut shape[slice.axis], slice.len.clone());
    match slice.axis.checked_sub(x.rank() - source.rank()) {
        Some(axis) if source.dim(axis) == size => x
            .builder()
            .apply(Slice { axis, ..slice }, &[source])
            .broadcast(&shape),
        Some(axis) if !source.dim(axis).is(1) => x.builder().apply(slice, &[x]),
        _ => source.broadcast(&shape),
    }
}
