//! What a program asserts about the sizes of its inputs.

use std::collections::BTreeMap;

use schwann_ir::ops::{Compare, Comparison};
use schwann_ir::{Dim, Expr, Symbol};

use super::slice::as_size;
use crate::error::{Outcome, ensure};
use crate::node::Node;

#[derive(Default)]
pub struct Assertions {
    /// Each size must be 0, or else the message applies.
    violations: Vec<(Dim, String)>,
    /// Symbols, and what they are asserted to equal.
    equalities: BTreeMap<Symbol, Dim>,
}

impl Assertions {
    /// `x` with the sizes that its own are asserted to equal, so that values which go together have
    /// one shape.
    pub fn restate<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let equal = |size: &Dim| self.equalities.get(size.as_symbol()?).cloned();
        x.reshape(
            &x.shape()
                .into_iter()
                .map(|size| equal(&size).unwrap_or(size))
                .collect::<Vec<_>>(),
        )
    }

    /// `result`, by way of nodes that do nothing but have the assertions as their requirements: no
    /// amount of padding may be negative.
    pub fn attach<'g>(&self, result: Expr<'g>) -> Expr<'g> {
        let checked =
            self.violations
                .iter()
                .fold(result.with_rank(1), |x, (violation, message)| {
                    let mut before = vec![Dim::ZERO; x.rank()];
                    before[0] = violation.clone();
                    x.builder().set_origin(message.as_str());
                    x.pad(
                        &before,
                        &before.iter().map(|amount| -amount).collect::<Vec<_>>(),
                        0.0,
                    )
                });
        if self.violations.is_empty() {
            result
        } else {
            checked.reshape(&result.shape())
        }
    }

    /// Gives the axes that are asserted to be equal the name of the first.
    pub fn axis_names(&self) -> BTreeMap<Symbol, String> {
        let pairs = self
            .equalities
            .iter()
            .filter_map(|(symbol, size)| Some([symbol, size.as_symbol()?]));
        pairs
            .flat_map(|pair| pair.map(|symbol| (symbol.clone(), pair[1].name().into())))
            .collect()
    }
}

/// The operands after the first only fill in the message.
pub fn assert_shape<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let condition = *node.operands.first().ok_or("it has no condition")?;
    let values: Vec<Option<Dim>> = node.operands[1..]
        .iter()
        .map(|&value| as_size(value))
        .collect();
    // What follows in JAX's messages repeats all shapes.
    let template = node
        .text("error_message")?
        .split(" Using the following")
        .next()
        .unwrap_or_default();
    let fill = |message: String, (index, value): (usize, Option<Dim>)| match value {
        Some(value) => message.replacen(&format!("{{{index}}}"), &value.to_string(), 1),
        None => message,
    };
    let message = values
        .into_iter()
        .enumerate()
        .fold(template.to_string(), fill);
    if let Some(holds) = condition.as_scalar() {
        ensure!(holds != 0.0, "it never holds: {message}");
        return Ok(Vec::new());
    }
    let compared = condition
        .matches::<Compare, 2>()
        .and_then(|(op, [a, b])| Some((op, as_size(a)?, as_size(b)?)));
    let (Compare { comparison }, a, b) = compared.ok_or("its condition must compare two sizes")?;
    let mut assertions = node.shared.assertions.borrow_mut();
    let violation = match comparison {
        // JAX asks this of every free axis. An empty one is let through: the operators check their
        // own sizes, and a check on the size of the batch would keep the runtime from splitting and
        // joining batches.
        Comparison::AtMost if a.is(1) && b.as_symbol().is_some() => return Ok(Vec::new()),
        Comparison::AtMost => (a - b).larger(&Dim::ZERO),
        Comparison::Less => (a - b + Dim::ONE).larger(&Dim::ZERO),
        Comparison::Equal => {
            assertions
                .equalities
                .extend(a.as_symbol().map(|symbol| (symbol.clone(), b.clone())));
            a - b
        }
    };
    assertions.violations.push((violation, message));
    Ok(Vec::new())
}
