//! Operations that read no elements.

use schwann_ir::{DType, Dim, Expr};

use super::axes;
use crate::error::Outcome;
use crate::node::Node;
use crate::syntax::Attribute;

pub fn constant<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let ([], Attribute::Dense(dense)) = (node.exactly()?, node.attribute("value")?) else {
        return Err("`value` must be dense elements".into());
    };
    let address = std::ptr::from_ref(node.operation).addr();
    let mut constants = node.shared.constants.borrow_mut();
    let count = constants.len();
    let name = constants.entry(address).or_insert_with(|| format!("constant.{count}").into());
    let known = node.shared.weights.borrow().get(name).cloned();
    let tensor = known.map_or_else(|| dense.decode(), Ok)?;
    Ok(node.shared.define(node.builder, name, tensor).broadcast(&node.static_shape()?))
}

pub fn iota<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [] = node.exactly()?;
    count_in(node, &node.static_shape()?)
}

pub fn dynamic_iota<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [shape] = node.exactly()?;
    count_in(node, &node.dynamic_shape(shape)?)
}

fn count_in<'g>(node: &Node<'_, 'g>, shape: &[Dim]) -> Outcome<Expr<'g>> {
    let axis = node.axis("iota_dimension", shape.len())?;
    Ok(axes::align(node.builder.iota(&shape[axis]).cast(node.result()?.dtype), axis, shape.len()).broadcast(shape))
}

pub fn dimension_size<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?;
    Ok(node.builder.size(&x.dim(node.axis("dimension", x.rank())?)).cast(DType::I32))
}
