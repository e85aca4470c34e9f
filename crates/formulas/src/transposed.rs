//! Transposed convolution: each entry of the input is spread over a window of the result.

use schwann_ir::ops::Conv;
use schwann_ir::{Dim, Expr};

use crate::axes::{self, ceil_div};
use crate::slice::{excerpt, part};
use crate::window::FIRST_SPATIAL;
use crate::{Outcome, ensure};

/// One spatial axis of a transposed convolution.
pub struct Spread {
    /// The entries of the filter, at least 1.
    pub size: usize,
    /// The distance between windows, at least 1.
    pub stride: usize,
    /// The distance between the entries of a window, at least 1.
    pub dilation: usize,
    /// The entries that are cut from the front of the full result.
    pub front: Dim,
    /// The entries that are kept.
    pub len: Dim,
}

impl Spread {
    /// The size and the dilation of the filter of one phase.
    fn phase_window(&self) -> (usize, usize) {
        match self.stride {
            1 => (self.size, self.dilation),
            stride => (((self.size - 1) * self.dilation + 1).div_ceil(stride), 1),
        }
    }

    /// The first stride of the full result that has an entry which is kept, and the number of such strides.
    fn kept_strides(&self) -> (Dim, Dim) {
        let first = self.front.floor_div(&self.stride.into());
        let count = &ceil_div(&(&self.front + &self.len), self.stride as i64) - &first;
        (first, count)
    }

    /// Splits `axis` of the filters into the taps of a phase, last one first, and the phases.
    fn split_filters<'g>(&self, mut filters: Expr<'g>, axis: usize) -> Expr<'g> {
        let (taps, stride) = (Dim::from(self.phase_window().0), Dim::from(self.stride));
        if self.stride > 1 && self.dilation > 1 {
            let spaced = excerpt(filters.unsqueeze(axis + 1), axis + 1, &[(Dim::ZERO, self.dilation.into())]);
            filters = axes::regroup(spaced, axis..axis + 2, &[(self.size * self.dilation).into()]);
        }
        let whole_strides = excerpt(filters, axis, &[(Dim::ZERO, &taps * &stride)]);
        let split = axes::regroup(whole_strides, axis..axis + 1, &[taps.clone(), stride]);
        split.slice(axis, &(&taps - &Dim::ONE), &taps, -1)
    }
}

/// The entries of the result that have the same place within their stride, a *phase*, are an ordinary convolution
/// with a part of the filters. So one convolution gives all phases as channels, which are then interleaved, and no
/// zeros are put between the entries of the input.
pub fn convolve<'g>(
    x: Expr<'g>,
    filters: Expr<'g>,
    bias: Option<Expr<'g>>,
    groups: usize,
    spreads: &[Spread],
) -> Outcome<Expr<'g>> {
    let divides = groups > 0 && filters.dim(0).as_size().is_some_and(|channels| channels.is_multiple_of(groups));
    ensure!(divides, "the filters {} do not split into {groups} groups", filters.ty());
    let (count, group_count, group_outputs) = (spreads.len(), Dim::from(groups), filters.dim(1));
    let strides: Vec<Dim> = spreads.iter().map(|spread| spread.stride.into()).collect();

    let read = spreads.iter().map(|spread| {
        let ((taps, dilation), (first, len)) = (spread.phase_window(), spread.kept_strides());
        let reach = Dim::from((taps - 1) * dilation);
        (&first - &reach, len + reach)
    });
    let operands = [excerpt(x, FIRST_SPATIAL, &read.collect::<Vec<_>>()), phase_filters(filters, groups, spreads)];
    let dilations = spreads.iter().map(|spread| spread.phase_window().1).collect();
    let mut phases = x.builder().apply(Conv { strides: vec![1; count], dilations, groups }, &operands);
    if let Some(bias) = bias {
        let each_phase = [group_count.clone(), Dim::product(&strides), group_outputs.clone()];
        let bias = bias.reshape(&[group_count.clone(), Dim::ONE, group_outputs.clone()]).broadcast(&each_phase);
        phases = phases + axes::per_channel(bias.reshape(&[Dim::product(&each_phase)]), phases);
    }

    // The channels go last for the copy, which is how a convolution writes them and how the next one wants them.
    let channels = &group_count * &group_outputs;
    let split = axes::regroup(phases, 1..2, &[&[group_count], &strides[..], &[group_outputs]].concat());
    let interleaved = (0..count).flat_map(|axis| [count + 3 + axis, 2 + axis]);
    let perm: Vec<usize> = [0].into_iter().chain(interleaved).chain([1, count + 2]).collect();
    let (mut merged, mut kept) = (vec![x.dim(0)], Vec::new());
    for (spread, stride) in spreads.iter().zip(&strides) {
        let (first, len) = spread.kept_strides();
        merged.push(&len * stride);
        kept.push((&spread.front - &(&first * stride), spread.len.clone()));
    }
    merged.push(channels);
    let image = split.transpose(&perm).reshape(&merged).move_axis(count + 1, 1);
    Ok((FIRST_SPATIAL..).zip(kept).fold(image, |image, (axis, (start, len))| part(image, axis, &start, &len)))
}

/// From `[groups * inputs, outputs, window..]` to `[groups * phases.. * outputs, inputs, taps..]`.
fn phase_filters<'g>(filters: Expr<'g>, groups: usize, spreads: &[Spread]) -> Expr<'g> {
    let grouped = axes::regroup(filters, 0..1, &[groups.into(), filters.dim(0).floor_div(&groups.into())]);
    let taps = (0..spreads.len()).map(|axis| 3 + 2 * axis);
    let split = taps.clone().zip(spreads).fold(grouped, |filters, (axis, spread)| spread.split_filters(filters, axis));
    let perm: Vec<usize> = [0].into_iter().chain(taps.clone().map(|axis| axis + 1)).chain([2, 1]).chain(taps).collect();
    axes::merge(split.transpose(&perm), 0..spreads.len() + 2)
}
