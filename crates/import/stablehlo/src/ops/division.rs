//! Division. It truncates, so JAX corrects the result to round down; between sizes that becomes one
//! symbolic floor division again.

use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};
use schwann_ir::{Dim, Expr};

use super::math::{binary, is_below, is_equal, sign};
use super::slice::as_size;
use crate::error::Outcome;
use crate::node::Node;

pub fn divide<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [a, b] = node.exactly()?;
    Ok(dividing(node, BinaryFn::Div, a, b, || {
        schwann_decompose::math::bitwise_not(a.scalar(0.0))
    }))
}

pub fn remainder<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [a, b] = node.exactly()?;
    Ok(dividing(node, BinaryFn::Rem, a, b, || a))
}

/// Programs divide integers by zero and then discard the result, so that must not fail. `by_zero`
/// is XLA's result.
fn dividing<'g>(
    node: &Node,
    function: BinaryFn,
    a: Expr<'g>,
    b: Expr<'g>,
    by_zero: impl Fn() -> Expr<'g>,
) -> Expr<'g> {
    let sizes = as_size(a)
        .zip(as_size(b))
        .filter(|(_, b)| !b.is(0) && Dim::ZERO.is_at_most(b));
    if sizes.is_some() {
        node.shared.divided_sizes.replace(sizes);
    } else if a.dtype().is_integer() && b.as_scalar().is_none_or(|divisor| divisor == 0.0) {
        let is_zero = is_equal(b, 0.0);
        return is_zero.select(
            by_zero(),
            binary(function, [a, is_zero.select(b.scalar(1.0), b)]),
        );
    }
    binary(function, [a, b])
}

/// What the operands of a `select` give, if it is JAX's correction of the latest division of sizes.
/// That division has been folded, so it is made again; a builder shares equal nodes.
pub fn rounded_down<'g>(node: &Node<'_, 'g>, choice: [Expr<'g>; 3]) -> Option<Expr<'g>> {
    let truncated = as_size(choice[2])
        .map(|_| choice[2])
        .filter(|x| x.rank() == 0 && x.dtype().is_integer())?;
    let (dividend, divisor) = node.shared.divided_sizes.borrow().clone()?;
    let value = |size: &Dim| node.builder.size(size).cast(truncated.dtype());
    let differ = |a: Expr<'g>, b| a.compare(Comparison::Equal, b).unary(UnaryFn::Not);
    let a = value(&dividend);
    let b = value(&divisor);
    let floor = dividend.floor_div(&divisor);
    let quotient = a / b;
    let rest = a.binary(BinaryFn::Rem, b);
    let unless_exact =
        |differs: Expr<'g>| differs.binary(BinaryFn::And, differ(rest, rest.scalar(0.0)));
    if choice
        == [
            unless_exact(differ(sign(a), sign(b))),
            quotient - 1.0,
            quotient,
        ]
    {
        return Some(value(&floor));
    }
    let is_modulo = choice
        == [
            unless_exact(differ(is_below(rest, 0.0), is_below(b, 0.0))),
            rest + b,
            rest,
        ];
    is_modulo.then(|| value(&(dividend - floor * divisor)))
}
