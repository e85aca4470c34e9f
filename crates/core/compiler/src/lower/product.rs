//! Lowers matrix products and convolutions, which share one kernel.

use schwann_cpu::{Factors, Formula, Product, Stencil, Taps};
use schwann_ir::ops::Conv;
use schwann_ir::{DType, Dim, Node, Type};

use super::Lowering;
use super::compressed::Compressed;
use super::elementwise::Epilogue;
use super::narrow::Encoded;
use super::placement::{channels_last, with_channels_last};
use crate::precision::weight_behind;
use crate::view::{row_major, with_innermost};
use crate::{Storage, View};

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, node: &Node, epilogue: Epilogue) -> View {
        let left = self.operand(node, 0);
        let right = self.operand(node, 1);
        let [m, n] = [left.rank() - 2, left.rank() - 1];
        let output = self.destination_with_rows(epilogue.result, &row_major(left.rank()));
        let arithmetic = self.arithmetic(node, &left.shape[n]);

        let (axes, batch_axes) = matrix_axes(&right);
        let left = self.encode(&left.select(&axes), arithmetic.left);
        let left = Encoded {
            words: self.with_contiguous(&left.words, n),
            ..left
        };
        let epilogue = epilogue.arranged(|input| input.select(&axes));
        let format = self
            .goal
            .precision
            .format_for(self.graph, node, self.goal.target);
        if let Some(compressed) = Compressed::right_of(self.graph, node, format) {
            let (right, steps) = self.pack_compressed(&compressed, &right.shape[m]);
            let kernel =
                |formula: &Formula| Product::compressed("matmul", compressed.compression, formula);
            self.emit_product(
                kernel,
                arithmetic.factors,
                output.select(&axes),
                left,
                (right, steps),
                epilogue,
            );
            return output;
        }
        // An input, such as a live weight of PyTorch, comes from memory in each run. A packed copy
        // would go back there.
        if arithmetic.is_f32()
            && matches!(
                self.segment.buffers[right.buffer].storage,
                Storage::Input(_)
            )
        {
            let right = right.select(&[&axes[..batch_axes], &[m, n]].concat());
            let kernel = |formula: &Formula| Product::packing("matmul", formula);
            self.emit_product(
                kernel,
                Factors::F32,
                output.select(&axes),
                left,
                (vec![right], None),
                epilogue,
            );
            return output;
        }
        let columns = right.select(&[&axes[..batch_axes], &[n, m]].concat());
        let columns = if arithmetic.is_f32() {
            Encoded::plain(columns)
        } else {
            self.encode(&columns, arithmetic.right)
        };
        self.multiply(
            "matmul",
            arithmetic.factors,
            output.select(&axes),
            [left, columns],
            batch_axes,
            epilogue,
        );
        output
    }

    pub(super) fn conv(&mut self, node: &Node, conv: &Conv, epilogue: Epilogue) -> View {
        let x = self.operand(node, 0);
        let filters = self.operand(node, 1);
        let rank = x.rank();
        let arithmetic = self.arithmetic(node, &filters.shape[1]);
        let output = self.destination_with_rows(epilogue.result, &channels_last(rank));
        let x = self.with_contiguous(&x, 1);
        let tile = self.winograd_tile(conv, &filters, &output, arithmetic);
        if let Some(tile) = tile.filter(|_| weight_behind(self.graph, node.operands[1]).is_some()) {
            self.winograd(tile, &x, &filters, &output, epilogue);
            return output;
        }

        let windows = |images: &View| windows(images, conv, &output, &filters);
        if arithmetic.is_f32()
            && conv.groups > 1
            && filters.shape[..2] == [conv.groups.into(), Dim::ONE]
        {
            let windows = windows(&with_channels_last(&x));
            let weights = filters.select(&(2..rank).chain([0]).collect::<Vec<_>>());
            let weights = self
                .with_contiguous(&weights, rank - 2)
                .broadcast(&windows.shape);
            let (formula, operands) = epilogue.arranged(with_channels_last).attach(vec![
                with_channels_last(&output),
                windows,
                weights,
            ]);
            self.emit(Stencil::new(Taps::Weighted, &formula), operands);
            return output;
        }

        let width = filters.shape[0]
            .as_size()
            .expect("filters have a fixed shape")
            / conv.groups;
        if arithmetic.is_f32() && width < conv.groups && 2 * width <= self.goal.target.lanes() {
            self.conv_across_groups(conv, &x, &filters, &output, epilogue);
            return output;
        }

        let (merged, groups) = self.merge_narrow_groups(filters.clone(), conv.groups);
        let channels = &merged.shape[1];
        let group_filters = merged.shape[0].floor_div(&groups);
        let grouped = |view: &View, len: &Dim| by_group(view, &groups, len);
        let taps = Dim::product(&filters.shape[2..])
            .as_size()
            .expect("filters have a fixed shape");
        let left = if taps == 1 {
            let windows = windows(&grouped(&x, channels));
            self.encode(
                &windows.select(&(0..rank).chain([windows.rank() - 1]).collect::<Vec<_>>()),
                arithmetic.left,
            )
        } else {
            let images = self.encode_images(&grouped(&x, channels), arithmetic.left, taps);
            Encoded {
                words: windows(&images.words),
                ..images
            }
        };
        // [group, filters of the group, taps.., channels of the group]
        let columns = merged
            .split(0, &groups, &group_filters)
            .select(&with_innermost(&row_major(rank + 1), 2));
        let columns = if arithmetic.is_f32() {
            Encoded::plain(columns)
        } else {
            self.encode_filters(&columns, arithmetic.right)
        };
        let epilogue = epilogue.arranged(|input| grouped(input, &group_filters));
        self.multiply(
            "conv",
            arithmetic.factors,
            grouped(&output, &group_filters),
            [left, columns],
            1,
            epilogue,
        );
        output
    }

    /// A convolution whose groups have too few filters to fill a vector. Each lane takes a group
    /// instead.
    fn conv_across_groups(
        &mut self,
        conv: &Conv,
        x: &View,
        filters: &View,
        output: &View,
        epilogue: Epilogue,
    ) {
        let rank = x.rank();
        let groups = Dim::from(conv.groups);
        let width = filters.shape[0].floor_div(&groups);
        // From `[batch, channels, space..]` to `[batch, space.., channels of the group, group]`.
        let groups_last = |view: &View, len: &Dim| {
            let axes: Vec<usize> = [0].into_iter().chain(3..=rank).chain([2, 1]).collect();
            view.split(1, &groups, len).select(&axes)
        };
        let images = self.densify(&groups_last(x, &filters.shape[1]));
        // [batch, places.., channels of the group, group, taps..]
        let mut windows = images;
        for (axis, (&stride, &dilation)) in conv.strides.iter().zip(&conv.dilations).enumerate() {
            windows = windows.windows(
                axis + 1,
                &output.shape[axis + 2],
                &filters.shape[axis + 2],
                stride,
                dilation,
            );
        }
        // [batch, places.., filter of the group, channels of the group, taps.., group]
        let windows = windows.select(&with_innermost(&row_major(windows.rank()), rank));
        let windows = windows.insert(rank - 1, &width, Dim::ZERO);
        let weights = filters
            .split(0, &groups, &width)
            .select(&with_innermost(&row_major(rank + 1), 0));
        let weights = self.densify(&weights).broadcast(&windows.shape);
        let result = groups_last(output, &width);
        let sums = self.whole(
            Storage::Temporary,
            &Type::new(DType::F32, result.shape.clone()),
        );

        // The points of a line share their weights, so the filter goes outside the last place.
        let by_line = |view: &View| {
            let mut axes = row_major(view.rank());
            axes.swap(rank - 2, rank - 1);
            view.select(&axes)
        };
        let operands = vec![by_line(&sums), by_line(&windows), by_line(&weights)];
        self.emit(Stencil::new(Taps::Weighted, &Formula::default()), operands);
        self.apply(
            epilogue.arranged(|input| groups_last(input, &width)),
            result,
            sums,
        );
    }

    /// Multiplies `[batch.., rows.., depth..]` by the columns `[batch.., columns, depth..]`.
    fn multiply(
        &mut self,
        label: &'static str,
        factors: Factors,
        output: View,
        [left, columns]: [Encoded; 2],
        batch_axes: usize,
        epilogue: Epilogue,
    ) {
        let right = columns.words.select(&with_innermost(
            &row_major(columns.words.rank()),
            batch_axes,
        ));
        let right = (
            vec![self.pack(&right, batch_axes)],
            columns
                .steps
                .map(|steps| steps.select(&row_major(batch_axes + 1))),
        );
        self.emit_product(
            |formula| Product::new(label, factors, formula),
            factors,
            output,
            left,
            right,
            epilogue,
        );
    }

    /// The right factor comes as the operands that stand for it, and the steps of its columns if it
    /// has any.
    fn emit_product(
        &mut self,
        kernel: impl Fn(&Formula) -> Product,
        factors: Factors,
        output: View,
        left: Encoded,
        (right, column_steps): (Vec<View>, Option<View>),
        mut epilogue: Epilogue,
    ) {
        let own_instructions = epilogue.instructions.len();
        if let (Some(row_steps), Some(column_steps)) = (&left.steps, &column_steps) {
            epilogue = epilogue.after(self.rescaling(
                factors,
                &output.shape,
                [row_steps, column_steps],
                &right[0],
            ));
        }
        let rescaling = epilogue.instructions.len() - own_instructions;
        let (formula, operands) = epilogue.attach([vec![output, left.words], right].concat());
        self.emit(kernel(&formula).with_unnamed(rescaling), operands);
    }

    /// Joins groups of integers whose filters would leave most of a vector empty, with zeros
    /// between them. Gives the filters and the number of groups that remain. Floats are never
    /// joined, since zero times infinity is NaN.
    fn merge_narrow_groups(&mut self, filters: View, groups: usize) -> (View, Dim) {
        let width = filters.shape[0].floor_div(&groups.into());
        let channels = &filters.shape[1];
        let room = self.goal.target.lanes() / width.as_size().unwrap_or(usize::MAX).max(1);
        let joined = (2..=room).rfind(|&joined| groups.is_multiple_of(joined));
        let Some(joined) = joined.filter(|_| filters.dtype.is_integer()) else {
            return (filters, groups.into());
        };
        let remaining = Dim::from(groups / joined);
        let joined = Dim::from(joined);

        let mut ty = Type::new(filters.dtype, filters.shape.clone());
        ty.shape[1] = channels * &joined;
        let merged = self.whole(Storage::Temporary, &ty);
        self.fill(&merged, 0.0);
        // [remaining group, joined group, filter, channel, taps..]
        let by_group = |view: &View| {
            view.split(0, &groups.into(), &width)
                .split(0, &remaining, &joined)
        };
        let mut diagonal = by_group(&merged).slice(3, &Dim::ZERO, channels, 1);
        diagonal.strides[1] = &diagonal.strides[1] + &(channels * &merged.strides[1]);
        self.copy(&diagonal, &by_group(&filters));
        (merged, remaining)
    }

    /// Copies `[batch.., depth.., columns]` into the panels `[batch.., panels, depth, width]` that
    /// [`Product`] reads.
    pub(super) fn pack(&mut self, right: &View, batch_axes: usize) -> View {
        let widest = self.goal.target.panel_width();
        // Panels of even width waste the fewest lanes.
        let width = match right.shape[right.rank() - 1].as_size() {
            Some(columns @ 1..) => columns
                .div_ceil(columns.div_ceil(widest))
                .next_multiple_of(self.goal.target.lanes()),
            _ => widest,
        };
        self.pack_by(right, batch_axes, width.into())
    }

    /// As [`Self::pack`], with panels of `width`.
    pub(super) fn pack_by(&mut self, right: &View, batch_axes: usize, width: Dim) -> View {
        let column_axis = right.rank() - 1;
        let columns = &right.shape[column_axis];
        let full = columns.floor_div(&width);
        let panels = (columns + &(&width - &Dim::ONE)).floor_div(&width);
        let (batch, depth) = right.shape[..column_axis].split_at(batch_axes);
        let shape = |depth: &[Dim]| {
            [
                batch,
                std::slice::from_ref(&panels),
                depth,
                std::slice::from_ref(&width),
            ]
            .concat()
        };
        let packed = self.whole(Storage::Temporary, &Type::new(right.dtype, shape(depth)));

        // Both sides as [batch.., depth.., panels, width], which is `right` with its columns split.
        let mut axes = row_major(packed.rank());
        axes[batch_axes..=column_axis].rotate_left(1);
        let to = packed.select(&axes);
        let done = &full * &width;
        self.copy(
            &to.slice(column_axis, &Dim::ZERO, &full, 1),
            &right.split(column_axis, &full, &width),
        );

        // The columns that are left fill the front of one more panel.
        let rest = columns - &done;
        let last_panel =
            to.slice(column_axis, &full, &Dim::ONE, 1)
                .slice(column_axis + 1, &Dim::ZERO, &rest, 1);
        self.copy(
            &last_panel,
            &right
                .slice(column_axis, &done, &rest, 1)
                .split(column_axis, &Dim::ONE, &rest),
        );
        View::dense(packed.buffer, packed.dtype, &shape(&[Dim::product(depth)]))
    }
}

