//! Control flow. An ONNX subgraph reads outer values by name; a region is closed, and takes them as operands.

use schwann_ir::ops::If;
use schwann_ir::{Builder, Expr, Graph, Op, Type};

use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::order;
use crate::proto::GraphProto;
use crate::scope::Scope;

pub fn branch<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let condition = node.input(0)?.reshape(&[]);
    let (then_branch, else_branch) = (node.graph("then_branch")?, node.graph("else_branch")?);
    ensure!(then_branch.input.is_empty() && else_branch.input.is_empty(), "a branch cannot have inputs");
    // The other branch is not even typed: exporters guard what would be invalid for these shapes with such an `If`.
    if let Some(constant) = condition.as_scalar() {
        let taken = if constant != 0.0 { then_branch } else { else_branch };
        return node.scope.clone().lower(taken).map_err(|error| error.to_string());
    }

    let captures = order::captures(node.proto).into_iter().map(|name| Ok((name, node.scope.get(name)?)));
    let captures = captures.collect::<Outcome<Vec<_>>>()?;
    let (if_true, if_false) = (region(node, then_branch, &captures)?, region(node, else_branch, &captures)?);
    let results = merged_types(node, &if_true, &if_false)?;
    let passed = captures.iter().map(|&(_, value)| value).filter(|&value| source(value).is_none());
    let operands: Vec<Expr> = std::iter::once(condition).chain(passed).collect();
    Ok(node.builder.apply_all(If { results, if_true, if_false }, &operands).into_vec())
}

/// The operator of a constant, a weight or sizes. A region repeats it, and so still knows the elements.
fn source(value: Expr<'_>) -> Option<Op> {
    value.definition().map(|(op, _)| op).filter(|op| matches!(op, Op::Const(_) | Op::Param(_) | Op::SizeValues(_)))
}

fn region(node: &Node<'_, '_>, graph: &GraphProto, captures: &[(&str, Expr<'_>)]) -> Outcome<Graph> {
    let builder = Builder::new();
    let mut scope = Scope::new(node.scope.shared, &builder);
    for &(name, outer) in captures {
        builder.set_origin(name);
        scope.define(name, source(outer).map_or_else(|| builder.input(name, outer.ty()), |op| builder.apply(op, &[])));
    }
    for (output, value) in graph.output.iter().zip(scope.lower(graph).map_err(|error| error.to_string())?) {
        builder.output(output.name.as_str(), value);
    }
    builder.finish().map_err(|error| error.0)
}

/// The types of the results, with a new symbol wherever the branches differ in size.
fn merged_types(node: &Node<'_, '_>, if_true: &Graph, if_false: &Graph) -> Outcome<Vec<Type>> {
    ensure!(if_true.outputs().len() == if_false.outputs().len(), "the branches differ in their number of outputs");
    let merge = |output: usize| {
        let [a, b] = [if_true, if_false].map(|region| region.ty(region.outputs()[output].value));
        ensure!(a.dtype == b.dtype, "one branch gives {a} and the other {b}");
        ensure!(a.rank() == b.rank(), "branches that differ in rank, as {a} and {b} do, are not supported yet");
        let size = |axis: usize| {
            if a.shape[axis] == b.shape[axis] { a.shape[axis].clone() } else { node.fresh_size(output, axis) }
        };
        Ok(a.with_shape((0..a.rank()).map(size)))
    };
    (0..if_true.outputs().len()).map(merge).collect()
}
