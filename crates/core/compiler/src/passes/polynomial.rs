//! Reads arithmetic on one value as a polynomial, so that a rule need not know every spelling.

use schwann_ir::Expr;
use schwann_ir::ops::BinaryFn;

use super::as_scaled;

/// The coefficients of `1, x, x^2, x^3`.
type Cubic = [f64; 4];

/// `expr` as a polynomial in `x`.
pub(super) fn cubic(expr: Expr, x: Expr) -> Option<Cubic> {
    within(expr, x, 8)
}

/// Looks at most `depth` nodes deep.
fn within(expr: Expr, x: Expr, depth: usize) -> Option<Cubic> {
    if expr == x {
        return Some([0.0, 1.0, 0.0, 0.0]);
    }
    if let Some(constant) = expr.as_scalar() {
        return Some([constant, 0.0, 0.0, 0.0]);
    }
    let depth = depth.checked_sub(1)?;
    let both = |[a, b]: [Expr; 2]| Some((within(a, x, depth)?, within(b, x, depth)?));
    if let Some((scale, inner)) = as_scaled(expr) {
        return Some(within(inner, x, depth)?.map(|coefficient| coefficient * scale));
    }
    if let Some(terms) = expr.as_binary(BinaryFn::Add) {
        let (a, b) = both(terms)?;
        return Some(std::array::from_fn(|power| a[power] + b[power]));
    }
    let (a, b) = both(expr.as_binary(BinaryFn::Mul)?)?;
    let degree = |p: &Cubic| {
        p.iter()
            .rposition(|&coefficient| coefficient != 0.0)
            .unwrap_or(0)
    };
    (degree(&a) + degree(&b) <= 3)
        .then(|| std::array::from_fn(|power| (0..=power).map(|i| a[i] * b[power - i]).sum()))
}
