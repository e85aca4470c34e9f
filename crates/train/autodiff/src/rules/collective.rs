//! Rules for collectives. A value that all ranks have alike has its whole cotangent on each of
//! them.

use schwann_decompose::slice::part;
use schwann_ir::ops::{AllGather, AllReduce, ReduceScatter};
use schwann_ir::{Dim, Expr};

pub(super) fn all_gather<'g>(gather: &AllGather, g: Expr<'g>) -> Expr<'g> {
    let AllGather { group, axis, parts } = gather.clone();
    // Only its own part of that sum is needed.
    if let Some((_, [share])) = g
        .matches::<AllReduce, 1>()
        .filter(|(sum, _)| sum.group == group)
    {
        return g
            .builder()
            .apply(ReduceScatter { group, axis, parts }, &[share]);
    }
    part(
        g,
        axis,
        &parts[..group.place]
            .iter()
            .fold(Dim::ZERO, |start, len| &start + len),
        &parts[group.place],
    )
}

pub(super) fn reduce_scatter<'g>(scatter: &ReduceScatter, g: Expr<'g>) -> Expr<'g> {
    let ReduceScatter { group, axis, parts } = scatter.clone();
    g.builder().apply(AllGather { group, axis, parts }, &[g])
}
