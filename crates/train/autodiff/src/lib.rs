//! Reverse-mode differentiation. The gradients are more expressions in the same builder, so a
//! training step is one graph.
//!
//! A *cotangent* is the gradient of the loss for one value. Each primitive has a rule that passes
//! the cotangent of its result on to its operands. A composite without a rule of its gradient
//! passes it through its expansion.

#![forbid(unsafe_code)]

mod backward;
mod cotangent;
mod recompute;
mod rules;

use std::collections::HashSet;

pub use backward::BackwardPass;
use schwann_ir::ops::{Custom, Operators};
use schwann_ir::{Expr, Graph, Name, Op, Value};

/// The gradient of the custom operator `Name` is the custom operator `NameGrad`. It takes the
/// operands and a cotangent for each float result, and returns a cotangent for each float operand.
pub const GRADIENT_SUFFIX: &str = "Grad";

/// An operator that a gradient would have to go through, and cannot.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error(
    "`{operator}` at `{origin}` has no gradient; freeze the layers before it, or do without it"
)]
pub struct NoGradient {
    /// The name of the operator.
    pub operator: String,
    /// The node of the source model that the operator came from.
    pub origin: Name,
}

impl NoGradient {
    /// `None` if there is a rule for `op`. A custom operator must have its gradient among
    /// `operators`.
    fn of(op: &Op, origin: Name, operators: &Operators) -> Option<Self> {
        let (operator, has_rule) = match op {
            Op::Custom(Custom { domain, name, .. }) => (
                &**name,
                operators
                    .get(domain, &format!("{name}{GRADIENT_SUFFIX}"))
                    .is_some(),
            ),
            op => (op.name(), !op.is_dynamic()),
        };
        (!has_rule).then(|| Self {
            operator: operator.into(),
            origin,
        })
    }
}

/// The operators of `graph` that compute floats from floats and have no gradient, in order. Each
/// pair of operator and origin is listed once.
pub fn obstacles(graph: &Graph, operators: &Operators) -> Vec<NoGradient> {
    let has_floats =
        |values: &[Value]| values.iter().any(|&value| graph.ty(value).dtype.is_float());
    let mut seen = HashSet::new();
    let mut found = Vec::new();
    for node in graph.nodes() {
        if has_floats(&node.operands)
            && has_floats(&node.results)
            && let Some(missing) = NoGradient::of(&node.op, node.origin.clone(), operators)
            && seen.insert((missing.operator.clone(), missing.origin.clone()))
        {
            found.push(missing);
        }
    }
    found
}

/// The vector-Jacobian product: the cotangent of each of `leaves`, given the `cotangent` of
/// `result`. A leaf that `result` does not depend on gets `None`.
pub fn pull_back<'g>(
    result: Expr<'g>,
    cotangent: Expr<'g>,
    leaves: &[Expr<'g>],
) -> Result<Vec<Option<Expr<'g>>>, NoGradient> {
    let mut found = vec![None; leaves.len()];
    BackwardPass::new(result, leaves).run(cotangent, &Operators::default(), |leaf, gradient| {
        found[leaf] = Some(gradient)
    })?;
    Ok(found)
}
