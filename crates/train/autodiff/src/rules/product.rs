//! Rules for matrix products and convolutions, whose gradients are more of the same.

use schwann_decompose::conv_transpose::{self, ConvTransposeAxis};
use schwann_decompose::window::FIRST_SPATIAL;
use schwann_decompose::{axes, reduce};
use schwann_ir::ops::{Broadcast, Conv, MatMul, Pad};
use schwann_ir::{Dim, Expr};

use super::Step;

/// `g` with its axes reordered. A product of matrices is taken the other way round instead, so that
/// the gradient of a weight which is stored transposed lies as that does.
pub(super) fn transposed<'g>(g: Expr<'g>, perm: &[usize]) -> Expr<'g> {
    match g.matches::<MatMul, 2>().filter(|_| perm == [1, 0]) {
        Some((_, [a, b])) => b.transpose_matrix().matmul(a.transpose_matrix()),
        None => g.transpose(perm),
    }
}

pub(super) fn matmul(step: &mut Step) {
    let g = step.cotangent;
    let right = step.operands[1];
    let shared = right.matches::<Broadcast, 1>().map(|(_, [matrix])| matrix);
    let Some(matrix) =
        shared.filter(|matrix| matrix.rank() == 2 && right.shape().ends_with(&matrix.shape()))
    else {
        step.give(0, |step| g.matmul(step.operand(1).transpose_matrix()));
        return step.give(1, |step| step.operand(0).transpose_matrix().matmul(g));
    };
    step.give(0, |step| {
        g.matmul(step.sweep.saved(matrix).transpose_matrix())
    });
    // The sum over the batch is part of the depth of one product.
    if step.sweep.passes(right) {
        let rows = |x| axes::merge(x, 0..g.last_axis());
        step.give_to(matrix, |step| {
            rows(step.operand(0)).transpose_matrix().matmul(rows(g))
        });
    } else {
        step.give(1, |step| step.operand(0).transpose_matrix().matmul(g));
    }
}

pub(super) fn conv(conv: &Conv, step: &mut Step) {
    // The gradient of the padding would only be cut off again.
    let padded = step.operands[0].matches::<Pad, 1>().filter(|(pad, [x])| {
        step.sweep.passes(step.operands[0])
            && x.shape()[..FIRST_SPATIAL] == step.operands[0].shape()[..FIRST_SPATIAL]
            && pad.fill == 0.0
    });
    let (x, fronts) = padded.map_or((step.operands[0], None), |(pad, [x])| (x, Some(pad.before)));
    let sizes = step.operands[1]
        .ty()
        .static_shape()
        .expect("filters have a fixed shape")
        .split_off(FIRST_SPATIAL);
    step.give_to(x, |step| {
        let spread = |(axis, &size): (usize, &usize)| ConvTransposeAxis {
            size,
            stride: conv.strides[axis],
            dilation: conv.dilations[axis],
            front: fronts
                .as_ref()
                .map_or(Dim::ZERO, |fronts| fronts[FIRST_SPATIAL + axis].clone()),
            len: x.dim(FIRST_SPATIAL + axis),
        };
        let spreads: Vec<ConvTransposeAxis> = sizes.iter().enumerate().map(spread).collect();
        conv_transpose::convolve(step.cotangent, step.operand(1), None, conv.groups, &spreads)
            .expect("the groups divide the filters")
    });
    step.give(1, |step| filters(conv, &sizes, step));
}

fn filters<'g>(conv: &Conv, sizes: &[usize], step: &mut Step<'_, 'g>) -> Expr<'g> {
    let g = step.cotangent;
    let shape = step.operands[1].shape();
    let rank = step.result.rank();
    let slide = |x: Expr<'g>, axis: usize| {
        x.windows(
            FIRST_SPATIAL + axis,
            sizes[axis],
            conv.strides[axis],
            conv.dilations[axis],
        )
    };
    // `[batch, channels, places.., taps..]`
    let windows = (0..sizes.len()).fold(step.operand(0), slide);
    let groups = Dim::from(conv.groups);
    let taps = Dim::product(&shape[FIRST_SPATIAL..]);

    // With one channel in each group, a product would fill one lane of its vectors.
    if conv.groups > 1 && shape[..FIRST_SPATIAL] == [groups.clone(), Dim::ONE] {
        let others: Vec<usize> = (0..rank).filter(|&axis| axis != 1).collect();
        let tap = |mut place: usize| {
            let own = sizes
                .iter()
                .enumerate()
                .rev()
                .fold(windows, |x, (axis, &size)| {
                    let entry = place % size;
                    place /= size;
                    x.slice(rank + axis, &entry.into(), &Dim::ONE, 1)
                });
            reduce::sum(own.reshape(&g.shape()) * g, &others).reshape(&[groups.clone(), Dim::ONE])
        };
        return g
            .builder()
            .concat(&(0..sizes.iter().product()).map(tap).collect::<Vec<_>>(), 1)
            .reshape(&shape);
    }

    // `[groups, batch * places, ..]` with the channels last, where they lie.
    let outputs = shape[0].floor_div(&groups);
    let depth = &g.dim(0) * &Dim::product(&g.shape()[FIRST_SPATIAL..]);
    let rows = |x: Expr<'g>, channels: &Dim, width: Dim| {
        let grouped = axes::regroup(x, 1..2, &[groups.clone(), channels.clone()]);
        grouped.move_axis(2, x.rank()).move_axis(1, 0).reshape(&[
            groups.clone(),
            depth.clone(),
            width,
        ])
    };
    let sums = rows(g, &outputs, outputs.clone())
        .transpose_matrix()
        .matmul(rows(windows, &shape[1], &taps * &shape[1]));
    sums.reshape(
        &[
            &shape[..1],
            &shape[FIRST_SPATIAL..],
            &shape[1..FIRST_SPATIAL],
        ]
        .concat(),
    )
    .move_axis(rank - 1, 1)
}
