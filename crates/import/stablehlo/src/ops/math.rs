//! Arithmetic that has no primitive of its own.

use std::f64::consts::FRAC_2_SQRT_PI;

use schwann_decompose::math::sign as float_sign;
use schwann_decompose::norm::normalize_channels;
use schwann_decompose::widen;
use schwann_ir::ops::{Binary, BinaryFn, Comparison, UnaryFn};
use schwann_ir::{DType, Expr};

use crate::error::{Outcome, ensure};
use crate::node::Node;

pub fn is_below(x: Expr<'_>, bound: f64) -> Expr<'_> {
    x.compare(Comparison::Less, x.scalar(bound))
}

pub fn is_equal(x: Expr<'_>, value: f64) -> Expr<'_> {
    x.compare(Comparison::Equal, x.scalar(value))
}

/// `function` of operands that must have one shape.
pub fn binary<'g>(function: BinaryFn, [a, b]: [Expr<'g>; 2]) -> Expr<'g> {
    let function = match (function, a.dtype()) {
        (BinaryFn::Add, DType::Bool) => BinaryFn::Or,
        (BinaryFn::Mul, DType::Bool) => BinaryFn::And,
        // JAX puts this after the maximum of a softmax.
        (BinaryFn::Max, _) if a.as_scalar() == Some(f64::NEG_INFINITY) && a.ty() == b.ty() => {
            return b;
        }
        _ => function,
    };
    a.builder().apply(Binary { function }, &[a, b])
}

/// The sign. For integers it is a clamp, which folds for sizes.
pub fn sign(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_float() {
        float_sign(x)
    } else {
        x.max(x.scalar(-1.0)).min(x.scalar(1.0))
    }
}

pub fn cbrt(x: Expr<'_>) -> Expr<'_> {
    sign(x)
        * x.unary(UnaryFn::Abs)
            .binary(BinaryFn::Pow, x.scalar(1.0 / 3.0))
}

pub fn round_away(x: Expr<'_>) -> Expr<'_> {
    let even = x.unary(UnaryFn::Round);
    is_equal((x - even).unary(UnaryFn::Abs), 0.5).select(x + sign(x) * 0.5, even)
}

fn is_small(x: Expr<'_>, bound: f64) -> Expr<'_> {
    is_below(x.unary(UnaryFn::Abs), bound)
}

/// In the tails `1 - erf(x)` has no digits left, and Laplace's continued fraction takes over.
pub fn erfc(x: Expr<'_>) -> Expr<'_> {
    let magnitude = x.unary(UnaryFn::Abs);
    let terms = if x.dtype() == DType::F64 { 60 } else { 16 };
    let fraction = (1..=terms).rev().fold(magnitude, |rest, term| {
        magnitude + x.scalar(f64::from(term) / 2.0) / rest
    });
    let tail = (-(x * x)).unary(UnaryFn::Exp) * (FRAC_2_SQRT_PI / 2.0) / fraction;
    let outer = is_below(x, 0.0).select(x.scalar(2.0) - tail, tail);
    is_small(x, 2.0).select(x.scalar(1.0) - x.unary(UnaryFn::Erf), outer)
}

pub fn atan2<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let operands: [Expr; 2] = node.exactly()?;
    ensure!(
        operands[0].dtype().is_float(),
        "expected floats, found {}",
        operands[0].ty()
    );
    let [y, x] = operands.map(widen);
    Ok(schwann_decompose::math::atan2(y, x).cast(operands[0].dtype()))
}

pub fn batch_norm<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, gain, bias, mean, variance] = node.exactly()?;
    let epsilon: f64 = node
        .text("epsilon")?
        .parse()
        .map_err(|_| "`epsilon` must be a number")?;
    let axis = node.axis("feature_index", x.rank())?;
    Ok(
        normalize_channels(x.move_axis(axis, 1), [gain, bias, mean, variance], epsilon)
            .move_axis(1, axis),
    )
}
