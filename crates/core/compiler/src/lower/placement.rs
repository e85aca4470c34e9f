//! Decides where results are written, so that what follows needs no copy; and makes the copies that
//! remain.

use schwann_ir::{Dim, Node, Op, Type, Value};

use super::Lowering;
use crate::view::{row_major, with_innermost};
use crate::{Routine, Storage, View};

/// How many readers ahead a place is looked for.
const LOOKAHEAD: usize = 4;
/// Each part of a concatenation finds its place by a walk over the others, so the parts of wider
/// ones are copied.
const MAX_PLACED_PARTS: usize = 256;

impl Lowering<'_> {
    /// Where to write `value`: in `order`, unless its use suggests another.
    pub(super) fn destination(&mut self, value: Value, order: &[usize]) -> View {
        if self.is_hoisting() {
            self.temporary(self.graph.ty(value), order)
        } else {
            self.place(value, order, LOOKAHEAD)
        }
    }

    /// As [`Self::destination`], for a kernel that needs the innermost axis of `order` to be
    /// contiguous.
    pub(super) fn destination_with_rows(&mut self, value: Value, order: &[usize]) -> View {
        let placed = self.destination(value, order);
        if order.last().is_none_or(|&axis| placed.is_contiguous(axis)) {
            return placed;
        }
        self.temporary(self.graph.ty(value), order)
    }

    fn place(&mut self, value: Value, order: &[usize], lookahead: usize) -> View {
        if let Some(place) = self.places.get(&value) {
            return place.clone();
        }
        let ty = self.graph.ty(value);
        let place = if self.uses.is_output(value) {
            self.whole(Storage::Output(value), ty)
        } else {
            let reader = self.uses.sole_reader(value).filter(|_| lookahead > 0);
            let inside =
                reader.and_then(|reader| self.place_inside(value, reader, order, lookahead - 1));
            inside.unwrap_or_else(|| self.spaced(ty, order, self.gap_for_readers(value, order)))
        };
        self.places.insert(value, place.clone());
        place
    }

    /// The part of the place of `reader`'s result that `value` ends up in.
    fn place_inside(
        &mut self,
        value: Value,
        reader: &Node,
        order: &[usize],
        lookahead: usize,
    ) -> Option<View> {
        let result = reader.results[0];
        let shape = &self.graph.ty(value).shape;
        let dense = row_major(self.graph.ty(result).rank());
        let is_reshaped = self
            .uses
            .sole_reader(result)
            .is_some_and(|next| matches!(next.op, Op::Reshape(_)));
        let is_spaced = order == row_major(order.len()) && self.gap_for_readers(result, &dense) > 0;
        match &reader.op {
            Op::Reshape(_) if is_spaced || self.uses.is_output(result) => {
                self.place(result, &dense, lookahead).reshape(shape)
            }
            Op::Transpose(transpose) if is_reshaped || self.uses.is_output(result) => Some(
                self.place(result, &dense, lookahead)
                    .select(&transpose.inverse()),
            ),
            Op::Pad(pad) => Some(interior(
                &self.place(result, &self.order_for(result, order), lookahead),
                &pad.before,
                shape,
            )),
            Op::Concat(concat) if reader.operands.len() <= MAX_PLACED_PARTS => {
                let earlier = reader.operands.iter().take_while(|&&part| part != value);
                let start = earlier.fold(Dim::ZERO, |start, &part| {
                    &start + &self.graph.ty(part).shape[concat.axis]
                });
                let whole = self.place(result, &self.order_for(result, order), lookahead);
                Some(whole.slice(concat.axis, &start, &shape[concat.axis], 1))
            }
            _ => None,
        }
    }

    /// The order in which to assemble `value` from parts in `order`.
    pub(super) fn order_for(&self, value: Value, order: &[usize]) -> Vec<usize> {
        let convolves =
            |reader: &&Node| matches!(reader.op, Op::Conv(_)) && reader.operands[0] == value;
        if self.uses.readers(value).iter().any(convolves) {
            channels_last(order.len())
        } else {
            order.to_vec()
        }
    }

    pub(super) fn temporary(&mut self, ty: &Type, order: &[usize]) -> View {
        let stored = ty.with_shape(order.iter().map(|&axis| ty.shape[axis].clone()));
        View::in_order(
            self.whole(Storage::Temporary, &stored).buffer,
            ty.dtype,
            &ty.shape,
            order,
        )
    }

    /// A temporary with a [`gap`](Self::gap) after each row.
    pub(super) fn spaced(&mut self, ty: &Type, order: &[usize], gap: usize) -> View {
        let Some(&axis) = order.last().filter(|_| gap > 0) else {
            return self.temporary(ty, order);
        };
        let mut wider = ty.clone();
        wider.shape[axis] = &ty.shape[axis] + &gap.into();
        self.temporary(&wider, order)
            .slice(axis, &Dim::ZERO, &ty.shape[axis], 1)
    }

    /// Copies, unless `from` was written in place.
    pub(super) fn copy(&mut self, to: &View, from: &View) {
        if !to.coincides_with(from) {
            self.step(Routine::copy(self.side), vec![to.clone(), from.clone()]);
        }
    }

    pub(super) fn copy_in_order(&mut self, view: &View, order: &[usize]) -> View {
        self.spaced_copy(view, order, 0)
    }

    fn spaced_copy(&mut self, view: &View, order: &[usize], gap: usize) -> View {
        let key = (view.clone(), order.to_vec(), gap, self.side);
        if let Some(copy) = self.copies.get(&key) {
            return copy.clone();
        }
        let copy = self.spaced(&Type::new(view.dtype, view.shape.clone()), order, gap);
        self.copy(&copy, view);
        self.copies.insert(key, copy.clone());
        copy
    }

    /// `view` with its elements in row-major order.
    pub(super) fn densify(&mut self, view: &View) -> View {
        if view.is_dense() {
            view.clone()
        } else {
            self.copy_in_order(view, &row_major(view.rank()))
        }
    }

    /// `view` with `axis` contiguous. Other axes that repeat still do.
    pub(super) fn with_contiguous(&mut self, view: &View, axis: usize) -> View {
        if view.is_contiguous(axis) {
            return view.clone();
        }
        let order = with_innermost(&row_major(view.rank()), axis);
        let gap = self.gap(&Type::new(view.dtype, view.shape.clone()), &order, 1);
        self.spaced_copy(&view.without_repeats(axis), &order, gap)
            .broadcast(&view.shape)
    }
}

/// The order of `[batch, channels, space..]` in which convolutions work.
pub(super) fn channels_last(rank: usize) -> Vec<usize> {
    with_innermost(&row_major(rank), 1)
}

pub(super) fn with_channels_last(view: &View) -> View {
    view.select(&channels_last(view.rank()))
}

/// The part of a padded tensor that has `shape` and starts at `before`.
pub(super) fn interior(padded: &View, before: &[Dim], shape: &[Dim]) -> View {
    (0..padded.rank()).fold(padded.clone(), |view, axis| {
        view.slice(axis, &before[axis], &shape[axis], 1)
    })
}
