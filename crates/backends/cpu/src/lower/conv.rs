//! Lowers convolutions, and picks their algorithm: Winograd, depthwise, or implicit GEMM.

use schwann_compiler::lower::{
    Epilogue, by_group, channels_last, conv_windows, with_channels_last,
};
use schwann_compiler::weight_behind;
use schwann_ir::ops::Conv;
use schwann_ir::{DType, Dim, Node};
use schwann_plan::{Compute, Expression, View, row_major, with_innermost};

use super::Lowering;
use super::quantize::{Arithmetic, Encoded};

/// A convolution with its operands. The images have contiguous channels.
pub(super) struct Convolution<'a> {
    pub op: &'a Conv,
    pub x: View,
    pub filters: View,
    pub output: View,
}

impl Convolution<'_> {
    fn windows(&self, images: &View) -> View {
        conv_windows(images, self.op, &self.output, &self.filters)
    }
}

impl Lowering<'_, '_> {
    pub fn conv(&mut self, node: &Node, op: &Conv, epilogue: Epilogue) -> View {
        let x = self.builder.operand(node, 0);
        let filters = self.builder.operand(node, 1);
        let arithmetic = self.arithmetic(node, &filters.shape[1]);
        let order = channels_last(x.rank());
        let conv = Convolution {
            op,
            output: self.builder.destination_with_rows(epilogue.result, &order),
            x: self.builder.with_contiguous(&x, 1),
            filters,
        };

        let filter_count = conv.filters.shape[0].as_size();
        let group_filters = filter_count.expect("filters have a fixed shape") / op.groups;
        let is_depthwise = op.groups > 1 && conv.filters.shape[..2] == [op.groups.into(), Dim::ONE];
        let has_narrow_groups =
            group_filters < op.groups && 2 * group_filters <= self.target.lanes();
        if let Some(tile) = conv.winograd_tile(arithmetic)
            && weight_behind(self.builder.graph(), node.operands[1]).is_some()
        {
            self.winograd(&conv, tile, epilogue);
        } else if arithmetic.is_f32() && is_depthwise {
            self.depthwise_conv(&conv, epilogue);
        } else if arithmetic.is_f32() && has_narrow_groups {
            self.conv_across_groups(&conv, epilogue);
        } else {
            self.implicit_gemm(&conv, arithmetic, epilogue);
        }
        conv.output
    }

    /// A GEMM whose left operand is a view of overlapping windows, so no im2col buffer is made.
    fn implicit_gemm(&mut self, conv: &Convolution, arithmetic: Arithmetic, epilogue: Epilogue) {
        let rank = conv.x.rank();
        let (filters, groups) = self.merge_narrow_groups(&conv.filters, conv.op.groups);
        let group_filters = filters.shape[0].floor_div(&groups);
        let images = by_group(&conv.x, &groups, &filters.shape[1]);
        let taps = Dim::product(&filters.shape[2..]).as_size();
        let taps = taps.expect("filters have a fixed shape");
        let left = if taps == 1 {
            let windows = conv.windows(&images);
            let without_taps: Vec<usize> = (0..rank).chain([windows.rank() - 1]).collect();
            self.encode(&windows.select(&without_taps), arithmetic.left)
        } else {
            let mut images = self.encode_images(&images, arithmetic.left, taps);
            images.words = conv.windows(&images.words);
            images
        };

        // `[group, filters of the group, taps.., channels of the group]`
        let columns = with_channels_last(&filters).split(0, &groups, &group_filters);
        let columns = if arithmetic.is_f32() {
            Encoded::plain(columns)
        } else {
            self.encode_filters(&columns, arithmetic.right)
        };
        let right = self.pack_columns(columns, 1, arithmetic.dot_type);
        let grouped = |view: &View| by_group(view, &groups, &group_filters);
        let epilogue = epilogue.arranged(grouped);
        self.emit_gemm("conv", grouped(&conv.output), left, right, epilogue);
    }

