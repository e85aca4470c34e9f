//! Builds regions. An ONNX subgraph reads outer values by name; a region is closed, and takes them as operands.

use std::cell::RefCell;

use schwann_ir::{Builder, Expr, Op};

use super::sequence::is_empty_sequence;
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::order;
use crate::proto::GraphProto;
use crate::scope::{Scope, Shared};

/// The most nodes that are repeated for one value. Exporters cut and reorder a weight in a few dozen.
const MAX_REPEATED_NODES: usize = 64;

/// A region under construction, inside a graph whose values live for `'g`.
pub struct Region<'r, 'g> {
    pub builder: &'r Builder,
    passed: RefCell<Vec<Expr<'g>>>,
}

impl<'r, 'g> Region<'r, 'g> {
    pub fn new(builder: &'r Builder) -> Self {
        Self { builder, passed: RefCell::default() }
    }

    /// `outer` as the region sees it. What follows from weights and constants is derived again rather than passed,
    /// so that its elements are still known, and a weight is still frozen and packed once.
    pub fn capture(&self, name: &str, outer: Expr<'g>) -> Expr<'r> {
        let mut allowance = MAX_REPEATED_NODES;
        if outer.as_sizes().is_some() || is_empty_sequence(outer) || is_fixed(outer, &mut allowance) {
            return self.derive(outer);
        }
        self.passed.borrow_mut().push(outer);
        self.builder.input(name, outer.ty())
    }

    fn derive(&self, outer: Expr<'g>) -> Expr<'r> {
        let (op, operands) = outer.definition().expect("an input is passed, never derived");
        self.builder.apply(op, &operands.into_iter().map(|operand| self.derive(operand)).collect::<Vec<_>>())
    }

    /// The outer values that became inputs, in order.
    pub fn into_operands(self) -> Vec<Expr<'g>> {
        self.passed.into_inner()
    }
}

fn is_fixed(value: Expr<'_>, allowance: &mut usize) -> bool {
    let Some((op, operands)) = value.definition().filter(|_| *allowance > 0) else { return false };
    *allowance -= 1;
    let is_computed = !operands.is_empty() && !op.is_dynamic() && value.ty().static_shape().is_some();
    matches!(op, Op::Const(_) | Op::Param(_))
        || (is_computed && operands.into_iter().all(|operand| is_fixed(operand, allowance)))
}

/// A subgraph, with the outer values that the subgraphs of its node read.
pub struct Subgraph<'n, 'g> {
    pub proto: &'n GraphProto,
    pub shared: &'n Shared<'n>,
    captures: Vec<(&'n str, Expr<'g>)>,
}

impl<'n, 'g> Subgraph<'n, 'g> {
    pub fn of(node: &Node<'n, 'g>, attribute: &str) -> Outcome<Self> {
        let captures = order::captures(node.proto).into_iter().map(|name| Ok((name, node.scope.get(name)?)));
        Ok(Self {
            proto: node.graph(attribute)?,
            shared: node.scope.shared,
            captures: captures.collect::<Outcome<_>>()?,
        })
    }

    /// The same subgraph, to be lowered in `region`.
    pub fn inside<'r>(&self, region: &Region<'r, 'g>) -> Subgraph<'n, 'r> {
        let captures = self.captures.iter().map(|&(name, outer)| (name, region.capture(name, outer))).collect();
        Subgraph { proto: self.proto, shared: self.shared, captures }
    }

    /// Adds its nodes to `builder`, which holds its captures, and gives its outputs.
    pub fn lower(&self, builder: &'g Builder, inputs: &[Expr<'g>]) -> Outcome<Vec<Expr<'g>>> {
        builder.check().map_err(|error| error.0)?;
        let declared = &self.proto.input;
        ensure!(declared.len() == inputs.len(), "its subgraph has {} inputs, not {}", declared.len(), inputs.len());
        let mut scope = Scope::new(self.shared, builder);
        self.captures.iter().for_each(|&(name, value)| scope.define(name, value));
        declared.iter().zip(inputs).for_each(|(input, &value)| scope.define(&input.name, value));
        scope.lower(self.proto).map_err(|error| error.to_string())
    }
}
