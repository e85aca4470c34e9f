//! Lets `f32` kernels do the arithmetic of 16-bit floats, and the pooling of narrow integers.
//!
//! A result that goes straight into more arithmetic is not rounded on the way, which is both faster
//! and more accurate. A cast that the model asks for always rounds, and whatever makes a decision
//! sees rounded values.

use schwann_ir::ops::{Cast, HalfFloats, Reduce, Reduction};
use schwann_ir::{DType, Expr, Graph, Op};

use crate::Backend;

/// `graph` with `f32` arithmetic for the 16-bit floats that `backend` does not compute in. The
/// casts fuse with their neighbours, and those of weights are hoisted.
pub(crate) fn widen(graph: &Graph, backend: &dyn Backend) -> Graph {
    let mut narrow = vec![DType::F16, DType::BF16];
    narrow.retain(|&dtype| backend.activation_dtype(dtype) == DType::F32);
    let widened = graph.rewrite(&|expr| {
        pinned(expr, &narrow)
            .or_else(|| widened(expr, &narrow))
            .or_else(|| pooled(expr))
            .unwrap_or(expr)
    });
    widened
        .and_then(|graph| graph.rewrite(&|expr| unpinned(expr, &narrow).unwrap_or(expr)))
        .expect("casts keep a graph well typed")
}

/// The maximum or minimum of narrow integers, computed in `f32`.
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

/// What was cast to give `x`, if that has type `dtype`.
fn cast_from(x: Expr<'_>, dtype: DType) -> Option<Expr<'_>> {
    x.matches::<Cast, 1>()
        .map(|(_, [source])| source)
        .filter(|source| source.dtype() == dtype)
}

/// Repeats a rounding of the model's own, so that it still happens when [`widened`] looks through
/// the last cast.
fn pinned<'g>(expr: Expr<'g>, narrow: &[DType]) -> Option<Expr<'g>> {
    (narrow.contains(&expr.dtype()) && cast_from(expr, DType::F32).is_some())
        .then(|| expr.cast(DType::F32).cast(expr.dtype()))
}

/// Removes a repeated rounding that [`pinned`] has left.
fn unpinned<'g>(expr: Expr<'g>, narrow: &[DType]) -> Option<Expr<'g>> {
    let wide = cast_from(expr, DType::F32).filter(|_| narrow.contains(&expr.dtype()))?;
    cast_from(wide, expr.dtype())
}

/// `expr` computed in `f32`, if it does arithmetic on one of the `narrow` types.
fn widened<'g>(expr: Expr<'g>, narrow: &[DType]) -> Option<Expr<'g>> {
    let is_narrow = |x: Expr| narrow.contains(&x.dtype());
    let (op, mut operands) = expr.definition()?;
    let half_floats = op.half_floats();
    // Attention in `f32` reads a narrow KV cache as it is.
    let reads_narrow_cache = matches!(op, Op::Attention(_)) && !is_narrow(expr);
    if half_floats == HalfFloats::Moves
        || reads_narrow_cache
        || !operands.iter().copied().any(is_narrow)
    {
        return None;
    }
    for x in operands.iter_mut().filter(|x| is_narrow(**x)) {
        // Beneath the broadcast, so that a scalar stays one and a weight is widened once.
        let distinct = x.unbroadcast();
        let wide = match cast_from(distinct, DType::F32) {
            Some(unrounded) if half_floats == HalfFloats::Computes => unrounded,
            _ => distinct.cast(DType::F32),
        };
        *x = wide.broadcast(&x.shape());
    }
    Some(expr.builder().apply(op, &operands).cast(expr.dtype()))
}
