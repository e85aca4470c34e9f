//! Softmax and the normalizations. The composites of the IR work on the last axis, so rows are
//! brought there.

use schwann_ir::ops::{Comparison, Norm, UnaryFn};
use schwann_ir::{Dim, Expr};

use crate::math::log1p;
use crate::{axes, reduce};

/// Log-softmax along `axis`. The largest entry's term, 1, is kept out of the sum and added by
/// `log1p`, so that a small loss does not round to 0.
pub fn log_softmax_along(x: Expr<'_>, axis: usize) -> Expr<'_> {
    let shifted = x - reduce::max(x, &[axis]);
    let is_largest = shifted
        .compare(Comparison::Equal, x.scalar(0.0))
        .cast(x.dtype());
    let ties = reduce::sum(is_largest, &[axis]) - 1.0;
    shifted - log1p(reduce::sum(shifted.unary(UnaryFn::Exp) - is_largest, &[axis]) + ties)
}

/// Merges `axis` and all later axes into one.
pub fn merge_from(x: Expr<'_>, axis: usize) -> Expr<'_> {
    let mut shape = x.shape();
    let row = Dim::product(&shape.split_off(axis.min(shape.len())));
    shape.push(row);
    x.reshape(&shape)
}

/// Normalizes over `axis` and all later axes. The gain and the bias broadcast to those axes.
pub fn normalize<'g>(
    norm: &Norm,
    x: Expr<'g>,
    axis: usize,
    gain: Option<Expr<'g>>,
    bias: Option<Expr<'g>>,
) -> Expr<'g> {
    let row_shape: Vec<Dim> = x.shape().into_iter().skip(axis).collect();
    let row = |given: Option<Expr<'g>>, neutral| match given {
        Some(values) => merge_from(values.broadcast(&row_shape), 0),
        None => x.scalar(neutral).broadcast(&[Dim::product(&row_shape)]),
    };
    x.builder()
        .apply(
            norm.clone(),
            &[merge_from(x, axis), row(gain, 1.0), row(bias, 0.0)],
        )
        .reshape(&x.shape())
}

/// `x * factor + shift`, with one factor and one shift for each channel (axis 1).
pub fn scale_channels<'g>(x: Expr<'g>, factor: Expr<'g>, shift: Expr<'g>) -> Expr<'g> {
    x * axes::per_channel(factor, x) + axes::per_channel(shift, x)
}

/// Normalizes each of the `groups` of an image's channels. The result is `[batch, groups, rest]`.
pub fn normalize_groups(x: Expr<'_>, groups: usize, eps: f64) -> Expr<'_> {
    let row = x.dim(1).floor_div(&groups.into()) * Dim::product(x.shape().iter().skip(2));
    normalize(
        &Norm {
            centered: true,
            eps,
        },
        x.reshape(&[x.dim(0), groups.into(), row]),
        2,
        None,
        None,
    )
}

/// The mean and the variance of each channel of an image.
pub fn channel_statistics(x: Expr<'_>) -> [Expr<'_>; 2] {
    let others: Vec<usize> = (0..x.rank()).filter(|&axis| axis != 1).collect();
    let centered_x = x - x.mean(&others);
    [x, centered_x * centered_x].map(|values| values.mean(&others).reshape(&[x.dim(1)]))
}

/// Batch normalization, as one factor and one shift for each channel.
pub fn normalize_channels<'g>(
    x: Expr<'g>,
    [gain, bias, mean, variance]: [Expr<'g>; 4],
    eps: f64,
) -> Expr<'g> {
    let factor = gain / (variance + eps).unary(UnaryFn::Sqrt);
    scale_channels(x, factor, bias - mean * factor)
}
