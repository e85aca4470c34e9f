//! Operations that rearrange or convert whole tensors.

use schwann_decompose::axes::reversed;
use schwann_ir::ops::Reshape;
use schwann_ir::{Dim, Expr};

use super::axes;
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// A repeated constant stays one, so that the compiler sees its value.
pub fn convert<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?;
    Ok(x.unbroadcast()
        .cast(node.result()?.dtype)
        .broadcast(&x.shape()))
}

/// Takes back the reshape that dropped the axes of a reduction, where this brings them back.
fn reshaped<'g>(x: Expr<'g>, shape: &[Dim]) -> Expr<'g> {
    let source = x.matches::<Reshape, 1>().map(|(_, [source])| source);
    source
        .filter(|source| source.ty().count() == x.ty().count())
        .unwrap_or(x)
        .reshape(shape)
}

pub fn reshape<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?;
    Ok(reshaped(x, &node.static_shape()?))
}

pub fn dynamic_reshape<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, shape] = node.exactly()?;
    Ok(reshaped(x, &node.dynamic_shape(shape)?))
}

pub fn broadcast<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?;
    spread(node, x, &node.static_shape()?)
}

pub fn dynamic_broadcast<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, shape] = node.exactly()?;
    spread(node, x, &node.dynamic_shape(shape)?)
}

fn spread<'g>(node: &Node<'_, 'g>, x: Expr<'g>, shape: &[Dim]) -> Outcome<Expr<'g>> {
    let positions = node.axes("broadcast_dimensions", shape.len())?;
    ensure!(
        positions.len() == x.rank(),
        "expected a place for each axis of {}",
        x.ty()
    );
    let mut aligned = vec![Dim::ONE; shape.len()];
    let source = x.unbroadcast();
    for (&position, size) in positions.iter().zip(x.shape()) {
        aligned[position] = size;
    }
    if source.rank() == 0
        && aligned
            .iter()
            .zip(shape)
            .all(|(own, size)| own.is(1) || own == size)
    {
        return Ok(source.broadcast(shape));
    }
    Ok(reshaped(axes::arrange(x, &positions), &aligned).broadcast(shape))
}

pub fn transpose<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?;
    Ok(x.transpose(&node.axes("permutation", x.rank())?))
}

pub fn reverse<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?;
    Ok(node
        .axes("dimensions", x.rank())?
        .into_iter()
        .fold(x, reversed))
}

pub fn concatenate<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(node.builder.concat(
        &node.operands,
        node.axis("dimension", node.result()?.shape.len())?,
    ))
}
