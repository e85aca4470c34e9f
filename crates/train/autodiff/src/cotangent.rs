//! Sums the shares that a value's readers give it.

use schwann_decompose::axes;
use schwann_decompose::slice::padded_slice;
use schwann_ir::ops::Slice;
use schwann_ir::{Dim, Expr};

#[derive(Default)]
pub(crate) struct Cotangent<'g> {
    sum: Option<Expr<'g>>,
    /// The shares of slices. They wait, since those of a split need only be joined.
    parts: Vec<(Slice, Expr<'g>)>,
}

impl<'g> Cotangent<'g> {
    pub fn add(&mut self, share: Expr<'g>) {
        self.sum = Some(self.sum.map_or(share, |sum| sum + share));
    }

    pub fn add_part(&mut self, slice: Slice, share: Expr<'g>) {
        self.parts.push((slice, share));
    }

    /// That of `x`, which is zero without any share.
    pub fn total(mut self, x: Expr<'g>) -> Expr<'g> {
        match self.joined(x) {
            Some(joined) => self.add(joined),
            None => {
                for (slice, share) in std::mem::take(&mut self.parts) {
                    self.add(spread(share, &slice, &x.dim(slice.axis)));
                }
            }
        }
        self.sum
            .unwrap_or_else(|| x.scalar(0.0).broadcast(&x.shape()))
    }

    /// The parts side by side, if they cover one axis of `x` exactly once.
    fn joined(&self, x: Expr<'g>) -> Option<Expr<'g>> {
        let axis = self.parts.first()?.0.axis;
        let mut end = Dim::ZERO;
        let mut ordered = Vec::new();
        // The sweep goes backwards, so the next is mostly the last.
        let mut left: Vec<&(Slice, Expr)> = self.parts.iter().collect();
        while !left.is_empty() {
            let follows = |(slice, _): &&(Slice, Expr)| {
                (slice.axis, slice.step, &slice.start) == (axis, 1, &end)
            };
            let (slice, share) = left.remove(left.iter().rposition(follows)?);
            end = &end + &slice.len;
            ordered.push(*share);
        }
        (end == x.dim(axis)).then(|| x.builder().concat(&ordered, axis))
    }
}

/// An axis of `size` that has `part` where `slice` takes its entries, and zeros elsewhere.
pub(crate) fn spread<'g>(mut part: Expr<'g>, slice: &Slice, size: &Dim) -> Expr<'g> {
    let axis = slice.axis;
    let mut start = slice.start.clone();
    let gap = Dim::from(slice.step.abs());
    if slice.step < 0 {
        part = axes::reversed(part, axis);
        start = start - (&slice.len - &Dim::ONE) * gap.clone();
    }
    if !gap.is(1) && !slice.len.is(1) {
        part = axes::merge(
            padded_slice(part.unsqueeze(axis + 1), axis + 1, &[(Dim::ZERO, gap)]),
            axis..axis + 2,
        );
    }
    padded_slice(part, axis, &[(-&start, size.clone())])
}
