//! Recovers softmax from `exp(x - max(x)) / sum(exp(x - max(x)))`, along any axis.

use schwann_ir::Expr;
use schwann_ir::ops::{BinaryFn, Reduction, Softmax, UnaryFn};

use super::settle;

pub(super) fn recover(expr: Expr<'_>) -> Option<Expr<'_>> {
    let [powers, total] = expr.as_binary(BinaryFn::Div)?;
    let [x, largest] = powers.as_unary(UnaryFn::Exp)?.as_binary(BinaryFn::Sub)?;
    let (summed, axis) = total.unbroadcast().as_reduced(Reduction::Sum)?;
    let is_softmax =
        summed == powers && largest.unbroadcast().as_reduced(Reduction::Max)? == (x, axis);
    let last = x.last_axis();
    is_softmax.then(|| {
        expr.builder()
            .apply(Softmax {}, &[settle(x.move_axis(axis, last))])
            .move_axis(last, axis)
    })
}
