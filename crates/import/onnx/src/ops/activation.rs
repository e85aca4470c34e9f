//! Activation functions.

pub use schwann_decompose::activation::*;
use schwann_ir::ops::{Comparison, Gelu, UnaryFn};
use schwann_ir::{DType, Expr};

use super::math::is_negative;
use super::scale;
use crate::error::Outcome;
use crate::node::Node;

pub fn gelu<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let tanh = node.choice("approximate", &[("none", false), ("tanh", true)])?;
    Ok(node.builder.apply(Gelu { tanh }, &[node.input(0)?]))
}

/// The bounds are attributes before opset 11.
pub fn clip<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let bound = |name, index| -> Outcome<_> {
        Ok(node
            .optional_float(name)?
            .map(|bound| x.scalar(bound))
            .or_else(|| node.optional_input(index)))
    };
    let raised = bound("min", 1)?.map_or(x, |low| x.max(low.reshape(&[])));
    Ok(bound("max", 2)?.map_or(raised, |high| raised.min(high.reshape(&[]))))
}

pub fn leaky_relu<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    Ok(is_negative(x).select(x * node.float("alpha", 0.01)?, x))
}

pub fn prelu<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    Ok(is_negative(x).select(x * node.input(1)?.broadcast(&x.shape()), x))
}

pub fn thresholded_relu<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    Ok(x.scalar(node.float("alpha", 1.0)?)
        .compare(Comparison::Less, x)
        .select(x, x.scalar(0.0)))
}

pub fn elu<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(exponential_linear(
        node.input(0)?,
        node.float("alpha", 1.0)?,
        1.0,
    ))
}

pub fn celu<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let alpha = node.float("alpha", 1.0)?;
    Ok(exponential_linear(node.input(0)?, alpha, alpha.recip()))
}

pub fn selu<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(
        exponential_linear(node.input(0)?, node.float("alpha", 1.673_263_2)?, 1.0)
            * node.float("gamma", 1.050_701)?,
    )
}

pub fn hard_sigmoid<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(ramp(
        node.input(0)?,
        node.float("alpha", 0.2)?,
        node.float("beta", 0.5)?,
    ))
}

pub fn swish<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    Ok(x * scale(x, node.float("alpha", 1.0)?).unary(UnaryFn::Sigmoid))
}

pub fn shrink<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let input = node.input(0)?;
    let bias = node.float("bias", 0.0)?;
    let threshold = node.float("lambd", 0.5)?;
    let x = if input.dtype().is_float() {
        input
    } else {
        input.cast(DType::F64)
    };
    let above = x
        .scalar(threshold)
        .compare(Comparison::Less, x)
        .select(x - bias, x.scalar(0.0));
    Ok(x.compare(Comparison::Less, x.scalar(-threshold))
        .select(x + bias, above)
        .cast(input.dtype()))
}
