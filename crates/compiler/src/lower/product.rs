//! Lowers matrix products and convolutions, which share one kernel.

use schwann_ir::ops::Conv;
use schwann_ir::{Dim, Node, Type};
use schwann_kernels::{Product, Stencil, Taps};

use super::Lowering;
use super::elementwise::Epilogue;
use super::placement::{channels_last, with_channels_last};
use crate::view::{row_major, with_innermost};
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
        let (groups, channels) = (Dim::from(conv.groups), &filters.shape[1]);
        let group_filters = filters.shape[0].floor_div(&groups);

        if conv.groups > 1 && channels.is(1) && group_filters.is(1) {
            let windows = with_channels_last(&windows);
            let weights = filters.select(&(2..rank).chain([0]).collect::<Vec<_>>());
            let weights = self.with_contiguous(&weights, rank - 2).broadcast(&windows.shape);
            let (formula, operands) =
                epilogue.attach(vec![with_channels_last(&output), windows, weights], with_channels_last);
            self.emit(Stencil { taps: Taps::Weighted, epilogue: formula.into() }, operands);
            return output;
        }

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

        // [batch.., depth.., width, panels]
        let by_panel = packed.select(&with_innermost(&row_major(packed.rank()), batch_axes));
        let (done, panel_axis) = (&full * &width, column_axis + 1);
        let rest = columns - &done;
        let whole_panels =
            right.split(column_axis, &full, &width).select(&with_innermost(&row_major(packed.rank()), column_axis));
        self.copy(&by_panel.slice(panel_axis, &Dim::ZERO, &full, 1), &whole_panels);
        let last_panel = by_panel.slice(panel_axis, &full, &Dim::ONE, 1).slice(column_axis, &Dim::ZERO, &rest, 1);
        self.copy(&last_panel.select(&row_major(right.rank())), &right.slice(column_axis, &done, &rest, 1));
        View::dense(packed.buffer, packed.dtype, &shape(&[Dim::product(depth)]))
    }
}
