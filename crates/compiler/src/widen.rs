//! Lets the `f32` kernels do the arithmetic of 16-bit floats.

use schwann_ir::{DType, Expr, Graph, Op};

/// `graph` with each computation on 16-bit floats done in `f32`, and rounded afterwards as its type demands.
/// The casts fuse with their neighbours, and those of weights are hoisted.
pub(crate) fn widen(graph: &Graph) -> Graph {
    graph.rewrite(&|expr| widened(expr).unwrap_or(expr)).expect("casts keep a graph well typed")
}

fn widened(expr: Expr<'_>) -> Option<Expr<'_>> {
    let is_half = |x: Expr| matches!(x.dtype(), DType::F16 | DType::BF16);
    let (op, operands) = expr.definition().filter(|(_, operands)| operands.iter().copied().any(is_half))?;
    let computes = match op {
        Op::Cast(_) => false,
        Op::MatMul(_) | Op::Conv(_) | Op::Reduce(_) | Op::Cumulate(_) | Op::ArgSort(_) => true,
        Op::Softmax(_) | Op::Norm(_) | Op::Attention(_) => true,
        _ => op.is_elementwise(),
    };
    // Beneath the broadcast, so that a scalar stays one and a weight is widened once.
    let wide =
        operands.iter().map(|&x| if is_half(x) { x.unbroadcast().cast(DType::F32).broadcast(&x.shape()) } else { x });
    computes.then(|| expr.builder().apply(op, &wide.collect::<Vec<_>>()).cast(expr.dtype()))
}
