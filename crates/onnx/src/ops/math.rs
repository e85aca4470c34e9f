//! Arithmetic, comparisons and conversions, element by element.

use std::f64::consts::LN_2;

use schwann_ir::ops::{BinaryFn, Comparison, Reinterpret, UnaryFn};
use schwann_ir::{DType, Dim, Expr, Tensor};

use crate::error::Outcome;
use crate::node::Node;
use crate::tensor;

pub fn binary<'g>(node: &Node<'_, 'g>, function: BinaryFn) -> Outcome<Expr<'g>> {
    Ok(node.input(0)?.binary(function, node.input(1)?))
}

pub fn variadic<'g>(node: &Node<'_, 'g>, function: BinaryFn) -> Outcome<Expr<'g>> {
    let inputs = node.all_inputs()?;
    Ok(inputs[1..].iter().fold(inputs[0], |total, &next| total.binary(function, next)))
}

pub fn mean<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(variadic(node, BinaryFn::Add)? / node.proto.input.len() as f64)
}

pub fn compare<'g>(node: &Node<'_, 'g>, comparison: Comparison, [left, right]: [usize; 2]) -> Outcome<Expr<'g>> {
    Ok(node.input(left)?.compare(comparison, node.input(right)?))
}

pub fn pow<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (base, exponent) = (node.input(0)?, node.input(1)?);
    // A fractional power of an integer is truncated after it is taken, not before.
    let dtype = if base.dtype().is_integer() && exponent.dtype().is_float() { DType::F64 } else { base.dtype() };
    Ok(base.cast(dtype).binary(BinaryFn::Pow, exponent.cast(dtype)).cast(base.dtype()))
}

/// The remainder has the sign of the dividend with `fmod`, and else that of the divisor.
pub fn modulo<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (dividend, divisor) = (node.input(0)?, node.input(1)?);
    let remainder = dividend.binary(BinaryFn::Rem, divisor);
    // Correcting the sign would hide from shape arithmetic that the remainder of two sizes is a size.
    let is_size = |x: Expr| x.as_sizes().is_some_and(|sizes| sizes.iter().all(|size| Dim::ZERO.is_at_most(size)));
    if node.flag("fmod", false)? || (is_size(dividend) && is_size(divisor)) {
        return Ok(remainder);
    }
    let is_exact = remainder.compare(Comparison::Equal, remainder.scalar(0.0));
    let signs_agree = is_negative(remainder).compare(Comparison::Equal, is_negative(divisor));
    Ok(is_exact.binary(BinaryFn::Or, signs_agree).select(remainder, remainder + divisor))
}

pub fn cast<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    convert(node, tensor::dtype(node.required_int("to")?)?)
}

pub fn cast_like<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    convert(node, node.input(1)?.dtype())
}

pub fn bit_cast<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(node.builder.apply(Reinterpret { to: tensor::dtype(node.required_int("to")?)? }, &[node.input(0)?]))
}

/// The attributes apply only to 8-bit floats.
fn convert<'g>(node: &Node<'_, 'g>, to: DType) -> Outcome<Expr<'g>> {
    let (x, saturates) = (node.input(0)?, node.flag("saturate", true)?);
    let direction = node.choice("round_mode", &[("up", 1.0), ("down", -1.0), ("nearest", 0.0)])?;
    let narrow = |x: Expr<'g>| if saturates { super::quantize::saturate(x, to) } else { x.cast(to) };
    Ok(match to {
        _ if to == x.dtype() || to.size() > 1 => x.cast(to),
        DType::F8E8M0FNU => {
            let x = x.cast(DType::F64).unary(UnaryFn::Abs);
            let nearest = narrow(x).cast(DType::F64);
            let went_astray = (nearest * direction).compare(Comparison::Less, x * direction);
            narrow(went_astray.select(nearest * 2_f64.powf(direction), nearest))
        }
        _ if to.is_float() => narrow(x.cast(DType::F64)),
        // ONNX leaves floats that are out of range undefined. These give 0, as they do in ml_dtypes.
        _ if to.bits() < 8 && x.dtype().is_float() => {
            let (whole, narrowed) = (x.cast(DType::I64), x.cast(to));
            whole.compare(Comparison::Equal, narrowed.cast(DType::I64)).select(narrowed, narrowed.scalar(0.0))
        }
        _ => x.cast(to),
    })
}

pub fn is_inf<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let is_infinity = |value: Expr<'g>| value.compare(Comparison::Equal, x.scalar(f64::INFINITY));
    Ok(match (node.flag("detect_negative", true)?, node.flag("detect_positive", true)?) {
        (true, true) => is_infinity(x.unary(UnaryFn::Abs)),
        (true, false) => is_infinity(-x),
        (false, true) => is_infinity(x),
        (false, false) => node.builder.scalar(DType::Bool, 0.0).broadcast(&x.shape()),
    })
}

pub fn is_negative(x: Expr<'_>) -> Expr<'_> {
    x.compare(Comparison::Less, x.scalar(0.0))
}

/// Zero and NaN stay as they are.
pub fn sign(x: Expr<'_>) -> Expr<'_> {
    let is_positive = x.scalar(0.0).compare(Comparison::Less, x);
    is_positive.select(x.scalar(1.0), is_negative(x).select(x.scalar(-1.0), x))
}

pub fn bitwise_not(x: Expr<'_>) -> Expr<'_> {
    x.binary(BinaryFn::Xor, x.builder().constant(Tensor::from_ints(x.dtype(), &[], [-1])))
}

pub fn reciprocal(x: Expr<'_>) -> Expr<'_> {
    x.scalar(1.0) / x
}

/// `ln(1 + x)`, accurate near 0: the quotient undoes the rounding of the sum.
pub fn log1p(x: Expr<'_>) -> Expr<'_> {
    let (sum, rounded) = (x + 1.0, x + 1.0 - 1.0);
    let log = sum.unary(UnaryFn::Log);
    let corrected = rounded.compare(Comparison::Equal, x).select(log, log * (x / rounded));
    sum.compare(Comparison::Equal, x.scalar(1.0)).select(x, corrected)
}

/// `e^x - 1`, in a form that does not cancel near 0.
pub fn expm1(x: Expr<'_>) -> Expr<'_> {
    (x * 0.5).unary(UnaryFn::Tanh) * (x.unary(UnaryFn::Exp) + 1.0)
}

/// Halves inside the exponential, which would otherwise overflow before the result does.
pub fn cosh(x: Expr<'_>) -> Expr<'_> {
    let half_power = (super::widen(x.unary(UnaryFn::Abs)) - LN_2).unary(UnaryFn::Exp);
    (half_power + half_power.scalar(0.25) / half_power).cast(x.dtype())
}

pub fn acosh(x: Expr<'_>) -> Expr<'_> {
    log1p(x - 1.0 + (x - 1.0).unary(UnaryFn::Sqrt) * (x + 1.0).unary(UnaryFn::Sqrt))
}

/// `ln(a + sqrt(a² + 1))` for `a = |x|`, rearranged so that it neither cancels near 0 nor squares a large number.
pub fn asinh(x: Expr<'_>) -> Expr<'_> {
    let magnitude = x.unary(UnaryFn::Abs);
    let inverse = reciprocal(magnitude);
    sign(x) * log1p(magnitude + magnitude / (inverse + (inverse * inverse + 1.0).unary(UnaryFn::Sqrt)))
}

pub fn atanh(x: Expr<'_>) -> Expr<'_> {
    (log1p(x) - log1p(-x)) * 0.5
}
