//! Operations that read no elements.

use schwann_decompose::axes::align;
use schwann_ir::{DType, Dim, Expr};

use crate::error::Outcome;
use crate::node::Node;
use crate::syntax::Attribute;

pub fn constant<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let ([], Attribute::Dense(dense)) = (node.exactly()?, node.attribute("value")?) else {
        return Err("`value` must be dense elements".into());
    };
    let address = std::ptr::from_ref(node.operation).addr();
    let mut constants = node.shared.constants.borrow_mut();
    let elements = match constants.get(&address) {
        Some(op) => node.builder.apply(op.clone(), &[]),
        None => node
            .shared
            .weights
            .borrow_mut()
            .define(node.builder, "constant", dense.decode()?),
    };
    constants.extend(elements.definition().map(|(op, _)| (address, op)));
    Ok(elements.broadcast(&node.static_shape()?))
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
    Ok(align(
        node.builder.iota(&shape[axis]).cast(node.result()?.dtype),
        axis,
        shape.len(),
    )
    .broadcast(shape))
}

pub fn dimension_size<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?;
    Ok(node
        .builder
        .size(&x.dim(node.axis("dimension", x.rank())?))
        .cast(DType::I32))
}
