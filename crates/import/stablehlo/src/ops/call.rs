//! Operations that stand for others: calls, composites and custom calls.

use schwann_ir::Expr;

use super::{assertion, find, sort, window};
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// The composites that are one primitive, or little more. The others are left to their
/// decompositions.
const KEPT_WHOLE: [&str; 5] = [
    "chlo.acos",
    "chlo.asin",
    "chlo.atan",
    "chlo.erf",
    "chlo.top_k",
];

pub fn identity<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    Ok(node.operands.clone())
}

fn inline<'g>(node: &Node<'_, 'g>, function: &str) -> Outcome<Vec<Expr<'g>>> {
    let arguments: Vec<Expr> = node
        .operands
        .iter()
        .map(|&x| node.shared.assertions.borrow().restate(x))
        .collect();
    node.function(function)?.lower(node.builder, &arguments)
}

pub fn call<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    inline(node, node.text("callee")?)
}

pub fn composite<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let name = node.text("name")?;
    let decomposition = node.text("decomposition")?;
    // The decomposition has them built in.
    node.optional("composite_attributes");
    match find(name).filter(|_| KEPT_WHOLE.contains(&name)) {
        Some(lowering) => lowering.apply(node),
        None => inline(node, decomposition),
    }
}

pub fn custom<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let target = node.text("call_target_name")?;
    let results = match target {
        "shape_assertion" => assertion::assert_shape(node),
        "stablehlo.dynamic_reduce_window" => window::dynamic_reduce_window(node),
        "stablehlo.dynamic_top_k" => sort::dynamic_top_k(node),
        "Sharding" => identity(node),
        _ => return Err(format!("the custom call `{target}` is not supported").into()),
    };
    let has_settings = node
        .optional("backend_config")
        .is_some_and(|settings| settings.as_text() != Some(""));
    ensure!(!has_settings, "`{target}` takes no `backend_config`");
    results
}
