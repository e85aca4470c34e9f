//! Follows an axis through the operators that treat its entries separately.

use schwann_ir::ops::{Broadcast, Reshape, Sequences, Slice};
use schwann_ir::{Dim, Graph, Node, Op, Value};
use schwann_plan::surviving_axis;

/// For each operand of `node`, the axis whose entries map one to one to those of `axis` of the
/// result, with `None` for an operand that all entries share. Returns `None` if the operator mixes
/// the entries.
pub(crate) fn sources(graph: &Graph, node: &Node, axis: usize) -> Option<Vec<Option<usize>>> {
    let shape = &graph.ty(node.results[0]).shape;
    let operand = |index: usize| &graph.ty(node.operands[index]).shape;
    let is_last = axis + 1 == shape.len();
    let is_before_last = axis + 2 == shape.len();
    let in_all = || vec![Some(axis); node.operands.len()];
    let sources = match &node.op {
        op if op.is_elementwise() => in_all(),
        Op::Softmax(_) | Op::Hadamard(_) | Op::QuantizeRows(_) if !is_last => in_all(),
        Op::Norm(_) if !is_last => vec![Some(axis), None, None],
        Op::Reduce(reduce) if !reduce.axes.contains(&axis) => in_all(),
        Op::Slice(slice) if slice.axis != axis => in_all(),
        Op::Concat(concat) if concat.axis != axis => in_all(),
        Op::Pad(pad) if pad.before[axis].is(0) && pad.after[axis].is(0) => in_all(),
        Op::MatMul(_) => vec![
            (!is_last).then_some(axis),
            (!is_before_last).then_some(axis),
        ],
        Op::Attention(attention) if attention.sequences == Sequences::Dense && !is_last => {
            let mut sources = in_all();
            if is_before_last {
                if attention.causal {
                    return None;
                }
                sources[1..3].fill(None);
            }
            sources
        }
        Op::Transpose(transpose) => vec![Some(transpose.perm[axis])],
        Op::Reshape(_) => vec![Some(surviving_axis(shape, axis, operand(0))?)],
        Op::Broadcast(_) => {
            let own = axis.checked_sub(shape.len() - operand(0).len());
            vec![own.filter(|&own| !operand(0)[own].is(1) || shape[axis].is(1))]
        }
        Op::Gather(gather) => match axis.checked_sub(gather.axis) {
            None => vec![Some(axis), None],
            Some(own) if own < operand(1).len() => vec![None, Some(own)],
            Some(_) => vec![Some(axis + 1 - operand(1).len()), None],
        },
        _ => return None,
    };
    // Sizes that are equal only at run time still need checking then.
    let agrees = |(index, source): (usize, &Option<usize>)| {
        source.is_none_or(|own| operand(index)[own] == shape[axis])
    };
    sources.iter().enumerate().all(agrees).then_some(sources)
}

/// `op` for a result whose `axis` has `size`.
pub(crate) fn resized(mut op: Op, axis: usize, size: &Dim) -> Op {
    if let Op::Reshape(Reshape { shape }) | Op::Broadcast(Broadcast { shape }) = &mut op {
        shape[axis] = size.clone();
    }
    op
}

/// Whether all entries of `axis` of `value` are known to be the same.
pub(crate) fn repeats(graph: &Graph, value: Value, axis: usize) -> bool {
    let broadcast = graph
        .producer(value)
        .filter(|node| matches!(node.op, Op::Broadcast(_)));
    graph.ty(value).shape[axis].is(1)
        || broadcast.and_then(|node| sources(graph, node, axis)) == Some(vec![None])
}

/// The entries of its first operand that `node` takes, if it is a slice or looks up one constant
/// index.
pub(crate) fn as_slice(graph: &Graph, node: &Node) -> Option<Slice> {
    match &node.op {
        Op::Slice(slice) => Some(slice.clone()),
        Op::Gather(gather) if graph.ty(node.operands[1]).count().is(1) => {
            let size = &graph.ty(node.operands[0]).shape[gather.axis];
            let index = graph.scalar(node.operands[1])? as i64;
            let is_possible = size
                .as_const()
                .is_none_or(|size| (-size..size).contains(&index));
            let start = if index < 0 {
                size + &index.into()
            } else {
                index.into()
            };
            is_possible.then_some(Slice {
                axis: gather.axis,
                start,
                len: Dim::ONE,
                step: 1,
            })
        }
        _ => None,
    }
}
