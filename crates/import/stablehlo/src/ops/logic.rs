//! Comparisons and choices.

use schwann_ir::ops::{BinaryFn, Compare, Comparison, Select, UnaryFn};
use schwann_ir::{DType, Expr};

use super::{bits, division, math};
use crate::error::{Outcome, ensure};
use crate::node::Node;

pub fn compare<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let operands: [Expr; 2] = node.exactly()?;
    let [a, b] = match node
        .optional("compare_type")
        .map(|kind| kind.as_text().unwrap_or_default())
    {
        Some("TOTALORDER") => operands.map(bits::ordered),
        // These repeat what the element type says.
        None | Some("NOTYPE" | "FLOAT" | "SIGNED" | "UNSIGNED") => operands,
        Some(kind) => return Err(format!("`{kind}` is not a kind of comparison").into()),
    };
    let holds = |comparison, a, b| node.builder.apply(Compare { comparison }, &[a, b]);
    Ok(match node.text("comparison_direction")? {
        "EQ" => holds(Comparison::Equal, a, b),
        "NE" => holds(Comparison::Equal, a, b).unary(UnaryFn::Not),
        "LT" => holds(Comparison::Less, a, b),
        "LE" => holds(Comparison::AtMost, a, b),
        "GT" => holds(Comparison::Less, b, a),
        "GE" => holds(Comparison::AtMost, b, a),
        direction => return Err(format!("`{direction}` is not a comparison").into()),
    })
}

pub fn select<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [condition, if_true, if_false] = node.exactly()?;
    ensure!(
        condition.dtype() == DType::Bool,
        "expected booleans, found {}",
        condition.ty()
    );
    if let Some(size) = division::rounded_down(node, [condition, if_true, if_false]) {
        return Ok(size);
    }
    if let Some(holds) = condition.as_scalar() {
        return Ok(if holds != 0.0 { if_true } else { if_false });
    }
    let condition = if condition.rank() == 0 {
        condition.broadcast(&if_true.shape())
    } else {
        condition
    };
    Ok(node
        .builder
        .apply(Select {}, &[condition, if_true, if_false]))
}

pub fn is_finite<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?;
    Ok(math::is_equal(x.binary(BinaryFn::Sub, x), 0.0))
}
