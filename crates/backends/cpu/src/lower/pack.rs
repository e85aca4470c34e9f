//! Packs the right operand of a GEMM into panels, which the microkernel reads from front to back.

use schwann_ir::{Dim, Type};
use schwann_plan::{View, row_major};

use super::Lowering;

impl Lowering<'_, '_> {
    /// Copies `[batch.., K.., N]` into panels `[batch.., panels, K, width]`.
    pub(super) fn pack(&mut self, right: &View, batch_axes: usize) -> View {
        let (right, batch_axes) = self.by_group(right, batch_axes);
        let right = &right;
        let widest = self.target.panel_width();
        // Panels of even width waste the fewest lanes.
        let width = match right.shape[right.rank() - 1].as_size() {
            Some(columns @ 1..) => columns
                .div_ceil(columns.div_ceil(widest))
                .next_multiple_of(self.target.lanes()),
            _ => widest,
        };
        self.pack_in_panels(right, batch_axes, width.into())
    }

    /// Copies `[K.., N]` into the widest panels that the target has.
    pub(super) fn pack_widest(&mut self, right: &View) -> View {
        let (right, batch_axes) = self.by_group(right, 0);
        self.pack_in_panels(&right, batch_axes, self.target.panel_width().into())
    }

    /// `right` with the groups of its columns as a first batch axis, if there are any, and the number
    /// of its batch axes.
    pub(super) fn by_group(&self, right: &View, batch_axes: usize) -> (View, usize) {
        let Some(groups) = self.groups.map(Dim::from) else {
            return (right.clone(), batch_axes);
        };
        let axis = right.rank() - 1;
        let split = right.split(axis, &groups, &right.shape[axis].floor_div(&groups));
        let mut order = row_major(split.rank());
        order[..=axis].rotate_right(1);
        (split.select(&order), batch_axes + 1)
    }

    fn pack_in_panels(&mut self, right: &View, batch_axes: usize, width: Dim) -> View {
        let column_axis = right.rank() - 1;
        let columns = &right.shape[column_axis];
        let full_panels = columns.floor_div(&width);
        let panels = (columns + &(&width - &Dim::ONE)).floor_div(&width);
        let (batch, k) = right.shape[..column_axis].split_at(batch_axes);
        let shape = |k: &[Dim]| {
            let mut shape = batch.to_vec();
            shape.push(panels.clone());
            shape.extend_from_slice(k);
            shape.push(width.clone());
            shape
        };
        let packed = self.builder.temporary(&Type::new(right.dtype, shape(k)));

        // Both sides as `[batch.., K.., panels, width]`, which is `right` with its columns split.
        let mut axes = row_major(packed.rank());
        axes[batch_axes..=column_axis].rotate_left(1);
        let to = packed.select(&axes);
        self.builder.copy(
            &to.slice(column_axis, &Dim::ZERO, &full_panels, 1),
            &right.split(column_axis, &full_panels, &width),
        );

        // The columns that are left fill the front of one more panel.
        let done = &full_panels * &width;
        let rest = columns - &done;
        let last_panel = to.slice(column_axis, &full_panels, &Dim::ONE, 1);
        let last_columns = right.slice(column_axis, &done, &rest, 1);
        self.builder.copy(
            &last_panel.slice(column_axis + 1, &Dim::ZERO, &rest, 1),
            &last_columns.split(column_axis, &Dim::ONE, &rest),
        );
        View::dense(packed.buffer, packed.dtype, &shape(&[Dim::product(k)]))
    }
}
