//! Gathers and scatters.

use schwann_ir::ops::{ArgSort, Scatter, Update};
use schwann_ir::{DType, Dim, Expr, Tensor};

use crate::axes;
use crate::math::is_negative;
use crate::slice::part;

/// NumPy's `take_along_axis`: gathers along one axis, by `indices` of the same rank.
pub fn take_along<'g>(x: Expr<'g>, indexed: usize, indices: Expr<'g>) -> Expr<'g> {
    gather_at(x, &element_coordinates(x, indexed, indices))
}

/// For each axis of `x`, the positions that `indices` of the same rank stand for.
pub fn element_coordinates<'g>(x: Expr<'g>, indexed: usize, indices: Expr<'g>) -> Vec<Expr<'g>> {
    let coordinates = (0..x.rank()).map(|axis| {
        if axis == indexed {
            return checked(indices, &x.dim(axis));
        }
        let own_indices = part(
            x.builder().iota(&x.dim(axis)),
            0,
            &Dim::ZERO,
            &indices.dim(axis),
        );
        axes::align(own_indices, axis, x.rank())
    });
    coordinates.collect()
}

/// `indices` counted from the front. One that is out of range fails here; in a flat position it
/// could go unnoticed.
pub fn checked<'g>(indices: Expr<'g>, size: &Dim) -> Expr<'g> {
    indices.builder().iota(size).gather(0, indices)
}

/// `indices` for an operator whose negative ones do not count from the end. Negative indices become
/// `i64::MIN`, which is out of range for every axis.
pub fn non_negative(indices: Expr<'_>) -> Expr<'_> {
    let indices = indices.cast(DType::I64);
    is_negative(indices).select(
        indices
            .builder()
            .constant(Tensor::from_ints(DType::I64, &[], [i64::MIN.into()])),
        indices,
    )
}

/// Flattens the leading axes of `x`, one for each of `coordinates`. Also gives the flat positions
/// that the coordinates name, broadcast together.
fn flatten_at<'g>(x: Expr<'g>, coordinates: &[Expr<'g>]) -> (Expr<'g>, Expr<'g>) {
    let shape = x.shape();
    let (indexed, kept) = shape.split_at(coordinates.len());
    let mut positions = coordinates[0];
    for (&coordinate, size) in coordinates.iter().zip(indexed).skip(1) {
        positions = positions * x.builder().size(size) + coordinate;
    }
    (
        x.reshape(&[&[Dim::product(indexed)], kept].concat()),
        positions,
    )
}

/// The entries of the leading axes of `x` at `coordinates`.
pub fn gather_at<'g>(x: Expr<'g>, coordinates: &[Expr<'g>]) -> Expr<'g> {
    let (flat, positions) = flatten_at(x, coordinates);
    flat.gather(0, positions)
}

/// `x` with `updates` at the `coordinates` of its leading axes.
pub fn write_at<'g>(
    x: Expr<'g>,
    coordinates: &[Expr<'g>],
    updates: Expr<'g>,
    update: Update,
) -> Expr<'g> {
    let (flat, positions) = flatten_at(x, coordinates);
    let count = [positions.ty().count()];
    let updates = updates.reshape(&[&count, &x.shape()[coordinates.len()..]].concat());
    x.builder()
        .apply(
            Scatter { axis: 0, update },
            &[flat, positions.reshape(&count), updates],
        )
        .reshape(&x.shape())
}

/// The first `count` entries of `axis` in sorted order, and their indices.
pub fn sorted_prefix<'g>(x: Expr<'g>, axis: usize, count: &Dim, descending: bool) -> [Expr<'g>; 2] {
    let last = x.last_axis();
    let order = x
        .builder()
        .apply(ArgSort { descending }, &[x.move_axis(axis, last)]);
    let locations = part(order, last, &Dim::ZERO, count).move_axis(last, axis);
    [take_along(x, axis, locations), locations]
}
