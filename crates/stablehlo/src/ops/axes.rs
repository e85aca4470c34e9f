//! Small rearrangements of axes.

use schwann_ir::{Dim, Expr};

/// The axes below `rank` that are not `taken`.
pub fn others(rank: usize, taken: &[usize]) -> Vec<usize> {
    (0..rank).filter(|axis| !taken.contains(axis)).collect()
}

pub fn sizes_of(x: Expr<'_>, axes: &[usize]) -> Vec<Dim> {
    axes.iter().map(|&axis| x.dim(axis)).collect()
}

/// `x` without `axes`, which have size 1.
pub fn squeeze<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    x.reshape(&sizes_of(x, &others(x.rank(), axes)))
}

/// `x` in `rank` axes, with its own from `first` on.
pub fn align(x: Expr<'_>, first: usize, rank: usize) -> Expr<'_> {
    let mut shape = [vec![Dim::ONE; first], x.shape()].concat();
    shape.resize(rank, Dim::ONE);
    x.reshape(&shape)
}

/// `x` with its axes in the order of their `places`.
pub fn arrange<'g>(x: Expr<'g>, places: &[usize]) -> Expr<'g> {
    let mut perm: Vec<usize> = (0..places.len()).collect();
    perm.sort_by_key(|&axis| places[axis]);
    x.transpose(&perm)
}

/// `len` entries of `axis` from `start`, without a node where that is all of them.
pub fn part<'g>(x: Expr<'g>, axis: usize, start: &Dim, len: &Dim) -> Expr<'g> {
    if start.is(0) && *len == x.dim(axis) { x } else { x.slice(axis, start, len, 1) }
}

pub fn reversed(x: Expr<'_>, axis: usize) -> Expr<'_> {
    x.slice(axis, &(x.dim(axis) - Dim::ONE), &x.dim(axis), -1)
}
