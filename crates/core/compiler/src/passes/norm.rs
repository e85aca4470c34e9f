//! Recovers layer and RMS normalization, first bare and then with the gain and the bias that
//! follow.

use schwann_ir::Expr;
use schwann_ir::ops::{BinaryFn, Norm, Reduction, UnaryFn};

use super::{is_close, settle, unscale};

/// `x / sqrt(mean(x * x) + eps)`, where `x` may be some `y - mean(y)`.
pub(super) fn recover(expr: Expr<'_>) -> Option<Expr<'_>> {
    let times_reciprocal = expr
        .as_either_order(BinaryFn::Mul)
        .filter_map(|[x, factor]| {
            let [one, divisor] = factor.unbroadcast().as_binary(BinaryFn::Div)?;
            (one.as_scalar() == Some(1.0)).then_some([x, divisor])
        });
    expr.as_binary(BinaryFn::Div)
        .into_iter()
        .chain(times_reciprocal)
        .find_map(|[x, divisor]| {
            let radicand = divisor.unbroadcast().as_unary(UnaryFn::Sqrt)?;
            let (power, eps) = radicand
                .as_either_order(BinaryFn::Add)
                .find_map(|[power, eps]| Some((power, eps.as_scalar()?)))?;
            if row_mean(power)?.as_binary(BinaryFn::Mul)? != [x, x] {
                return None;
            }
            let raw = x
                .as_binary(BinaryFn::Sub)
                .filter(|[y, mean]| row_mean(mean.unbroadcast()) == Some(*y))
                .map(|[y, _]| y);
            let [gain, bias] =
                [1.0, 0.0].map(|value| x.scalar(value).broadcast(&[x.dim(x.last_axis())]));
            Some(x.builder().apply(
                Norm {
                    centered: raw.is_some(),
                    eps,
                },
                &[raw.unwrap_or(x), gain, bias],
            ))
        })
}

/// `x`, if `expr` is the mean of `x` along the last axis.
fn row_mean(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (scale, sum) = unscale(expr);
    let (x, axis) = sum.as_reduced(Reduction::Sum)?;
    (axis == x.last_axis() && is_close(scale * x.dim(axis).as_const()? as f64, 1.0)).then_some(x)
}

/// A row vector that multiplies a bare norm is its gain; one that is added to a norm without bias
/// is its bias.
pub(super) fn absorb_affine(expr: Expr<'_>) -> Option<Expr<'_>> {
    [BinaryFn::Mul, BinaryFn::Add]
        .into_iter()
        .find_map(|function| {
            expr.as_either_order(function).find_map(|[normal, other]| {
                let (norm, [x, gain, bias]) = normal.matches::<Norm, 3>()?;
                let vector = other.unbroadcast();
                let row = gain.shape();
                let is_row = vector.shape().ends_with(&row) && vector.ty().count() == row[0];
                if !is_row
                    || bias.as_scalar() != Some(0.0)
                    || function == BinaryFn::Mul && gain.as_scalar() != Some(1.0)
                {
                    return None;
                }
                let vector = settle(vector.reshape(&row));
                let operands = match function {
                    BinaryFn::Mul => [x, vector, bias],
                    _ => [x, gain, vector],
                };
                Some(x.builder().apply(norm, &operands))
            })
        })
}
