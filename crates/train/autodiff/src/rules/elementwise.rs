//! Rules for the unary and binary elementwise operators.

use std::f64::consts::FRAC_2_SQRT_PI;

use schwann_decompose::math::sign;
use schwann_ir::Expr;
use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};

use super::{BackwardNode, guarded, is_zero, only_where};

pub(super) fn unary<'g>(function: UnaryFn, node: &mut BackwardNode<'_, 'g>) -> Expr<'g> {
    let g = node.cotangent;
    let one = node.cotangent.scalar(1.0);
    // Whichever of the two the rule does not read is dead code, and is not kept.
    let x = node.operand(0);
    let y = node.result();
    match function {
        UnaryFn::Neg => -g,
        UnaryFn::Abs => g * sign(x),
        // Zero at zero, so that the norm of a zero vector has a finite gradient.
        UnaryFn::Sqrt => is_zero(y).select(g.scalar(0.0), guarded(g, g / (y + y))),
        UnaryFn::Exp => guarded(g, g * y),
        UnaryFn::Log => guarded(g, g / x),
        UnaryFn::Tanh => g * (one - y * y),
        UnaryFn::Sigmoid => g * y * (one - y),
        UnaryFn::Erf => g * (-(x * x)).unary(UnaryFn::Exp) * FRAC_2_SQRT_PI,
        UnaryFn::Sin => g * x.unary(UnaryFn::Cos),
        UnaryFn::Cos => -(g * x.unary(UnaryFn::Sin)),
        UnaryFn::Asin => guarded(g, g / (one - x * x).unary(UnaryFn::Sqrt)),
        UnaryFn::Acos => guarded(g, -g / (one - x * x).unary(UnaryFn::Sqrt)),
        UnaryFn::Atan => g / (one + x * x),
        UnaryFn::Floor | UnaryFn::Ceil | UnaryFn::Round | UnaryFn::Not => g * 0.0,
    }
}

/// The contribution to the cotangent of operand `side`, which is 0 or 1.
pub(super) fn binary<'g>(
    function: BinaryFn,
    side: usize,
    node: &mut BackwardNode<'_, 'g>,
) -> Expr<'g> {
    let g = node.cotangent;
    let [a, b] = [0, 1].map(|index| node.operand(index));
    let y = node.result();
    match (function, side) {
        (BinaryFn::Add, _) | (BinaryFn::Sub | BinaryFn::Rem, 0) => g,
        (BinaryFn::Sub, _) => -g,
        (BinaryFn::Mul, _) => g * [b, a][side],
        (BinaryFn::Div, 0) if b.as_scalar().is_some() => g / b,
        (BinaryFn::Div, 0) => guarded(g, g / b),
        (BinaryFn::Div, _) => guarded(g, -g * y / b),
        (BinaryFn::Rem, _) => g * ((y - a) / b).unary(UnaryFn::Round),
        (BinaryFn::Pow, 0) => guarded(g * b, g * b * a.binary(BinaryFn::Pow, b - 1.0)),
        (BinaryFn::Pow, _) => guarded(g * y, g * y * a.unary(UnaryFn::Log)),
        (BinaryFn::Max | BinaryFn::Min, _) => {
            let own = [a, b][side];
            let other = [b, a][side];
            let beats = |x: Expr<'g>, rival: Expr<'g>| match function {
                BinaryFn::Max => rival.compare(Comparison::Less, x),
                _ => x.compare(Comparison::Less, rival),
            };
            // A constant takes the ties, as in ReLU. The result alone then gives the mask, so the
            // operand need not be saved.
            if other.as_scalar().is_some() {
                return only_where(beats(y, other), g);
            }
            beats(own, other).select(
                g,
                only_where(own.compare(Comparison::Equal, other), g * 0.5),
            )
        }
        (BinaryFn::And | BinaryFn::Or | BinaryFn::Xor, _) => unreachable!("they take no floats"),
    }
}
