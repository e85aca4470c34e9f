//! Rules for collectives. A replicated value has its whole cotangent on every rank.

use schwann_decompose::slice::part;
use schwann_ir::ops::{AllGather, AllReduce, ReduceScatter};
use schwann_ir::{Dim, Expr};

pub(super) fn all_gather<'g>(gather: &AllGather, g: Expr<'g>) -> Expr<'g> {
    let AllGather { group, axis, parts } = gather.clone();
    // An all-reduce of which each rank needs only its own slice is a reduce-scatter.
    if let Some((_, [partial])) = g
        .matches::<AllReduce, 1>()
        .filter(|(sum, _)| sum.group == group)
    {
        return g
            .builder()
            .apply(ReduceScatter { group, axis, parts }, &[partial]);
    }
    let mut start = Dim::ZERO;
    for len in &parts[..group.place] {
        start = &start + len;
    }
    part(g, axis, &start, &parts[group.place])
}

pub(super) fn reduce_scatter<'g>(scatter: &ReduceScatter, g: Expr<'g>) -> Expr<'g> {
    let ReduceScatter { group, axis, parts } = scatter.clone();
    g.builder().apply(AllGather { group, axis, parts }, &[g])
}
