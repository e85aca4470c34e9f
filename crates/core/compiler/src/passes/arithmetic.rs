//! Rules for elementwise operators.

use schwann_ir::ops::{BinaryFn, Compare, Comparison, UnaryFn};
use schwann_ir::{DType, Dim, Expr, Op};

use super::{as_scaled, settle};

/// Moves an elementwise operator before a broadcast, along the axes on which every operand is
/// repeated.
pub(super) fn compute_before_broadcast(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (op, operands) = expr.definition().filter(|(op, _)| op.is_elementwise())?;
    // Where sizes are known, a small broadcast has been folded into a constant.
    let sources: Vec<Expr> = operands
        .iter()
        .map(|x| x.as_scalar().map_or(x.unbroadcast(), |one| x.scalar(one)))
        .collect();
    let full = expr.shape();
    let shapes = sources
        .iter()
        .map(|source| source.shape())
        .collect::<Vec<_>>();
    let varies = |back: usize| {
        shapes
            .iter()
            .any(|shape| shape.iter().rev().nth(back).is_some_and(|size| !size.is(1)))
    };
    let size = |(axis, size): (usize, &Dim)| {
        if varies(full.len() - 1 - axis) {
            size.clone()
        } else {
            Dim::ONE
        }
    };
    let small: Vec<Dim> = full.iter().enumerate().map(size).collect();
    if small == full {
        return None;
    }
    let operands: Vec<Expr> = sources
        .iter()
        .map(|source| source.broadcast(&small))
        .collect();
    Some(settle(expr.builder().apply(op, &operands)).broadcast(&full))
}

/// Merges two multiplications by constants, and drops a multiplication by 1.
pub(super) fn merge_scales(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (outer, x) = as_scaled(expr)?;
    if outer == 1.0 {
        return Some(x);
    }
    // In a narrower type the product could overflow.
    let (inner, x) = as_scaled(x).filter(|_| expr.dtype() == DType::F32)?;
    // A later rounding would notice any change, so only exact scales merge. An activation's scale
    // is the exception: its recovery introduced it.
    let is_exact = [outer, inner]
        .iter()
        .all(|scale| scale.abs().log2().fract() == 0.0);
    let is_activation = matches!(x.definition(), Some((Op::Gelu(_) | Op::Swish(_), _)));
    let merges = ((outer * inner) as f32).is_normal() && (is_exact || is_activation);
    merges.then(|| x * (outer * inner))
}

/// Drops an addition of zero, which changes nothing but the sign of a zero.
pub(super) fn drop_zero(expr: Expr<'_>) -> Option<Expr<'_>> {
    let mut pairs = expr
        .as_either_order(BinaryFn::Add)
        .chain(expr.as_binary(BinaryFn::Sub));
    pairs
        .find(|[x, zero]| zero.as_scalar() == Some(0.0) && x.ty() == expr.ty())
        .map(|[x, _]| x)
}

/// The common powers are cheaper, and easier to recognize, as products and roots.
pub(super) fn expand_power(expr: Expr<'_>) -> Option<Expr<'_>> {
    let [x, exponent] = expr
        .as_binary(BinaryFn::Pow)
        .filter(|_| expr.dtype().is_float())?;
    match exponent.as_scalar()? {
        1.0 => Some(x),
        2.0 => Some(x * x),
        3.0 => Some(x * x * x),
        0.5 => Some(x.unary(UnaryFn::Sqrt)),
        -0.5 => Some(x.scalar(1.0) / x.unary(UnaryFn::Sqrt)),
        -1.0 => Some(x.scalar(1.0) / x),
        _ => None,
    }
}

/// Folds `0 <= position` to true. Exporters spell a mask's query axis so, which hides that the mask
/// is the same for all queries.
pub(super) fn count_from_zero(expr: Expr<'_>) -> Option<Expr<'_>> {
    fn is_position(x: Expr<'_>) -> bool {
        match x.definition() {
            Some((Op::Reshape(_) | Op::Broadcast(_), source)) => is_position(source[0]),
            definition => matches!(definition, Some((Op::Iota(_), _))),
        }
    }
    let (compare, [bound, x]) = expr.matches::<Compare, 2>()?;
    let holds =
        compare.comparison == Comparison::AtMost && bound.as_scalar()? <= 0.0 && is_position(x);
    holds.then(|| expr.scalar(1.0).broadcast(&expr.shape()))
}
