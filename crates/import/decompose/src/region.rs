//! Builds regions. A region is closed, and takes the outer values that it reads as operands.

use std::cell::RefCell;
use std::collections::HashMap;

use schwann_ir::ops::SequenceConstruct;
use schwann_ir::{Builder, Container, DType, Dim, Expr, Op, Type, Value};

/// The most nodes that are repeated for one value. Exporters cut and reorder a weight in a few
/// dozen.
const MAX_REPEATED_NODES: usize = 64;

/// A region under construction, inside a graph whose values live for `'g`.
pub struct Region<'r, 'g> {
    /// That of the region itself.
    pub builder: &'r Builder,
    passed: RefCell<Vec<Expr<'g>>>,
    /// By their names and their outer values.
    inputs: RefCell<HashMap<(String, Value), Expr<'r>>>,
}

impl<'r, 'g> Region<'r, 'g> {
    /// One that has read nothing from outside yet.
    pub fn new(builder: &'r Builder) -> Self {
        Self {
            builder,
            passed: RefCell::default(),
            inputs: RefCell::default(),
        }
    }

    /// `outer` as the region sees it. What follows from weights and constants is derived again
    /// rather than passed, so that its elements are still known, and a weight is still frozen and
    /// packed once.
    pub fn capture(&self, name: &str, outer: Expr<'g>) -> Expr<'r> {
        let mut allowance = MAX_REPEATED_NODES;
        if outer.as_sizes().is_some() || is_empty_sequence(outer) || is_fixed(outer, &mut allowance)
        {
            return self.derive(outer);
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

    fn derive(&self, outer: Expr<'g>) -> Expr<'r> {
        let (op, operands) = outer
            .definition()
            .expect("an input is passed, never derived");
        self.builder.apply(
            op,
            &operands
                .into_iter()
                .map(|operand| self.derive(operand))
                .collect::<Vec<_>>(),
        )
    }

    /// The outer values that became inputs, in order.
    pub fn into_operands(self) -> Vec<Expr<'g>> {
        self.passed.into_inner()
    }
}

fn is_fixed(value: Expr<'_>, allowance: &mut usize) -> bool {
    let Some((op, operands)) = value.definition().filter(|_| *allowance > 0) else {
        return false;
    };
    *allowance -= 1;
    let is_computed =
        !operands.is_empty() && !op.is_dynamic() && value.ty().static_shape().is_some();
    matches!(op, Op::Const(_) | Op::Param(_))
        || (is_computed
            && operands
                .into_iter()
                .all(|operand| is_fixed(operand, allowance)))
}

/// The type of a container. Its tensors have their own sizes, so one symbol that is never bound
/// stands for all.
pub fn holding(container: Container, dtype: DType, rank: usize) -> Type {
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
