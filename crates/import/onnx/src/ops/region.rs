//! Turns subgraphs, which read outer values by name, into regions.

pub use schwann_decompose::region::*;
use schwann_ir::{Builder, Expr};

use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::order;
use crate::proto::GraphProto;
use crate::scope::{Scope, Shared};

/// A subgraph, with the outer values that the subgraphs of its node read.
pub struct Subgraph<'n, 'g> {
    pub proto: &'n GraphProto,
    pub shared: &'n Shared<'n>,
    captures: Vec<(&'n str, Expr<'g>)>,
}

impl<'n, 'g> Subgraph<'n, 'g> {
    pub fn of(node: &Node<'n, 'g>, attribute: &str) -> Outcome<Self> {
        let captures = order::captures(node.proto)
            .into_iter()
            .map(|name| Ok((name, node.scope.get(name)?)));
        Ok(Self {
            proto: node.graph(attribute)?,
            shared: node.scope.shared,
            captures: captures.collect::<Outcome<_>>()?,
        })
    }

    /// The same subgraph, to be lowered in `region`.
    pub fn inside<'r>(&self, region: &Region<'r, 'g>) -> Subgraph<'n, 'r> {
        let captures = self
            .captures
            .iter()
            .map(|&(name, outer)| (name, region.capture(name, outer)))
            .collect();
        Subgraph {
            proto: self.proto,
            shared: self.shared,
            captures,
        }
    }

    /// Adds its nodes to `builder`, which holds its captures, and gives its outputs.
    pub fn lower(&self, builder: &'g Builder, inputs: &[Expr<'g>]) -> Outcome<Vec<Expr<'g>>> {
        builder.check().map_err(|error| error.0)?;
        let declared = &self.proto.input;
        ensure!(
            declared.len() == inputs.len(),
            "its subgraph has {} inputs, not {}",
            declared.len(),
            inputs.len()
        );
        let mut scope = Scope::new(self.shared, builder);
        for &(name, value) in self.captures.iter() {
            scope.define(name, value);
        }
        for (input, &value) in declared.iter().zip(inputs) {
            scope.define(&input.name, value);
        }
        scope.lower(self.proto).map_err(|error| error.to_string())
    }
}
