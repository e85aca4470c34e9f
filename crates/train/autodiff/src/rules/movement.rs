//! Rules for the operators that move elements: each moves its cotangent back, and sums what it had
//! repeated.

use schwann_decompose::slice::part;
use schwann_decompose::{axes, reduce, widen};
use schwann_ir::ops::{Pad, Scatter, Slice, Update, Windows};
use schwann_ir::{Dim, Expr};

use super::BackwardNode;
use crate::cotangent::unslice;

/// Sums `g` over the axes that a broadcast from `shape` added or repeated.
pub(super) fn summed_to<'g>(g: Expr<'g>, shape: &[Dim]) -> Expr<'g> {
    let added = g.rank() - shape.len();
    let is_repeated =
        |&axis: &usize| axis < added || shape[axis - added].is(1) && !g.dim(axis).is(1);
    let summed = reduce::sum(g, &(0..g.rank()).filter(is_repeated).collect::<Vec<_>>());
    let mut summed = summed.reshape(&summed.shape()[added..]);
    for (axis, size) in shape.iter().enumerate() {
        // Whether this axis was broadcast from size 1 is known only at run time.
        if *size != summed.dim(axis) {
            let repeats = summed.dim(axis).floor_div(&size.larger(&Dim::ONE));
            let split = axes::regroup(summed, axis..axis + 1, &[size.clone(), repeats]);
            summed = axes::merge(reduce::sum(split, &[axis + 1]), axis..axis + 2);
        }
    }
    summed
}

pub(super) fn windows<'g>(windows: &Windows, node: &BackwardNode<'_, 'g>) -> Expr<'g> {
    let g = node.cotangent;
    let &Windows {
        axis,
        size,
        stride,
        dilation,
    } = windows;
    let count = g.dim(axis);
    let len = node.operands[0].dim(axis);
    // Windows that do not overlap need only be laid end to end.
    if dilation == 1 && size == stride {
        let joined = axes::merge(g.move_axis(g.last_axis(), axis + 1), axis..axis + 2);
        return unslice(
            joined,
            &Slice {
                axis,
                start: Dim::ZERO,
                len: joined.dim(axis),
                step: 1,
            },
            &len,
        );
    }
    let tap = |tap: usize| {
        let cotangent =
            part(g, g.last_axis(), &tap.into(), &Dim::ONE).reshape(&g.shape()[..g.last_axis()]);
        unslice(
            cotangent,
            &Slice {
                axis,
                start: (tap * dilation).into(),
                len: count.clone(),
                step: stride as i64,
            },
            &len,
        )
    };
    let mut sum = tap(0);
    for next in 1..size {
        sum = sum + tap(next);
    }
    sum
}

pub(super) fn pad<'g>(pad: &Pad, node: &BackwardNode<'_, 'g>) -> Expr<'g> {
    let mut g = node.cotangent;
    for (axis, size) in node.operands[0].shape().iter().enumerate() {
        g = part(g, axis, &pad.before[axis], size);
    }
    g
}

pub(super) fn concat(axis: usize, node: &mut BackwardNode) {
    let mut start = Dim::ZERO;
    for index in 0..node.operands.len() {
        let len = node.operands[index].dim(axis);
        node.accumulate(index, |node| part(node.cotangent, axis, &start, &len));
        start = start + len;
    }
}

pub(super) fn gather<'g>(axis: usize, node: &mut BackwardNode<'_, 'g>) -> Expr<'g> {
    let x = node.operands[0];
    let indices = node.operand(1);
    let rows = widen(axes::merge(node.cotangent, axis..axis + indices.rank()).move_axis(axis, 0));
    let zeros = rows
        .scalar(0.0)
        .broadcast(&[&[x.dim(axis)], &rows.shape()[1..]].concat());
    let sums = x.builder().apply(
        Scatter {
            axis: 0,
            update: Update::Add,
        },
        &[zeros, axes::merge(indices, 0..indices.rank()), rows],
    );
    sums.move_axis(0, axis).cast(x.dtype())
}
