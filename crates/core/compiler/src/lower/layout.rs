//! Layout assignment: decides where results are written, so that what follows needs no copy, and
//! makes the copies that remain.

use schwann_ir::{Dim, Node, Op, Tensor, Type, Value};
use schwann_plan::{Compute, Location, Storage, View, row_major, with_innermost};

use super::{SegmentBuilder, channels_last};

/// How many readers ahead a destination is looked for.
const LOOKAHEAD: usize = 4;
/// Each part of a concatenation finds its offset by a walk over the others, so the parts of wider
/// ones are copied.
const MAX_PLACED_PARTS: usize = 256;

/// Identifies a copy of a view in another layout.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct CopyKey {
    source: View,
    order: Vec<usize>,
    padding: usize,
    location: Location,
}

impl SegmentBuilder<'_> {
    /// Where to write `value`: with its axes in `order`, unless its reader suggests another place,
    /// such as its part of a concatenation.
    pub fn destination(&mut self, value: Value, order: &[usize]) -> View {
        if self.is_prepacking() {
            self.temporary_in_order(self.graph().ty(value), order)
        } else {
            self.place(value, order, LOOKAHEAD)
        }
    }

    /// A [destination](Self::destination) in which the innermost axis of `order` is contiguous.
    pub fn destination_with_rows(&mut self, value: Value, order: &[usize]) -> View {
        let placed = self.destination(value, order);
        if order.last().is_none_or(|&axis| placed.is_contiguous(axis)) {
            return placed;
        }
        self.temporary_in_order(self.graph().ty(value), order)
    }

    /// A [destination](Self::destination) that is dense and row-major.
    pub(super) fn dense_destination(&mut self, value: Value) -> View {
        let ty = self.graph().ty(value);
        let placed = self.destination(value, &row_major(ty.rank()));
        if placed.is_dense() {
            placed
        } else {
            self.temporary(ty)
        }
    }

    fn place(&mut self, value: Value, order: &[usize], lookahead: usize) -> View {
        if let Some(known) = self.destinations.get(&value) {
            return known.clone();
        }
        let ty = self.graph().ty(value);
        let place = if self.uses.is_output(value) {
            self.buffer(Storage::Output(value), ty)
        } else if lookahead > 0
            && let Some(reader) = self.uses.sole_reader(value)
            && let Some(inside) = self.place_inside(value, reader, order, lookahead - 1)
        {
            inside
        } else {
            self.padded_temporary(ty, order, self.padding_for_readers(value, order))
        };
        self.destinations.insert(value, place.clone());
        place
    }

    /// The part of `reader`'s destination that `value` ends up in, if the reader only moves it.
    fn place_inside(
        &mut self,
        value: Value,
        reader: &Node,
        order: &[usize],
        lookahead: usize,
    ) -> Option<View> {
        let result = reader.results[0];
        let shape = &self.graph().ty(value).shape;
        let dense = row_major(self.graph().ty(result).rank());
        let is_output = self.uses.is_output(result);
        let mut next = self.uses.readers(result).iter();
        let is_reshaped = next.all(|next| matches!(next.op, Op::Reshape(_)));
        let is_padded =
            order == row_major(order.len()) && self.padding_for_readers(result, &dense) > 0;
        match &reader.op {
            Op::Reshape(_) if is_padded || is_output => {
                self.place(result, &dense, lookahead).reshape(shape)
            }
            Op::Transpose(transpose) if is_reshaped || is_output => {
                let whole = self.place(result, &dense, lookahead);
                Some(whole.select(&transpose.inverse()))
            }
            Op::Pad(pad) if !self.is_padded_by_readers(result) => {
                let mut interior = self.place(result, &self.order_for(result, order), lookahead);
                for (axis, size) in shape.iter().enumerate() {
                    interior = interior.slice(axis, &pad.before[axis], size, 1);
                }
                Some(interior)
            }
            Op::Concat(concat) if reader.operands.len() <= MAX_PLACED_PARTS => {
                let mut start = Dim::ZERO;
                for &part in reader.operands.iter().take_while(|&&part| part != value) {
                    start = &start + &self.graph().ty(part).shape[concat.axis];
                }
                let whole = self.place(result, &self.order_for(result, order), lookahead);
                Some(whole.slice(concat.axis, &start, &shape[concat.axis], 1))
            }
            _ => None,
        }
    }

    /// Whether the padded `value` is read only by convolutions that supply the padding themselves.
    fn is_padded_by_readers(&self, value: Value) -> bool {
        let pads = |reader: &&Node| self.backend().pads_conv_input(self.graph(), reader);
        !self.uses.is_output(value) && self.uses.readers(value).iter().all(pads)
    }

    /// The order in which to assemble `value` from parts that are in `order`.
    pub(super) fn order_for(&self, value: Value, order: &[usize]) -> Vec<usize> {
        let convolves =
            |reader: &&Node| matches!(reader.op, Op::Conv(_)) && reader.operands[0] == value;
        if self.uses.readers(value).iter().any(convolves) {
            channels_last(order.len())
        } else {
            order.to_vec()
        }
    }

    /// A new temporary whose axes lie in memory in `order`, from the outermost.
    pub fn temporary_in_order(&mut self, ty: &Type, order: &[usize]) -> View {
        let stored = ty.with_shape(order.iter().map(|&axis| ty.shape[axis].clone()));
        View::in_order(self.temporary(&stored).buffer, ty.dtype, &ty.shape, order)
    }

    /// A new temporary in `order`, with `padding` unused elements after each row.
    pub fn padded_temporary(&mut self, ty: &Type, order: &[usize], padding: usize) -> View {
        let Some(&axis) = order.last().filter(|_| padding > 0) else {
            return self.temporary_in_order(ty, order);
        };
        let mut wider = ty.clone();
        wider.shape[axis] = &ty.shape[axis] + &padding.into();
        self.temporary_in_order(&wider, order)
            .slice(axis, &Dim::ZERO, &ty.shape[axis], 1)
    }

    /// Copies `from` to `to`, unless it was written there in the first place.
    pub fn copy(&mut self, to: &View, from: &View) {
        if !to.coincides_with(from) {
            self.emit(Compute::Copy, vec![to.clone(), from.clone()]);
        }
    }

    /// Sets every element of `view` to `value`.
    pub fn fill(&mut self, view: &View, value: f64) {
        let scalar = self.constant(Tensor::from_floats(view.dtype, &[], [value]));
        self.copy(view, &scalar.broadcast(&view.shape));
    }

    /// A copy of `view` whose axes lie in memory in `order`.
    pub fn copy_in_order(&mut self, view: &View, order: &[usize]) -> View {
        self.padded_copy(view, order, 0)
    }

    pub(super) fn copy_key(&self, view: &View, order: &[usize], padding: usize) -> CopyKey {
        CopyKey {
            source: view.clone(),
            order: order.to_vec(),
            padding,
            location: self.location,
        }
    }

    fn padded_copy(&mut self, view: &View, order: &[usize], padding: usize) -> View {
        let key = self.copy_key(view, order, padding);
        if let Some(copy) = self.copies.get(&key) {
            return copy.clone();
        }
        let copy = self.padded_temporary(&view.ty(), order, padding);
        self.copy(&copy, view);
        self.copies.insert(key, copy.clone());
        copy
    }

    /// `view`, or a copy of it, with its elements in row-major order.
    pub fn densify(&mut self, view: &View) -> View {
        if view.is_dense() {
            view.clone()
        } else {
            self.copy_in_order(view, &row_major(view.rank()))
        }
    }

    /// `view`, or a copy of it, with `axis` contiguous. Other axes that are broadcast stay so.
    pub fn with_contiguous(&mut self, view: &View, axis: usize) -> View {
        if view.is_contiguous(axis) {
            return view.clone();
        }
        let order = with_innermost(&row_major(view.rank()), axis);
        let padding = self.row_padding(&view.ty(), &order, 1);
        self.padded_copy(&view.without_repeats(axis), &order, padding)
            .broadcast(&view.shape)
    }
}
