//! Builds regions. A StableHLO region reads outer values by name; one of the IR is closed, and takes them as operands.

use std::cell::RefCell;

use schwann_ir::{Builder, Expr, Op};

/// The most nodes that are repeated for one value.
const MAX_REPEATED_NODES: usize = 64;

/// A region under construction, inside a graph whose values live for `'g`.
pub struct Region<'r, 'g> {
    builder: &'r Builder,
    passed: RefCell<Vec<Expr<'g>>>,
}

impl<'r, 'g> Region<'r, 'g> {
    pub fn new(builder: &'r Builder) -> Self {
        Self { builder, passed: RefCell::default() }
    }

    pub fn capture(&self, outer: Expr<'g>) -> Expr<'r> {
        let mut allowance = MAX_REPEATED_NODES;
        if outer.as_sizes().is_some() || is_fixed(outer, &mut allowance) {
            return self.derive(outer);
        }
        self.passed.borrow_mut().push(outer);
        self.builder.input(format!("outer{}", self.passed.borrow().len()), outer.ty())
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