    fn depthwise_conv(&mut self, conv: &Convolution, epilogue: Epilogue) {
        let rank = conv.x.rank();
        let windows = conv.windows(&with_channels_last(&conv.x));
        let taps_then_channels: Vec<usize> = (2..rank).chain([0]).collect();
        let weights = conv.filters.select(&taps_then_channels);
        let weights = self.builder.with_contiguous(&weights, rank - 2);
        let weights = weights.broadcast(&windows.shape);
        let own = vec![with_channels_last(&conv.output), windows, weights];
        let (epilogue, operands) = epilogue.arranged(with_channels_last).attach(own);
        self.builder
            .emit(Compute::DepthwiseConv(epilogue), operands);
    }

    /// A convolution whose groups have too few filters to fill a vector. Each lane takes a group
    /// instead, as in a depthwise one.
    fn conv_across_groups(&mut self, conv: &Convolution, epilogue: Epilogue) {
        let Convolution {
            op,
            x,
            filters,
            output,
        } = conv;
        let rank = x.rank();
        let groups = Dim::from(op.groups);
        let group_filters = filters.shape[0].floor_div(&groups);
        // From `[batch, channels, space..]` to `[batch, space.., channels of the group, group]`.
        let groups_last = |view: &View, len: &Dim| {
            let axes: Vec<usize> = [0].into_iter().chain(3..=rank).chain([2, 1]).collect();
            view.split(1, &groups, len).select(&axes)
        };

        // `[batch, positions.., channels of the group, group, taps..]`
        let mut windows = self.builder.densify(&groups_last(x, &filters.shape[1]));
        for (axis, (&stride, &dilation)) in op.strides.iter().zip(&op.dilations).enumerate() {
            let positions = &output.shape[axis + 2];
            let taps = &filters.shape[axis + 2];
            windows = windows.windows(axis + 1, positions, taps, stride, dilation);
        }
        // `[batch, positions.., filter of the group, channels of the group, taps.., group]`
        let windows = windows
            .select(&with_innermost(&row_major(windows.rank()), rank))
            .insert(rank - 1, &group_filters, Dim::ZERO);
        let weights = filters
            .split(0, &groups, &group_filters)
            .select(&with_innermost(&row_major(rank + 1), 0));
        let weights = self.builder.densify(&weights).broadcast(&windows.shape);
        let result = groups_last(output, &group_filters);
        let sums = self.builder.temporary(&result.ty().with_dtype(DType::F32));

        // The positions of a line share their weights, so the filter axis goes outside that line.
        let by_line = |view: &View| {
            let mut axes = row_major(view.rank());
            axes.swap(rank - 2, rank - 1);
            view.select(&axes)
        };
        let operands = vec![by_line(&sums), by_line(&windows), by_line(&weights)];
        self.builder
            .emit(Compute::DepthwiseConv(Expression::new()), operands);
        let epilogue = epilogue.arranged(|input| groups_last(input, &group_filters));
        self.builder.apply_epilogue(epilogue, result, sums);
    }

    /// Joins groups of integers whose filters would leave most of a vector empty, with zeros
    /// between them. Returns the filters and the number of groups that remain. Floats are never
    /// joined, since zero times infinity is NaN.
    fn merge_narrow_groups(&mut self, filters: &View, groups: usize) -> (View, Dim) {
        let group_filters = filters.shape[0].floor_div(&groups.into());
        let channels = &filters.shape[1];
        let room = self.target.lanes() / group_filters.as_size().unwrap_or(usize::MAX).max(1);
        let joined = (2..=room).rfind(|&joined| groups.is_multiple_of(joined));
        let Some(joined) = joined.filter(|_| filters.dtype.is_integer()) else {
            return (filters.clone(), groups.into());
        };
        let remaining = Dim::from(groups / joined);
        let joined = Dim::from(joined);

        let mut ty = filters.ty();
        ty.shape[1] = channels * &joined;
        let merged = self.builder.temporary(&ty);
        self.builder.fill(&merged, 0.0);
        // `[remaining group, joined group, filter, channel, taps..]`
        let split = |view: &View| {
            view.split(0, &groups.into(), &group_filters)
                .split(0, &remaining, &joined)
        };
        let mut diagonal = split(&merged).slice(3, &Dim::ZERO, channels, 1);
        diagonal.strides[1] = &diagonal.strides[1] + &(channels * &merged.strides[1]);
        self.builder.copy(&diagonal, &split(filters));
        (merged, remaining)
    }
}
