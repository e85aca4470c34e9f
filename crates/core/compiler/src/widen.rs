//! Lets the `f32` kernels do the arithmetic of 16-bit floats, and the pooling of narrow integers.
//!
//! A result that goes straight into more arithmetic is not rounded on the way, which is both faster
//! and more accurate. A cast that the model asks for always rounds, and whatever makes a decision
//! sees rounded values.

use schwann_ir::ops::{Cast, Reduce, Reduction, UnaryFn};
use schwann_ir::{DType, Expr, Graph, Op};

/// `graph` with each computation on 16-bit floats done in `f32`. The casts fuse with their
/// neighbours, and those of weights are hoisted.
pub(crate) fn widen(graph: &Graph) -> Graph {
    let widened = graph.rewrite(&|expr| {
        pinned(expr)
            .or_else(|| widened(expr))
            .or_else(|| pooled(expr))
            .unwrap_or(expr)
    });
    widened
        .and_then(|graph| graph.rewrite(&|expr| unpinned(expr).unwrap_or(expr)))
        .expect("casts keep a graph well typed")
}

fn pooled(expr: Expr<'_>) -> Option<Expr<'_>> {
    /// Beneath the windows, so that nothing is converted twice.
    fn wide(x: Expr<'_>) -> Expr<'_> {
        match x.definition() {
            Some((op @ Op::Windows(_), source)) => x.builder().apply(op, &[wide(source[0])]),
            _ => x.cast(DType::F32),
        }
    }
    let (reduce, [x]) = expr.matches::<Reduce, 1>()?;
    let picks = matches!(reduce.reduction, Reduction::Max | Reduction::Min);
    let is_narrow = matches!(x.dtype(), DType::U8 | DType::I8 | DType::I16);
    (picks && is_narrow).then(|| x.builder().apply(reduce, &[wide(x)]).cast(x.dtype()))
}

fn is_half(x: Expr<'_>) -> bool {
    matches!(x.dtype(), DType::F16 | DType::BF16)
}

/// What was cast to give `x`, if that has type `dtype`.
fn cast_from(x: Expr<'_>, dtype: DType) -> Option<Expr<'_>> {
    x.matches::<Cast, 1>()
        .map(|(_, [source])| source)
        .filter(|source| source.dtype() == dtype)
}

/// Repeats a rounding of the model's own, so that it still happens when [`widened`] looks through
/// the last cast.
fn pinned(expr: Expr<'_>) -> Option<Expr<'_>> {
    (is_half(expr) && cast_from(expr, DType::F32).is_some())
        .then(|| expr.cast(DType::F32).cast(expr.dtype()))
}

fn unpinned(expr: Expr<'_>) -> Option<Expr<'_>> {
    cast_from(
        cast_from(expr, DType::F32).filter(|_| is_half(expr))?,
        expr.dtype(),
    )
}

fn widened(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (op, operands) = expr
        .definition()
        .filter(|(_, operands)| operands.iter().copied().any(is_half))?;
    let decides = match &op {
        Op::Cast(_) => return None,
        Op::Compare(_) | Op::ArgSort(_) => true,
        Op::Unary(unary) => matches!(
            unary.function,
            UnaryFn::Floor | UnaryFn::Ceil | UnaryFn::Round
        ),
        Op::MatMul(_) | Op::Conv(_) | Op::Reduce(_) | Op::Scan(_) => false,
        Op::Attention(_) if !is_half(expr) => return None,
        Op::Softmax(_) | Op::Norm(_) | Op::Attention(_) => false,
        Op::AllReduce(_) | Op::ReduceScatter(_) => false,
        Op::CrossEntropy(_) | Op::NormBackward(_) | Op::AttentionBackward(_) => false,
        _ if op.is_elementwise() => false,
        _ => return None,
    };
    // Beneath the broadcast, so that a scalar stays one and a weight is widened once.
    let wide = operands.iter().map(|&x| {
        let narrow = x.unbroadcast();
        let unrounded = || cast_from(narrow, DType::F32).filter(|_| !decides);
        if is_half(x) {
            unrounded()
                .unwrap_or_else(|| narrow.cast(DType::F32))
                .broadcast(&x.shape())
        } else {
            x
        }
    });
    Some(
        expr.builder()
            .apply(op, &wide.collect::<Vec<_>>())
            .cast(expr.dtype()),
    )
}
