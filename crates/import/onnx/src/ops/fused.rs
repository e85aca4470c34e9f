//! Fused operators of the standard domain: gated activations, grouped matmul and causal
//! convolution.

use schwann_ir::ops::{Conv, Gelu, Swish, UnaryFn};
use schwann_ir::{Dim, Expr};

use super::slice::part;
use super::{axes, scale, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;

fn gated<'g>(node: &Node<'_, 'g>, activation: impl Fn(Expr<'g>) -> Expr<'g>) -> Outcome<Expr<'g>> {
    let gate = node.input(0)?;
    let value = node.input(1)?;
    Ok((activation(widen(gate)) * widen(value).reshape(&gate.shape())).cast(gate.dtype()))
}

pub fn geglu<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let tanh = node.choice("approximate", &[("none", false), ("tanh", true)])?;
    gated(node, |gate| node.builder.apply(Gelu { tanh }, &[gate]))
}

pub fn swiglu<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let alpha = node.float("alpha", 1.0)?;
    gated(node, |gate| {
        gate * scale(gate, alpha).unary(UnaryFn::Sigmoid)
    })
}

/// Multiplies each row by every matrix and keeps the chosen results, which needs no copy of a
/// matrix for each row.
pub fn grouped_matmul<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let mut weights = widen(node.input(1)?);
    let groups = node.input(2)?;
    ensure!(
        [x.rank(), weights.rank(), groups.rank()] == [2, 3, 2],
        "expected inputs of 2, 3 and 2 axes"
    );
    if node.flag("transB", false)? {
        weights = weights.transpose_matrix();
    }
    let products = widen(x).matmul(weights);
    let products = node
        .optional_input(3)
        .map_or(products, |bias| products + widen(bias).unsqueeze(1));
    let choices = axes::align(groups, 0, 3).broadcast(&[x.dim(0), groups.dim(1), products.dim(2)]);
    Ok(super::index::take_along(products.move_axis(0, 1), 1, choices).cast(x.dtype()))
}

pub fn causal_conv<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let builder = node.builder;
    let x = node.input(0)?;
    let filters = node.input(1)?;
    let dilation =
        usize::try_from(node.int("dilation", 1)?).map_err(|_| "`dilation` cannot be negative")?;
    let groups = filters
        .dim(0)
        .as_size()
        .ok_or("filters whose size is not fixed are not supported yet")?;
    let len = x.dim(2);
    let history = (filters.dim(2) - Dim::ONE) * dilation.into();
    let past = node.optional_input(3).unwrap_or(x.scalar(0.0)).broadcast(&[
        x.dim(0),
        x.dim(1),
        history.clone(),
    ]);
    let joined = builder.concat(&[past, x], 2);

    // A convolution needs one window even if there are no new samples.
    let spare = [Dim::ZERO, Dim::ZERO, Dim::ONE - len.smaller(&Dim::ONE)];
    let padded = widen(joined).pad(&[Dim::ZERO; 3], &spare, 0.0);
    let sums = builder.apply(
        Conv {
            strides: vec![1],
            dilations: vec![dilation],
            groups,
        },
        &[padded, widen(filters)],
    );
    let mut y = part(sums, 2, &Dim::ZERO, &len);
    y = node
        .optional_input(2)
        .map_or(y, |bias| y + axes::per_channel(widen(bias), y));
    if node.choice(
        "activation",
        &[("none", false), ("silu", true), ("swish", true)],
    )? {
        y = builder.apply(Swish { hard: false }, &[y]);
    }
    Ok(vec![y.cast(x.dtype()), part(joined, 2, &len, &history)])
}
