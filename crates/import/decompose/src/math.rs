//! Elementwise functions.

use std::f64::consts::{FRAC_PI_2, LN_2, PI};

use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};
use schwann_ir::{DType, Expr, Tensor};

/// Whether `x` is below zero.
pub fn is_negative(x: Expr<'_>) -> Expr<'_> {
    x.compare(Comparison::Less, x.scalar(0.0))
}

/// Whether `x` is above zero.
pub fn is_positive(x: Expr<'_>) -> Expr<'_> {
    x.scalar(0.0).compare(Comparison::Less, x)
}

/// The sign, as 1 or -1. Zero and NaN stay as they are.
pub fn sign(x: Expr<'_>) -> Expr<'_> {
    is_positive(x).select(x.scalar(1.0), is_negative(x).select(x.scalar(-1.0), x))
}

/// An integer or a boolean with all bits flipped.
pub fn bitwise_not(x: Expr<'_>) -> Expr<'_> {
    if x.dtype() == DType::Bool {
        return x.unary(UnaryFn::Not);
    }
    x.binary(
        BinaryFn::Xor,
        x.builder()
            .constant(Tensor::from_ints(x.dtype(), &[], [-1])),
    )
}

/// `1 / x`.
pub fn reciprocal(x: Expr<'_>) -> Expr<'_> {
    x.scalar(1.0) / x
}

/// `1 / sqrt(x)`.
pub fn rsqrt(x: Expr<'_>) -> Expr<'_> {
    reciprocal(x.unary(UnaryFn::Sqrt))
}

/// The angle of the point `(x, y)`.
pub fn atan2<'g>(y: Expr<'g>, x: Expr<'g>) -> Expr<'g> {
    // Of a zero, only the reciprocal shows the sign.
    let has_sign =
        |value: Expr<'g>| is_negative(value).binary(BinaryFn::Or, is_negative(reciprocal(value)));
    let unit = |value: Expr<'g>| has_sign(value).select(x.scalar(-1.0), x.scalar(1.0));
    let rise = y.unary(UnaryFn::Abs);
    let run = x.unary(UnaryFn::Abs);
    // The smaller is divided by the larger, so that the gradient is finite on the axes too.
    let is_steep = run.compare(Comparison::Less, rise);
    let quotient = is_steep.select(x, y) / is_steep.select(y, x);
    // Two zeros or two infinities have no quotient.
    let limit = y
        .compare(Comparison::Equal, y.scalar(0.0))
        .select(y, unit(y) * unit(x));
    let is_undefined = quotient
        .is_nan()
        .binary(BinaryFn::And, rise.compare(Comparison::Equal, run));
    let near = is_undefined.select(limit, quotient).unary(UnaryFn::Atan);
    is_steep.select(
        unit(y) * FRAC_PI_2 - near,
        has_sign(x).select(near + unit(y) * PI, near),
    )
}

/// `ln(1 + x)`, accurate near 0: the second term undoes the rounding of the sum.
pub fn log1p(x: Expr<'_>) -> Expr<'_> {
    let sum = x + 1.0;
    let rounded = x + 1.0 - 1.0;
    let log = sum.unary(UnaryFn::Log);
    rounded
        .compare(Comparison::Equal, x)
        .select(log, log - (rounded - x) / sum)
}

/// The logarithm to `base`, exact at its powers. Only what is left of `x` beside the nearest power
/// goes through `ln`.
pub fn logarithm(x: Expr<'_>, base: f64) -> Expr<'_> {
    let inexact = |x| Expr::unary(x, UnaryFn::Log) / base.ln();
    // The power itself must be finite and precise. One of 2 is exact even if it is subnormal.
    let [tiniest, least_normal, largest] = match x.dtype() {
        DType::F64 => [-1074.0, -1022.0, 1023.0],
        _ => [-149.0, -126.0, 127.0],
    };
    let least = if base == 2.0 { tiniest } else { least_normal };
    let [lowest, highest] =
        [least, largest].map(|exponent: f64| x.scalar((exponent / base.log2()).trunc()));
    let nearest = inexact(x).unary(UnaryFn::Round);
    let whole = is_positive(x).select(nearest.max(lowest).min(highest), x.scalar(0.0));
    whole + inexact(x / x.scalar(base).binary(BinaryFn::Pow, whole))
}

/// `e^x - 1`, in a form that does not cancel near 0.
pub fn expm1(x: Expr<'_>) -> Expr<'_> {
    (x * 0.5).unary(UnaryFn::Tanh) * (x.unary(UnaryFn::Exp) + 1.0)
}

/// The hyperbolic cosine. It halves inside the exponential, which would otherwise overflow before
/// the result does.
pub fn cosh(x: Expr<'_>) -> Expr<'_> {
    let half_power = (super::widen(x.unary(UnaryFn::Abs)) - LN_2).unary(UnaryFn::Exp);
    (half_power + half_power.scalar(0.25) / half_power).cast(x.dtype())
}

/// The hyperbolic sine, in a form that does not cancel near 0.
pub fn sinh(x: Expr<'_>) -> Expr<'_> {
    x.unary(UnaryFn::Tanh) * cosh(x)
}

/// The inverse hyperbolic cosine.
pub fn acosh(x: Expr<'_>) -> Expr<'_> {
    log1p(x - 1.0 + (x - 1.0).unary(UnaryFn::Sqrt) * (x + 1.0).unary(UnaryFn::Sqrt))
}

/// `ln(a + sqrt(a² + 1))` for `a = |x|`, rearranged so that it neither cancels near 0 nor squares a
/// large number.
pub fn asinh(x: Expr<'_>) -> Expr<'_> {
    // With `sign` and `abs`, the slope at 0 would be lost.
    let one = x.scalar(1.0);
    let unit = is_negative(x).select(x.scalar(-1.0), x.scalar(1.0));
    let magnitude = x * unit;
    let is_small = magnitude.compare(Comparison::Less, one);
    let rise = is_small.select(magnitude, one);
    let run = is_small.select(one, reciprocal(magnitude));
    unit * log1p(
        magnitude + magnitude * (rise / (run + (rise * rise + run * run).unary(UnaryFn::Sqrt))),
    )
}

/// The inverse hyperbolic tangent.
pub fn atanh(x: Expr<'_>) -> Expr<'_> {
    (log1p(x) - log1p(-x)) * 0.5
}

/// The remainder of a division that rounds down, which has the sign of the divisor.
pub fn floored_remainder<'g>(dividend: Expr<'g>, divisor: Expr<'g>) -> Expr<'g> {
    let remainder = dividend.binary(BinaryFn::Rem, divisor);
    let is_exact = remainder.compare(Comparison::Equal, remainder.scalar(0.0));
    let signs_agree = is_negative(remainder).compare(Comparison::Equal, is_negative(divisor));
    is_exact
        .binary(BinaryFn::Or, signs_agree)
        .select(remainder, remainder + divisor)
}
