//! Slices and pads axes.

use schwann_ir::ops::{BinaryFn, UnaryFn};
use schwann_ir::{Dim, Expr, MAX_SIZE};

/// `len` entries of `axis` from `start`, without a node where that is all of them.
pub fn part<'g>(x: Expr<'g>, axis: usize, start: &Dim, len: &Dim) -> Expr<'g> {
    if start.is(0) && *len == x.dim(axis) {
        x
    } else {
        x.slice(axis, start, len, 1)
    }
}

/// Where a bound lies, counted from the front. It may be outside the axis.
pub fn position(bound: &Dim, size: &Dim) -> Dim {
    match bound.as_const() {
        Some(MAX_SIZE..) => size.clone(),
        Some(bound) if bound <= -MAX_SIZE => -&Dim::ONE,
        // This folds to 0 or 1 wherever the sign is known.
        _ => bound + &(size * &(-bound).larger(&Dim::ZERO).smaller(&Dim::ONE)),
    }
}

/// Where the entries beyond the ends of an axis come from.
#[derive(Clone, Copy)]
pub enum Border {
    /// The nearest end.
    Edge,
    /// A mirror image, without the end itself.
    Reflect,
    /// The other end.
    Wrap,
}

/// Adds entries `before` and `after` an axis.
pub fn extend<'g>(x: Expr<'g>, axis: usize, before: &Dim, after: &Dim, border: Border) -> Expr<'g> {
    if before.is(0) && after.is(0) {
        return x;
    }
    let builder = x.builder();
    let size = x.dim(axis);
    let positions = builder.iota(&(&(before + &size) + after)) - builder.size(before);
    let last = builder.size(&(&size - &Dim::ONE));
    let sources = match border {
        Border::Edge => positions.max(positions.scalar(0.0)).min(last),
        // A negative remainder counts from the end, as it should here.
        Border::Wrap => positions.binary(BinaryFn::Rem, builder.size(&size)),
        Border::Reflect => {
            let period = (last * 2.0).max(last.scalar(1.0));
            let phase = positions.unary(UnaryFn::Abs).binary(BinaryFn::Rem, period);
            phase.min(period - phase)
        }
    };
    x.gather(axis, sources)
}

/// Slices each axis from `first` on by a start and a length. Entries outside `x` are
/// zeros.
pub fn padded_slice<'g>(x: Expr<'g>, first: usize, spans: &[(Dim, Dim)]) -> Expr<'g> {
    let mut before = vec![Dim::ZERO; x.rank().max(first + spans.len())];
    let mut after = before.clone();
    for (axis, (start, len)) in (first..).zip(spans) {
        before[axis] = (-start).larger(&Dim::ZERO);
        after[axis] = (start + len - x.dim(axis)).larger(&Dim::ZERO);
    }
    let mut result = x.pad(&before, &after, 0.0);
    for (axis, (start, len)) in (first..).zip(spans) {
        result = part(result, axis, &(start + &before[axis]), len);
    }
    result
}
