//! Lowers matrix products and convolutions, which share one kernel.

use schwann_ir::ops::Conv;
use schwann_ir::{Dim, Node, Type};
use schwann_kernels::{Product, Stencil, Taps};

use super::Lowering;
use super::elementwise::Epilogue;
use super::placement::{channels_last, with_channels_last};
use crate::view::row_major;
use crate::{Storage, View};

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, node: &Node, epilogue: Epilogue) -> View {
        let (left, right) = (self.operand(node, 0), self.operand(node, 1));
        let matrix = [left.rank() - 2, left.rank() - 1];
        let output = self.destination_with_rows(epilogue.result, &row_major(left.rank()));
        let left = self.with_contiguous(&left, matrix[1]);

        // Leading axes along which the right factor repeats are just more rows.
        let (rows, batch): (Vec<usize>, Vec<usize>) = (0..matrix[0]).partition(|&axis| right.repeats(axis));
        let right = self.pack(&right.select(&[&batch[..], &matrix].concat()), batch.len());
        let axes = [&batch[..], &rows, &matrix].concat();
        let (formula, operands) =
            epilogue.attach(vec![output.select(&axes), left.select(&axes), right], |input| input.select(&axes));
        self.emit(Product::new("matmul", &formula), operands);
        output
    }

    pub(super) fn conv(&mut self, node: &Node, conv: &Conv, epilogue: Epilogue) -> View {
        let (x, filters) = (self.operand(node, 0), self.operand(node, 1));
        let rank = x.rank();
        let output = self.destination_with_rows(epilogue.result, &channels_last(rank));
        let x = self.with_contiguous(&x, 1);
        if self.winograd_pays(conv, &filters, &output) {
            self.winograd(&x, &filters, &output, epilogue);
            return output;
        }

        // [batch, channels, places.., taps..]
        let windows = (2..rank).fold(x, |view, axis| {
            view.windows(
                axis,
                &output.shape[axis],
                &filters.shape[axis],
                conv.strides[axis - 2],
                conv.dilations[axis - 2],
            )
        });
        if conv.groups > 1 && filters.shape[..2] == [conv.groups.into(), Dim::ONE] {
            let windows = with_channels_last(&windows);
            let weights = filters.select(&(2..rank).chain([0]).collect::<Vec<_>>());
            let weights = self.with_contiguous(&weights, rank - 2).broadcast(&windows.shape);
            let (formula, operands) =
                epilogue.attach(vec![with_channels_last(&output), windows, weights], with_channels_last);
            self.emit(Stencil::new(Taps::Weighted, &formula), operands);
            return output;
        }

        let (filters, groups) = self.merge_narrow_groups(filters, conv.groups);
        let (channels, group_filters) = (&filters.shape[1], filters.shape[0].floor_div(&groups));
        // [batch, channels, rest..] as [group, batch, rest.., channels of the group]
        let grouped = |view: &View, len: &Dim| {
            let axes: Vec<usize> = [1, 0].into_iter().chain(3..=view.rank()).chain([2]).collect();
            view.split(1, &groups, len).select(&axes)
        };
        // [group, taps.., channels of the group, filters of the group]
        let filter_axes: Vec<usize> = [0].into_iter().chain(3..=rank).chain([2, 1]).collect();
        let right = self.pack(&filters.split(0, &groups, &group_filters).select(&filter_axes), 1);
        let (formula, operands) = epilogue
            .attach(vec![grouped(&output, &group_filters), grouped(&windows, channels), right], |input| {
                grouped(input, &group_filters)
            });
        self.emit(Product::new("conv", &formula), operands);
        output
    }

    /// Joins groups whose filters would leave most of a vector empty, with zeros between them. Gives the filters and
    /// the number of groups that remain.
    fn merge_narrow_groups(&mut self, filters: View, groups: usize) -> (View, Dim) {
        let (width, channels) = (filters.shape[0].floor_div(&groups.into()), &filters.shape[1]);
        let room = self.target.lanes() / width.as_size().unwrap_or(usize::MAX).max(1);
        let Some(joined) = (2..=room).rfind(|&joined| groups.is_multiple_of(joined)) else {
            return (filters, groups.into());
        };
        let (remaining, joined) = (Dim::from(groups / joined), Dim::from(joined));

        let mut ty = Type::new(filters.dtype, filters.shape.clone());
        ty.shape[1] = channels * &joined;
        let merged = self.whole(Storage::Temporary, &ty);
        self.fill(&merged, 0.0);
        // [remaining group, joined group, filter, channel, taps..]
        let by_group = |view: &View| view.split(0, &groups.into(), &width).split(0, &remaining, &joined);
        let mut diagonal = by_group(&merged).slice(3, &Dim::ZERO, channels, 1);
        diagonal.strides[1] = &diagonal.strides[1] + &(channels * &merged.strides[1]);
        self.copy(&diagonal, &by_group(&filters));
        (merged, remaining)
    }

    /// Copies `[batch.., depth.., columns]` into the panels `[batch.., panels, depth, width]` that [`Product`] reads.
    pub(super) fn pack(&mut self, right: &View, batch_axes: usize) -> View {
        let (column_axis, widest) = (right.rank() - 1, self.target.panel_width());
        let columns = &right.shape[column_axis];
        // Panels of even width waste the fewest lanes.
        let width = Dim::from(match columns.as_size() {
            Some(columns @ 1..) => columns.div_ceil(columns.div_ceil(widest)).next_multiple_of(self.target.lanes()),
            _ => widest,
        });
        let (full, panels) = (columns.floor_div(&width), (columns + &(&width - &Dim::ONE)).floor_div(&width));
        let (batch, depth) = right.shape[..column_axis].split_at(batch_axes);
        let shape =
            |depth: &[Dim]| [batch, std::slice::from_ref(&panels), depth, std::slice::from_ref(&width)].concat();
        let packed = self.whole(Storage::Temporary, &Type::new(right.dtype, shape(depth)));

        // Both sides as [batch.., depth.., panels, width], which is `right` with its columns split.
        let mut axes = row_major(packed.rank());
        axes[batch_axes..=column_axis].rotate_left(1);
        let (to, done) = (packed.select(&axes), &full * &width);
        self.copy(&to.slice(column_axis, &Dim::ZERO, &full, 1), &right.split(column_axis, &full, &width));

        // The columns that are left fill the front of one more panel.
        let rest = columns - &done;
        let last_panel = to.slice(column_axis, &full, &Dim::ONE, 1).slice(column_axis + 1, &Dim::ZERO, &rest, 1);
        self.copy(&last_panel, &right.slice(column_axis, &done, &rest, 1).split(column_axis, &Dim::ONE, &rest));
        View::dense(packed.buffer, packed.dtype, &shape(&[Dim::product(depth)]))
    }
}
