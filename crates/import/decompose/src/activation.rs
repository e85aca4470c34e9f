//! Activation functions.

use schwann_ir::Expr;
use schwann_ir::ops::UnaryFn;

use crate::math::{is_positive, log1p};
use crate::scale;

/// ELU and its variants: `x` above zero, and else `alpha * (e^(rate * x) - 1)`.
pub fn exponential_linear(x: Expr<'_>, alpha: f64, rate: f64) -> Expr<'_> {
    is_positive(x).select(x, scale(scale(x, rate).unary(UnaryFn::Exp) - 1.0, alpha))
}

/// `x` times a ramp from -3 to 3.
pub fn hard_swish(x: Expr<'_>) -> Expr<'_> {
    x * ramp(x, 1.0 / 6.0, 0.5)
}

/// The hard sigmoid: `slope * x + offset`, clamped to [0, 1].
pub fn ramp(x: Expr<'_>, slope: f64, offset: f64) -> Expr<'_> {
    (x * slope + offset).max(x.scalar(0.0)).min(x.scalar(1.0))
}

/// `ln(1 + e^x)`, in a form that does not overflow.
pub fn softplus(x: Expr<'_>) -> Expr<'_> {
    x.max(x.scalar(0.0)) + log1p((-x.unary(UnaryFn::Abs)).unary(UnaryFn::Exp))
}
