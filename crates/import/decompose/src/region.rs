//! Builds regions. A region is closed, and takes the outer values that it reads as operands.

use std::cell::RefCell;
use std::collections::HashMap;

use schwann_ir::ops::SequenceConstruct;
use schwann_ir::{Builder, Container, DType, Dim, Expr, Op, Type, Value};

/// The most nodes that are rematerialized for one captured value. Exporters slice and reorder a
/// weight in a few dozen.
const MAX_REMATERIALIZED_NODES: usize = 64;

/// A region under construction, inside a graph whose values live for `'g`.
pub struct Region<'r, 'g> {
    /// The builder of the region's own graph.
    pub builder: &'r Builder,
    passed: RefCell<Vec<Expr<'g>>>,
    /// The region's inputs, by name and outer value.
    inputs: RefCell<HashMap<(String, Value), Expr<'r>>>,
}

impl<'r, 'g> Region<'r, 'g> {
    /// A region that has captured nothing yet.
    pub fn new(builder: &'r Builder) -> Self {
        Self {
            builder,
            passed: RefCell::default(),
            inputs: RefCell::default(),
        }
    }

    /// `outer` as the region sees it. What follows from weights and constants is rematerialized
    /// rather than passed, so that its elements are still known, and a weight is still frozen and
    /// packed once.
    pub fn capture(&self, name: &str, outer: Expr<'g>) -> Expr<'r> {
        let mut budget = MAX_REMATERIALIZED_NODES;
        if outer.as_sizes().is_some() || is_empty_sequence(outer) || is_fixed(outer, &mut budget) {
            return self.rematerialize(outer);
        }
        *self
            .inputs
            .borrow_mut()
            .entry((name.into(), outer.value()))
            .or_insert_with(|| {
                self.passed.borrow_mut().push(outer);
                self.builder.input(name, outer.ty())
            })
    }

    fn rematerialize(&self, outer: Expr<'g>) -> Expr<'r> {
        let (op, operands) = outer
            .definition()
            .expect("an input is passed, never rematerialized");
        self.builder.apply(
            op,
            &operands
                .into_iter()
                .map(|operand| self.rematerialize(operand))
                .collect::<Vec<_>>(),
        )
    }

    /// The outer values that became inputs, in order.
    pub fn into_operands(self) -> Vec<Expr<'g>> {
        self.passed.into_inner()
    }
}

fn is_fixed(value: Expr<'_>, budget: &mut usize) -> bool {
    let Some((op, operands)) = value.definition().filter(|_| *budget > 0) else {
        return false;
    };
    *budget -= 1;
    let is_computed =
        !operands.is_empty() && !op.is_dynamic() && value.ty().static_shape().is_some();
    matches!(op, Op::Const(_) | Op::Param(_))
        || (is_computed
            && operands
                .into_iter()
                .all(|operand| is_fixed(operand, budget)))
}

/// The type of a container. Its tensors have their own sizes, so one symbol that is never bound
/// stands for all.
pub fn container_type(container: Container, dtype: DType, rank: usize) -> Type {
    Type {
        dtype,
        shape: vec![Dim::symbol("?"); rank],
        container: Some(container),
    }
}

/// A container of type `ty` that holds `items`.
pub fn collect<'g>(builder: &'g Builder, ty: &Type, items: &[Expr<'g>]) -> Expr<'g> {
    builder.apply(SequenceConstruct { ty: ty.clone() }, items)
}

/// Whether it is a sequence that is known to hold nothing.
pub fn is_empty_sequence(value: Expr<'_>) -> bool {
    value
        .matches::<SequenceConstruct, 0>()
        .is_some_and(|(op, [])| op.ty.container == Some(Container::Sequence))
}
