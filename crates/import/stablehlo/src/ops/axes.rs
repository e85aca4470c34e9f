//! Works with the lists of axes that dimension numbers give.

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

/// `x` with its axes in the order of their `positions`.
pub fn arrange<'g>(x: Expr<'g>, positions: &[usize]) -> Expr<'g> {
    let mut perm: Vec<usize> = (0..positions.len()).collect();
    perm.sort_by_key(|&axis| positions[axis]);
    x.transpose(&perm)
}
