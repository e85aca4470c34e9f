//! Recovers GELU from `x * (1 + erf(..))` and `x * (1 + tanh(..))`, wherever the constants were put.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use schwann_ir::Expr;
use schwann_ir::ops::{BinaryFn, Gelu, UnaryFn};

use super::{as_scaled, either_order, is_close, unscale};

/// The coefficients of `1, x, x^2, x^3`.
type Cubic = [f64; 4];

pub(super) fn recover(expr: Expr<'_>) -> Option<Expr<'_>> {
    either_order(expr, BinaryFn::Mul).find_map(|[x, gate]| {
        let ((x_scale, x), (gate_scale, gate)) = (unscale(x), unscale(gate));
        let [odd_part, _] = either_order(gate, BinaryFn::Add).find(|[_, one]| one.as_scalar() == Some(1.0))?;
        let slope = FRAC_2_PI.sqrt();
        let forms =
            [(UnaryFn::Erf, [0.0, FRAC_1_SQRT_2, 0.0, 0.0]), (UnaryFn::Tanh, [0.0, slope, 0.0, slope * Gelu::CUBIC])];
        let (function, _) = forms.into_iter().find(|&(function, exact)| {
            let found = odd_part.as_unary(function).and_then(|argument| cubic(argument, x, 8));
            found.is_some_and(|found| found.into_iter().zip(exact).all(|(found, exact)| is_close(found, exact)))
        })?;
        // The half may still be to come; the scales then cancel.
        Some(expr.builder().apply(Gelu { tanh: function == UnaryFn::Tanh }, &[x]) * (2.0 * x_scale * gate_scale))
    })
}

/// `expr` as a polynomial in `x`, looking at most `depth` nodes deep.
fn cubic(expr: Expr, x: Expr, depth: usize) -> Option<Cubic> {
    if expr == x {
        return Some([0.0, 1.0, 0.0, 0.0]);
    }
    if let Some(constant) = expr.as_scalar() {
        return Some([constant, 0.0, 0.0, 0.0]);
    }
    let depth = depth.checked_sub(1)?;
    let both = |[a, b]: [Expr; 2]| Some((cubic(a, x, depth)?, cubic(b, x, depth)?));
    if let Some((scale, inner)) = as_scaled(expr) {
        return Some(cubic(inner, x, depth)?.map(|coefficient| coefficient * scale));
    }
    if let Some(terms) = expr.as_binary(BinaryFn::Add) {
        let (a, b) = both(terms)?;
        return Some(std::array::from_fn(|power| a[power] + b[power]));
    }
    let (a, b) = both(expr.as_binary(BinaryFn::Mul)?)?;
    let degree = |p: &Cubic| p.iter().rposition(|&coefficient| coefficient != 0.0).unwrap_or(0);
    (degree(&a) + degree(&b) <= 3).then(|| std::array::from_fn(|power| (0..=power).map(|i| a[i] * b[power - i]).sum()))
}