/// The axes of a matrix product as `[batch.., rows.., columns]`, and the number of the first kind.
/// Leading axes along which its `right` factor repeats are just more rows.
pub(super) fn matrix_axes(right: &View) -> (Vec<usize>, usize) {
    let (rows, batch): (Vec<usize>, Vec<usize>) =
        (0..right.rank() - 2).partition(|&axis| right.repeats(axis));
    (
        [&batch[..], &rows, &[right.rank() - 2, right.rank() - 1]].concat(),
        batch.len(),
    )
}

/// `[batch, channels, space..]` as `[group, batch, space.., channels of the group]`.
pub(super) fn by_group(view: &View, groups: &Dim, channels: &Dim) -> View {
    let axes: Vec<usize> = [1, 0]
        .into_iter()
        .chain(3..=view.rank())
        .chain([2])
        .collect();
    view.split(1, groups, channels).select(&axes)
}

/// `[.., space.., channels]` as `[.., places.., taps.., channels]`.
pub(super) fn windows(images: &View, conv: &Conv, output: &View, filters: &View) -> View {
    let first = images.rank() - 1 - conv.strides.len();
    let slide = |view: View, axis: usize| {
        let count = &output.shape[axis + 2];
        let taps = &filters.shape[axis + 2];
        view.windows(
            first + axis,
            count,
            taps,
            conv.strides[axis],
            conv.dilations[axis],
        )
    };
    let windows = (0..conv.strides.len()).fold(images.clone(), slide);
    windows.select(&with_innermost(
        &row_major(windows.rank()),
        images.rank() - 1,
    ))
}
