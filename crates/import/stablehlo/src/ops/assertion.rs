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

    /// Makes `result` depend on the assertions. Each pads by its violation in front and by the
    /// negated violation behind; padding cannot be negative, so the graph requires the violation to
    /// be 0.
    pub fn attach<'g>(&self, result: Expr<'g>) -> Expr<'g> {
        if self.violations.is_empty() {
            return result;
        }
        let mut checked = result.with_rank(1);
        for (violation, message) in &self.violations {
            let mut before = vec![Dim::ZERO; checked.rank()];
            before[0] = violation.clone();
            let after: Vec<Dim> = before.iter().map(|amount| -amount).collect();
            checked.builder().set_origin(message.as_str());
            checked = checked.pad(&before, &after, 0.0);
        }
        checked.reshape(&result.shape())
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
    let mut message = template.to_string();
    for (index, value) in values.into_iter().enumerate() {
        if let Some(value) = value {
            message = message.replacen(&format!("{{{index}}}"), &value.to_string(), 1);
        }
    }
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
            if let Some(symbol) = a.as_symbol() {
                assertions.equalities.insert(symbol.clone(), b.clone());
            }
            a - b
        }
    };
    assertions.violations.push((violation, message));
    Ok(Vec::new())
}
