//! Recovers GELU from `x * (1 + erf(..))` and `x * (1 + tanh(..))`, wherever the constants were
//! put.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use schwann_ir::Expr;
use schwann_ir::ops::{BinaryFn, Gelu, UnaryFn};

use super::polynomial::cubic;
use super::{is_close, unscale};

pub(super) fn recover(expr: Expr<'_>) -> Option<Expr<'_>> {
    expr.as_either_order(BinaryFn::Mul).find_map(|[x, gate]| {
        let (x_scale, x) = unscale(x);
        let (gate_scale, gate) = unscale(gate);
        let [odd_part, _] = gate
            .as_either_order(BinaryFn::Add)
            .find(|[_, one]| one.as_scalar() == Some(1.0))?;
        let slope = FRAC_2_PI.sqrt();
        let forms = [
            (UnaryFn::Erf, [0.0, FRAC_1_SQRT_2, 0.0, 0.0]),
            (UnaryFn::Tanh, [0.0, slope, 0.0, slope * Gelu::CUBIC]),
        ];
        let (function, _) = forms.into_iter().find(|&(function, exact)| {
            let found = odd_part
                .as_unary(function)
                .and_then(|argument| cubic(argument, x));
            found.is_some_and(|found| {
                found
                    .into_iter()
                    .zip(exact)
                    .all(|(found, exact)| is_close(found, exact))
            })
        })?;
        // The factor 0.5 may be applied later; the two scales then cancel.
        Some(
            expr.builder().apply(
                Gelu {
                    tanh: function == UnaryFn::Tanh,
                },
                &[x],
            ) * (2.0 * x_scale * gate_scale),
        )
    })
}
