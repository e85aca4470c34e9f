//! Reverse-mode differentiation. The gradients are more expressions in the same builder, so a step
//! of training is one graph.
//!
//! A *cotangent* is the gradient of the loss for one value. Each primitive has a rule that passes
//! the cotangent of its result on to its operands. A composite without a rule of its own passes it
//! through its expansion.

#![forbid(unsafe_code)]

mod cotangent;
mod recompute;
mod rules;
mod sweep;

use std::collections::HashSet;

use schwann_ir::ops::{Custom, Operators};
use schwann_ir::{Expr, Graph, Name, Op, Value};
pub use sweep::Sweep;

/// What follows the name of a custom operator in that of its gradient. That takes the operands and
/// a cotangent for each float result, and gives one for each float operand.
pub const GRADIENT_SUFFIX: &str = "Grad";

/// An operator that a gradient would have to go through, and cannot.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error(
    "`{operator}` at `{origin}` has no gradient; freeze the layers before it, or do without it"
)]
pub struct NoGradient {
    /// Its name.
    pub operator: String,
    /// Its node in the source model.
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

/// The operators of `graph` that compute floats from floats and have no gradient, in order. Those
/// of one kind and origin count once.
pub fn obstacles(graph: &Graph, operators: &Operators) -> Vec<NoGradient> {
    let has_floats =
        |values: &[Value]| values.iter().any(|&value| graph.ty(value).dtype.is_float());
    let carry_floats = graph
        .nodes()
        .iter()
        .filter(|node| has_floats(&node.operands) && has_floats(&node.results));
    let found =
        carry_floats.filter_map(|node| NoGradient::of(&node.op, node.origin.clone(), operators));
    let mut seen = HashSet::new();
    found
        .filter(|own| seen.insert((own.operator.clone(), own.origin.clone())))
        .collect()
}

/// The cotangents of `leaves`, given that of `result`; `None` for one that it does not depend on.
pub fn pull_back<'g>(
    result: Expr<'g>,
    cotangent: Expr<'g>,
    leaves: &[Expr<'g>],
) -> Result<Vec<Option<Expr<'g>>>, NoGradient> {
    let mut found = vec![None; leaves.len()];
    Sweep::new(result, leaves).run(cotangent, &Operators::default(), |leaf, own| {
        found[leaf] = Some(own)
    })?;
    Ok(found)
}
