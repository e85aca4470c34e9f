//! Recovers swish from `x` times its sigmoid, or times its ramp from -3 to 3.

use schwann_ir::Expr;
use schwann_ir::ops::{BinaryFn, Swish, UnaryFn};

use super::polynomial::cubic;
use super::{is_close, unscale};

pub(super) fn recover<'g>(expr: Expr<'g>) -> Option<Expr<'g>> {
    expr.as_either_order(BinaryFn::Mul).find_map(|[x, gate]| {
        if gate.as_unary(UnaryFn::Sigmoid) == Some(x) {
            return Some(x.builder().apply(Swish { hard: false }, &[x]));
        }
        // The ramp may rise to any height, such as 6, and be scaled down before or after the
        // product.
        let (scale, ramp) = unscale(gate);
        let bound = |expr: Expr<'g>, function| {
            expr.as_either_order(function)
                .find_map(|[inner, bound]| Some((inner, bound.as_scalar()?)))
        };
        let (floored, height) = bound(ramp, BinaryFn::Min)?;
        let (line, floor) = bound(floored, BinaryFn::Max)?;
        let is_ramp = cubic(line, x)?
            .into_iter()
            .zip([0.5, 1.0 / 6.0, 0.0, 0.0])
            .all(|(found, exact)| is_close(found, exact * height));
        let is_hard_swish = is_ramp && floor == 0.0 && height > 0.0 && x.dtype().is_float();
        is_hard_swish.then(|| x.builder().apply(Swish { hard: true }, &[x]) * (scale * height))
    })
}
