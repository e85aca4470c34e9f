//! Propagates a split from the result of an operator to its operands.

use schwann_ir::ops::Sequences;
use schwann_ir::{Graph, Node, Op};

use super::split::{Parts, Split};
use crate::axes::sources;

/// The split of each operand that lets a rank compute its part of `node` alone, with `None` for an
/// operand that it needs whole. Returns `None` if the operator mixes the parts.
pub(super) fn operands_for(
    graph: &Graph,
    node: &Node,
    split: &Split,
) -> Option<Vec<Option<Split>>> {
    let axis = split.axis;
    let shape = &graph.ty(*node.results.first()?).shape;
    let operand = |index: usize| &graph.ty(node.operands[index]).shape;
    let only = |is_split: &dyn Fn(usize) -> bool| {
        (0..node.operands.len())
            .map(|index| is_split(index).then(|| split.clone()))
            .collect()
    };
    Some(match &node.op {
        Op::Reshape(_) if split.parts != Parts::Even => {
            vec![Some(split.reshaped(shape, operand(0))?)]
        }
        Op::Slice(slice) if slice.axis == axis && slice.step == 1 => {
            vec![Some(split.within(
                slice.start.as_size()?,
                slice.len.as_size()?,
                operand(0)[axis].as_size()?,
            )?)]
        }
        Op::Detach(_) => only(&|_| true),
        Op::Scatter(scatter) if scatter.axis != axis => only(&|index| index != 1),
        Op::Attention(attention)
            if attention.sequences != Sequences::Dense && axis + 2 < shape.len() =>
        {
            only(&|index| !(3..3 + attention.sequences.tables()).contains(&index))
        }
        Op::Dequantize(_) if axis + 1 < shape.len() => only(&|_| true),
        Op::Dequantize(_) => {
            let blocks = &operand(1)[axis];
            let lead = &shape[..axis];
            let by_block = split.reshaped(
                shape,
                &[lead, &[blocks.clone(), shape[axis].exact_div(blocks)?]].concat(),
            )?;
            vec![Some(Some(by_block).filter(|own| own.axis == axis)?); 3]
        }
        op if op.is_dynamic() => return None,
        _ => sources(graph, node, axis)?
            .into_iter()
            .map(|source| source.map(|axis| split.along(axis)))
            .collect(),
    })
}

/// For each value, whether it depends on a node for which `holds`, or, if `inputs_count`, on an
/// input.
pub(super) fn descendants(
    graph: &Graph,
    inputs_count: bool,
    holds: impl Fn(&Node) -> bool,
) -> Vec<bool> {
    let mut found = vec![inputs_count; graph.value_count()];
    for node in graph.nodes() {
        let own = holds(node) || node.operands.iter().any(|operand| found[operand.index()]);
        for result in node.results.iter() {
            found[result.index()] = own;
        }
    }
    found
}
