//! Arithmetic, comparisons and conversions, element by element.

pub use schwann_decompose::math::*;
use schwann_ir::ops::{BinaryFn, Comparison, Reinterpret, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use crate::error::Outcome;
use crate::node::Node;
use crate::tensor;

pub fn binary<'g>(node: &Node<'_, 'g>, function: BinaryFn) -> Outcome<Expr<'g>> {
    Ok(node.input(0)?.binary(function, node.input(1)?))
}

pub fn variadic<'g>(node: &Node<'_, 'g>, function: BinaryFn) -> Outcome<Expr<'g>> {
    let inputs = node.all_inputs()?;
    Ok(inputs[1..]
        .iter()
        .fold(inputs[0], |total, &next| total.binary(function, next)))
}

pub fn mean<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(variadic(node, BinaryFn::Add)? / node.proto.input.len() as f64)
}

pub fn compare<'g>(
    node: &Node<'_, 'g>,
    comparison: Comparison,
    [left, right]: [usize; 2],
) -> Outcome<Expr<'g>> {
    Ok(node.input(left)?.compare(comparison, node.input(right)?))
}

pub fn pow<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let base = node.input(0)?;
    let exponent = node.input(1)?;
    // A fractional power of an integer is truncated after it is taken, not before.
    let dtype = if base.dtype().is_integer() && exponent.dtype().is_float() {
        DType::F64
    } else {
        base.dtype()
    };
    Ok(base
        .cast(dtype)
        .binary(BinaryFn::Pow, exponent.cast(dtype))
        .cast(base.dtype()))
}

/// The remainder has the sign of the dividend with `fmod`, and else that of the divisor.
pub fn modulo<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let dividend = node.input(0)?;
    let divisor = node.input(1)?;
    // Correcting the sign would hide from shape arithmetic that the remainder of two sizes is a
    // size.
    let is_size = |x: Expr| {
        x.as_sizes()
            .is_some_and(|sizes| sizes.iter().all(|size| Dim::ZERO.is_at_most(size)))
    };
    if node.flag("fmod", false)? || (is_size(dividend) && is_size(divisor)) {
        return Ok(dividend.binary(BinaryFn::Rem, divisor));
    }
    Ok(floored_remainder(dividend, divisor))
}

pub fn cast<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    convert(node, tensor::dtype(node.required_int("to")?)?)
}

pub fn cast_like<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    convert(node, node.input(1)?.dtype())
}

pub fn bit_cast<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(node.builder.apply(
        Reinterpret {
            to: tensor::dtype(node.required_int("to")?)?,
        },
        &[node.input(0)?],
    ))
}

/// The attributes apply only to 8-bit floats.
fn convert<'g>(node: &Node<'_, 'g>, to: DType) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let saturates = node.flag("saturate", true)?;
    let direction = node.choice(
        "round_mode",
        &[("up", 1.0), ("down", -1.0), ("nearest", 0.0)],
    )?;
    let narrow = |x: Expr<'g>| {
        if saturates {
            super::quantize::saturate(x, to)
        } else {
            x.cast(to)
        }
    };
    Ok(match to {
        _ if to == x.dtype() || to.size() > 1 => x.cast(to),
        DType::F8E8M0FNU => {
            let x = x.cast(DType::F64).unary(UnaryFn::Abs);
            let nearest = narrow(x).cast(DType::F64);
            let rounded_wrong_way = (nearest * direction).compare(Comparison::Less, x * direction);
            narrow(rounded_wrong_way.select(nearest * 2_f64.powf(direction), nearest))
        }
        _ if to.is_float() => narrow(x.cast(DType::F64)),
        // ONNX leaves floats that are out of range undefined. These give 0, as they do in
        // ml_dtypes.
        _ if to.bits() < 8 && x.dtype().is_float() => {
            let whole = x.cast(DType::I64);
            let narrowed = x.cast(to);
            whole
                .compare(Comparison::Equal, narrowed.cast(DType::I64))
                .select(narrowed, narrowed.scalar(0.0))
        }
        _ => x.cast(to),
    })
}

pub fn is_inf<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let is_infinity = |value: Expr<'g>| value.compare(Comparison::Equal, x.scalar(f64::INFINITY));
    Ok(
        match (
            node.flag("detect_negative", true)?,
            node.flag("detect_positive", true)?,
        ) {
            (true, true) => is_infinity(x.unary(UnaryFn::Abs)),
            (true, false) => is_infinity(-x),
            (false, true) => is_infinity(x),
            (false, false) => node.builder.scalar(DType::Bool, 0.0).broadcast(&x.shape()),
        },
    )
}
