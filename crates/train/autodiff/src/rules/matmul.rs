//! Rules for matmuls and convolutions, whose gradients are matmuls and convolutions too.

use schwann_decompose::conv_transpose::{self, ConvTransposeAxis};
use schwann_decompose::window::FIRST_SPATIAL;
use schwann_decompose::{axes, reduce};
use schwann_ir::ops::{Broadcast, Conv, MatMul, Pad};
use schwann_ir::{Dim, Expr};

use super::BackwardNode;

/// `g` with its axes reordered. The transpose of a matmul `A B` is computed as `Bᵀ Aᵀ`, so that the
/// gradient of a weight that is stored transposed comes out in the weight's layout.
pub(super) fn transposed<'g>(g: Expr<'g>, perm: &[usize]) -> Expr<'g> {
    match g.matches::<MatMul, 2>().filter(|_| perm == [1, 0]) {
        Some((_, [a, b])) => b.transpose_matrix().matmul(a.transpose_matrix()),
        None => g.transpose(perm),
    }
}

pub(super) fn matmul(node: &mut BackwardNode) {
    let g = node.cotangent;
    let right = node.operands[1];
    let shared = right.matches::<Broadcast, 1>().map(|(_, [matrix])| matrix);
    let Some(matrix) =
        shared.filter(|matrix| matrix.rank() == 2 && right.shape().ends_with(&matrix.shape()))
    else {
        node.accumulate(0, |node| g.matmul(node.operand(1).transpose_matrix()));
        return node.accumulate(1, |node| node.operand(0).transpose_matrix().matmul(g));
    };
    node.accumulate(0, |node| {
        g.matmul(node.pass.saved(matrix).transpose_matrix())
    });
    // The batch axes are merged into K, so that one matmul also sums over them.
    if node.pass.traverses(right) {
        let rows = |x| axes::merge(x, 0..g.last_axis());
        node.accumulate_into(matrix, |node| {
            rows(node.operand(0)).transpose_matrix().matmul(rows(g))
        });
    } else {
        node.accumulate(1, |node| node.operand(0).transpose_matrix().matmul(g));
    }
}

pub(super) fn conv(conv: &Conv, node: &mut BackwardNode) {
    // The gradient of the padding would only be cut off again.
    let padded = node.operands[0].matches::<Pad, 1>().filter(|(pad, [x])| {
        node.pass.traverses(node.operands[0])
            && x.shape()[..FIRST_SPATIAL] == node.operands[0].shape()[..FIRST_SPATIAL]
            && pad.fill == 0.0
    });
    let (x, front_pads) = match padded {
        Some((pad, [x])) => (x, Some(pad.before)),
        None => (node.operands[0], None),
    };
    let sizes = node.operands[1]
        .ty()
        .static_shape()
        .expect("filters have a fixed shape")
        .split_off(FIRST_SPATIAL);
    node.accumulate_into(x, |node| {
        let spatial_axis = |(axis, &size): (usize, &usize)| ConvTransposeAxis {
            size,
            stride: conv.strides[axis],
            dilation: conv.dilations[axis],
            front: front_pads.as_ref().map_or(Dim::ZERO, |front_pads| {
                front_pads[FIRST_SPATIAL + axis].clone()
            }),
            len: x.dim(FIRST_SPATIAL + axis),
        };
        let spatial_axes: Vec<ConvTransposeAxis> =
            sizes.iter().enumerate().map(spatial_axis).collect();
        conv_transpose::convolve(
            node.cotangent,
            node.operand(1),
            None,
            conv.groups,
            &spatial_axes,
        )
        .expect("the groups divide the filters")
    });
    node.accumulate(1, |node| filter_gradient(conv, &sizes, node));
}

/// The gradient of a convolution's filters, whose spatial sizes are `sizes`.
fn filter_gradient<'g>(conv: &Conv, sizes: &[usize], node: &mut BackwardNode<'_, 'g>) -> Expr<'g> {
    let g = node.cotangent;
    let shape = node.operands[1].shape();
    let rank = node.result.rank();
    // `[batch, channels, positions.., taps..]`
    let mut windows = node.operand(0);
    for (axis, &size) in sizes.iter().enumerate() {
        windows = windows.windows(
            FIRST_SPATIAL + axis,
            size,
            conv.strides[axis],
            conv.dilations[axis],
        );
    }
    let groups = Dim::from(conv.groups);
    let taps = Dim::product(&shape[FIRST_SPATIAL..]);

    // For a depthwise convolution a matmul would use one SIMD lane, so each tap is a multiply and a
    // sum.
    if conv.groups > 1 && shape[..FIRST_SPATIAL] == [groups.clone(), Dim::ONE] {
        let others: Vec<usize> = (0..rank).filter(|&axis| axis != 1).collect();
        let mut columns = Vec::new();
        for tap in 0..sizes.iter().product::<usize>() {
            let mut inputs = windows;
            let mut rest = tap;
            for (axis, &size) in sizes.iter().enumerate().rev() {
                inputs = inputs.slice(rank + axis, &(rest % size).into(), &Dim::ONE, 1);
                rest /= size;
            }
            let sums = reduce::sum(inputs.reshape(&g.shape()) * g, &others);
            columns.push(sums.reshape(&[groups.clone(), Dim::ONE]));
        }
        return g.builder().concat(&columns, 1).reshape(&shape);
    }

    // `[groups, batch * positions, ..]` with the channels last, as they are in memory.
    let outputs = shape[0].floor_div(&groups);
    let k = &g.dim(0) * &Dim::product(&g.shape()[FIRST_SPATIAL..]);
    let rows = |x: Expr<'g>, channels: &Dim, width: Dim| {
        let grouped = axes::regroup(x, 1..2, &[groups.clone(), channels.clone()]);
        grouped
            .move_axis(2, x.rank())
            .move_axis(1, 0)
            .reshape(&[groups.clone(), k.clone(), width])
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
