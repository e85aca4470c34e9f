//! Checks the axes that a model names, and lines values up with them.

use std::ops::Range;

use schwann_ir::{Dim, Expr, List};

use crate::{Outcome, ensure};

/// The axis of a tensor of `rank` that `axis` names. A negative one counts from the end.
pub fn resolve(axis: i64, rank: usize) -> Outcome<usize> {
    let resolved = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok();
    resolved
        .filter(|&axis| axis < rank)
        .ok_or_else(|| format!("a tensor of rank {rank} has no axis {axis}"))
}

/// Resolves each of `axes` with [`resolve`], and checks that they are distinct.
pub fn resolve_all(axes: &[i64], rank: usize) -> Outcome<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = resolve(axis, rank)?;
        ensure!(
            !resolved.contains(&axis),
            "the axes {} name axis {axis} twice",
            List(axes)
        );
        resolved.push(axis);
    }
    Ok(resolved)
}

/// `shape` without `axes`.
pub fn without(shape: &[Dim], axes: &[usize]) -> Vec<Dim> {
    shape
        .iter()
        .enumerate()
        .filter(|(axis, _)| !axes.contains(axis))
        .map(|(_, size)| size.clone())
        .collect()
}

/// Appends axes of size 1 to `values`, so that it starts at `axis` when it is broadcast to a tensor
/// of `rank`.
pub fn align(values: Expr<'_>, axis: usize, rank: usize) -> Expr<'_> {
    let mut shape = values.shape();
    shape.resize(shape.len().max(rank.saturating_sub(axis)), Dim::ONE);
    values.reshape(&shape)
}

/// Reshapes the adjacent `axes` of `x` to `sizes`.
pub fn regroup<'g>(x: Expr<'g>, axes: Range<usize>, sizes: &[Dim]) -> Expr<'g> {
    let shape = x.shape();
    let before = shape.iter().take(axes.start);
    let after = shape.iter().skip(axes.end);
    x.reshape(
        &before
            .chain(sizes)
            .chain(after)
            .cloned()
            .collect::<Vec<_>>(),
    )
}

/// Makes one axis of the adjacent `axes` of `x`.
pub fn merge(x: Expr<'_>, axes: Range<usize>) -> Expr<'_> {
    let size = axes.clone().fold(Dim::ONE, |size, axis| size * x.dim(axis));
    regroup(x, axes, &[size])
}

/// `x`, with the entries of `axis` in the opposite order.
pub fn reversed(x: Expr<'_>, axis: usize) -> Expr<'_> {
    x.slice(axis, &(x.dim(axis) - Dim::ONE), &x.dim(axis), -1)
}

/// The shape of `x`, which must start with a batch axis and a channel axis.
pub fn image_shape(x: Expr<'_>) -> Outcome<Vec<Dim>> {
    ensure!(
        x.rank() >= 2,
        "expected a batch axis and a channel axis, found {}",
        x.ty()
    );
    Ok(x.shape())
}

/// Division that rounds up, by a positive number.
pub fn ceil_div(size: &Dim, divisor: i64) -> Dim {
    (size + &Dim::from(divisor - 1)).floor_div(&divisor.into())
}

/// Broadcasts `values`, which start at the channel axis, to the shape of `image`.
pub fn per_channel<'g>(values: Expr<'g>, image: Expr<'g>) -> Expr<'g> {
    align(values, 1, image.rank()).broadcast(&image.shape())
}
