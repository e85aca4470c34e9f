//! Reductions. The reduced axes keep a size of 1.

use schwann_ir::ops::{BinaryFn, Comparison, Reduction, UnaryFn};
use schwann_ir::{DType, Expr};

use crate::{axes, widen};

/// Reduces the given axes to size 1.
pub type Reducer = for<'g> fn(Expr<'g>, &[usize]) -> Expr<'g>;

/// The sum.
pub fn sum<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    x.reduce(Reduction::Sum, axes)
}

/// The largest.
pub fn max<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    x.reduce(Reduction::Max, axes)
}

/// The mean.
pub fn mean<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    widen(x).mean(axes).cast(x.dtype())
}

/// The L2 norm.
pub fn l2_norm<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    let real = as_real(x);
    sum(real * real, axes).unary(UnaryFn::Sqrt).cast(x.dtype())
}

/// The logarithm of the sum.
pub fn log_sum<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    sum(as_real(x), axes).unary(UnaryFn::Log).cast(x.dtype())
}

/// Log-sum-exp. It shifts by the largest entry so that no exponential overflows; but not by an
/// infinity, which would give NaN.
pub fn log_sum_exp<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    let real = as_real(x);
    let largest = max(real, axes);
    let is_finite = largest
        .unary(UnaryFn::Abs)
        .compare(Comparison::Less, real.scalar(f64::INFINITY));
    let shift = is_finite.select(largest, real.scalar(0.0));
    (log_sum((real - shift).unary(UnaryFn::Exp), axes) + shift).cast(x.dtype())
}

fn as_real(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_float() {
        widen(x)
    } else {
        x.cast(DType::F64)
    }
}

/// Argmax or argmin: the first or last index of the extreme entry. NaN counts as extreme, as in
/// NumPy.
pub fn arg_extreme(x: Expr<'_>, axis: usize, extreme: Reduction, takes_last: bool) -> Expr<'_> {
    let mut is_extreme = x.compare(Comparison::Equal, x.reduce(extreme, &[axis]));
    if x.dtype().is_float() {
        is_extreme = is_extreme.binary(BinaryFn::Or, x.is_nan());
    }
    let positions = axes::align(x.builder().iota(&x.dim(axis)), axis, x.rank());
    let pick = if takes_last {
        Reduction::Max
    } else {
        Reduction::Min
    };
    is_extreme
        .select(positions, positions.scalar(pick.identity()))
        .reduce(pick, &[axis])
}
