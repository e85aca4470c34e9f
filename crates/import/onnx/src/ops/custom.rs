//! Custom operators.

use schwann_ir::ops::{Custom, Implementation};
use schwann_ir::{DType, Expr, Tensor};

use crate::error::Outcome;
use crate::file;
use crate::node::Node;
use crate::proto::{AttributeProto, AttributeType};

pub fn lower<'g>(
    node: &Node<'_, 'g>,
    implementation: &dyn Implementation,
) -> Outcome<Vec<Expr<'g>>> {
    let proto = node.proto;
    let given = proto
        .input
        .iter()
        .rposition(|name| !name.is_empty())
        .map_or(0, |last| last + 1);
    let inputs = (0..given)
        .map(|index| node.input(index))
        .collect::<Outcome<Vec<_>>>()?;
    let mut op = Custom {
        domain: file::domain(&proto.domain).into(),
        name: proto.op_type.as_str().into(),
        keys: proto
            .attribute
            .iter()
            .map(|attribute| attribute.name.as_str().into())
            .collect(),
        values: proto
            .attribute
            .iter()
            .map(|attribute| value(node, attribute))
            .collect::<Outcome<_>>()?,
        results: Vec::new(),
    };
    let types: Vec<_> = inputs.iter().map(|input| input.ty()).collect();
    op.results = op.infer_results(
        implementation,
        &types,
        proto.output.len(),
        |output, axis| node.fresh_size(output, axis),
    )?;
    Ok(node.builder.apply_all(op, &inputs).into_vec())
}

fn value(node: &Node, attribute: &AttributeProto) -> Outcome<Tensor> {
    node.allow(&[&attribute.name]);
    let AttributeProto {
        f,
        i,
        s,
        floats,
        ints,
        ..
    } = attribute;
    let tensor = match (attribute.r#type(), &attribute.t) {
        (AttributeType::Float, _) => Tensor::new(&[], vec![*f]),
        (AttributeType::Int, _) => Tensor::new(&[], vec![*i]),
        (AttributeType::Floats, _) => Tensor::new(&[floats.len()], floats.clone()),
        (AttributeType::Ints, _) => Tensor::new(&[ints.len()], ints.clone()),
        (AttributeType::String, _) => Tensor::from_bytes(DType::U8, &[s.len()], s.clone()),
        (AttributeType::Tensor, Some(tensor)) => {
            // Copied, since it points into the file.
            let tensor = node.scope.shared.store.borrow_mut().read(tensor)?;
            Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes().to_vec())
        }
        (other, _) => {
            return Err(format!(
                "a custom operator cannot take attribute `{}`, of type {other:?}",
                attribute.name
            ));
        }
    };
    tensor.map_err(|error| error.to_string())
}
