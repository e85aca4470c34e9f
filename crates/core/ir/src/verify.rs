//! The verifier. A graph is sound if:
//!
//! - every value is defined once, before its first use;
//! - the types of each node's results are those that its operator infers;
//! - every symbol in a type or attribute is introduced, alone on an axis, by an input or by an
//!   earlier dynamic operator;
//! - the same holds in every region, which also sees the symbols introduced before it.

use std::collections::HashSet;

use crate::graph::symbols_in;
use crate::ops::Class;
use crate::{Dim, Graph, Symbol, Type};

/// A broken invariant of a graph.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("invalid graph at `{place}`: {problem}")]
pub struct VerifyError {
    place: String,
    problem: String,
}

impl Graph {
    /// Checks the invariants of the IR.
    pub fn verify(&self) -> Result<(), VerifyError> {
        self.verify_in(&[])
    }

    /// `outer` holds the symbols of each graph around this one.
    fn verify_in<'a>(&'a self, outer: &[&HashSet<&'a Symbol>]) -> Result<(), VerifyError> {
        let introduced = |ty: &'a Type| {
            ty.shape
                .iter()
                .filter_map(Dim::as_symbol)
                .filter(|_| ty.container.is_none())
        };
        let is_bound = |symbol: &Symbol, own: &HashSet<&Symbol>| {
            own.contains(symbol) || outer.iter().any(|symbols| symbols.contains(symbol))
        };
        let unbound = |ty: &Type, symbols: &HashSet<&Symbol>| {
            let symbol = ty
                .shape
                .iter()
                .flat_map(Dim::symbols)
                .find(|symbol| !is_bound(symbol, symbols))?;
            ty.container
                .is_none()
                .then(|| format!("nothing determines the size {symbol}"))
        };

        let mut defined = vec![false; self.value_count()];
        let mut symbols: HashSet<&Symbol> = self
            .inputs
            .iter()
            .flat_map(|port| introduced(self.ty(port.value)))
            .collect();
        for port in &self.inputs {
            defined[port.value.index()] = true;
            if let Some(problem) = unbound(self.ty(port.value), &symbols) {
                return Err(VerifyError {
                    place: port.name.to_string(),
                    problem,
                });
            }
        }
        for node in &self.nodes {
            let fail = |problem: String| VerifyError {
                place: format!("{} {}", node.op.name(), node.origin),
                problem,
            };
            if !node.operands.iter().all(|operand| defined[operand.index()]) {
                return Err(fail("an operand is used before it is defined".into()));
            }
            let operands: Vec<&Type> = node
                .operands
                .iter()
                .map(|&operand| self.ty(operand))
                .collect();
            let inferred = node
                .op
                .infer(&operands, &mut Default::default())
                .map_err(|error| fail(error.0))?;
            if !inferred
                .iter()
                .eq(node.results.iter().map(|&result| self.ty(result)))
            {
                return Err(fail("the types of the results are stale".into()));
            }
            // The attributes of a dynamic operator are its result types and regions, which are
            // checked below.
            if !node.op.is_dynamic()
                && let Some(symbol) = symbols_in(&node.op)
                    .iter()
                    .find(|symbol| !is_bound(symbol, &symbols))
            {
                return Err(fail(format!("nothing determines the size {symbol}")));
            }
            node.op
                .regions()
                .into_iter()
                .try_for_each(|region| region.verify_in(&[outer, &[&symbols]].concat()))?;
            for &result in &node.results {
                if std::mem::replace(&mut defined[result.index()], true) {
                    return Err(fail("a result is defined twice".into()));
                }
                if matches!(node.op.class(), Class::Dynamic(_)) {
                    symbols.extend(introduced(self.ty(result)));
                }
                unbound(self.ty(result), &symbols).map_or(Ok(()), |problem| Err(fail(problem)))?;
            }
        }
        match self
            .outputs
            .iter()
            .find(|port| !defined[port.value.index()])
        {
            Some(port) => Err(VerifyError {
                place: port.name.to_string(),
                problem: "the output is undefined".into(),
            }),
            None => Ok(()),
        }
    }
}
