//! Accumulates the cotangent of a value from the contributions of its users.

use schwann_decompose::axes;
use schwann_decompose::slice::padded_slice;
use schwann_ir::ops::Slice;
use schwann_ir::{Dim, Expr};

#[derive(Default)]
pub(crate) struct Cotangent<'g> {
    sum: Option<Expr<'g>>,
    /// The cotangents of slices of the value. They are added last, because those of a split need
    /// only a concatenation.
    slices: Vec<(Slice, Expr<'g>)>,
}

impl<'g> Cotangent<'g> {
    pub fn add(&mut self, contribution: Expr<'g>) {
        self.sum = Some(self.sum.map_or(contribution, |sum| sum + contribution));
    }

    pub fn add_slice(&mut self, slice: Slice, contribution: Expr<'g>) {
        self.slices.push((slice, contribution));
    }

    /// The whole cotangent of the value `x`, which is zero if nothing has contributed.
    pub fn total(mut self, x: Expr<'g>) -> Expr<'g> {
        match self.concatenated(x) {
            Some(concatenated) => self.add(concatenated),
            None => {
                for (slice, contribution) in std::mem::take(&mut self.slices) {
                    self.add(unslice(contribution, &slice, &x.dim(slice.axis)));
                }
            }
        }
        self.sum
            .unwrap_or_else(|| x.scalar(0.0).broadcast(&x.shape()))
    }

    /// The slices' cotangents concatenated, if the slices cover one axis of `x` exactly once.
    fn concatenated(&self, x: Expr<'g>) -> Option<Expr<'g>> {
        let axis = self.slices.first()?.0.axis;
        let mut end = Dim::ZERO;
        let mut ordered = Vec::new();
        // The backward pass meets slices in reverse order, so the search starts from the end.
        let mut remaining: Vec<&(Slice, Expr)> = self.slices.iter().collect();
        while !remaining.is_empty() {
            let follows = |(slice, _): &&(Slice, Expr)| {
                (slice.axis, slice.step, &slice.start) == (axis, 1, &end)
            };
            let (slice, contribution) = remaining.remove(remaining.iter().rposition(follows)?);
            end = &end + &slice.len;
            ordered.push(*contribution);
        }
        (end == x.dim(axis)).then(|| x.builder().concat(&ordered, axis))
    }
}

/// The transpose of `slice`: a tensor whose sliced axis has `size` entries, with `part` where the
/// slice reads and zeros elsewhere.
pub(crate) fn unslice<'g>(mut part: Expr<'g>, slice: &Slice, size: &Dim) -> Expr<'g> {
    let axis = slice.axis;
    let mut start = slice.start.clone();
    let stride = Dim::from(slice.step.abs());
    if slice.step < 0 {
        part = axes::reversed(part, axis);
        start = start - (&slice.len - &Dim::ONE) * stride.clone();
    }
    if !stride.is(1) && !slice.len.is(1) {
        part = axes::merge(
            padded_slice(part.unsqueeze(axis + 1), axis + 1, &[(Dim::ZERO, stride)]),
            axis..axis + 2,
        );
    }
    padded_slice(part, axis, &[(-&start, size.clone())])
}
