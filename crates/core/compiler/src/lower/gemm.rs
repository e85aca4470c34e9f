//! Views that make batched matmuls and convolutions look like a GEMM, without a copy.

use schwann_ir::Dim;
use schwann_ir::ops::Conv;
use schwann_plan::{View, row_major, with_innermost};

/// The axes of a matmul, sorted for a GEMM.
pub struct MatMulAxes {
    /// The axes of the left operand or the output, in the order `[batch.., M.., K or N]`.
    pub order: Vec<usize>,
    /// The number of batch axes.
    pub batch_axes: usize,
}

impl MatMulAxes {
    /// Leading axes along which the `right` operand is broadcast count as more rows.
    pub fn of(right: &View) -> Self {
        let rank = right.rank();
        let (rows, batch): (Vec<usize>, Vec<usize>) =
            (0..rank - 2).partition(|&axis| right.repeats(axis));
        Self {
            order: [&batch[..], &rows, &[rank - 2, rank - 1]].concat(),
            batch_axes: batch.len(),
        }
    }

    /// The right operand as `[batch.., K, N]`.
    pub fn right_by_rows(&self, right: &View) -> View {
        let rank = right.rank();
        right.select(&[&self.order[..self.batch_axes], &[rank - 2, rank - 1]].concat())
    }

    /// The right operand as `[batch.., N, K]`.
    pub fn right_by_columns(&self, right: &View) -> View {
        let rank = right.rank();
        right.select(&[&self.order[..self.batch_axes], &[rank - 1, rank - 2]].concat())
    }
}

/// The order of `[batch, channels, space..]` that has the channels innermost.
pub fn channels_last(rank: usize) -> Vec<usize> {
    with_innermost(&row_major(rank), 1)
}

/// `[batch, channels, space..]` as `[batch, space.., channels]`.
pub fn with_channels_last(view: &View) -> View {
    view.select(&channels_last(view.rank()))
}

/// `[batch, channels, space..]` as `[group, batch, space.., channels of the group]`.
pub fn by_group(view: &View, groups: &Dim, channels: &Dim) -> View {
    let mut axes = vec![1, 0];
    axes.extend(3..=view.rank());
    axes.push(2);
    view.split(1, groups, channels).select(&axes)
}

/// im2col as a view: `[.., space.., channels]` as `[.., positions.., taps.., channels]`. `output`
/// and `filters` are the convolution's own, and give the sizes.
pub fn conv_windows(images: &View, conv: &Conv, output: &View, filters: &View) -> View {
    let channel_axis = images.rank() - 1;
    let first = channel_axis - conv.strides.len();
    let mut windows = images.clone();
    for (axis, (&stride, &dilation)) in conv.strides.iter().zip(&conv.dilations).enumerate() {
        let positions = &output.shape[axis + 2];
        let taps = &filters.shape[axis + 2];
        windows = windows.windows(first + axis, positions, taps, stride, dilation);
    }
    windows.select(&with_innermost(&row_major(windows.rank()), channel_axis))
}
