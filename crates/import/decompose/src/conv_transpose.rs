//! Transposed convolution: each entry of the input is spread over a window of the result.

use std::ops::Range;

use schwann_ir::ops::Conv;
use schwann_ir::{Dim, Expr};

use crate::axes::{self, ceil_div};
use crate::slice::{padded_slice, part};
use crate::window::FIRST_SPATIAL;
use crate::{Outcome, ensure};

/// One spatial axis of a transposed convolution.
pub struct ConvTransposeAxis {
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

/// Neighbouring phases of one axis whose filters have their taps in the same positions.
#[derive(Clone)]
struct Phases {
    phases: Range<usize>,
    /// The position of the first tap in the [window of a phase](ConvTransposeAxis::phase_window).
    first_tap: usize,
    /// The number of taps, which is 0 where the stride is longer than the filter.
    taps: usize,
    tap_step: usize,
}

impl ConvTransposeAxis {
    /// All phases, in order. A filter that is filled up with zeros would turn an infinity outside
    /// its window into NaN, so phases with different taps are kept apart.
    fn phases(&self) -> Vec<Phases> {
        if self.stride == 1 {
            return vec![Phases {
                phases: 0..1,
                first_tap: 0,
                taps: self.size,
                tap_step: 1,
            }];
        }
        // Entries of the filter that are this far apart fall into the same phase.
        let common = greatest_common_divisor(self.stride, self.dilation);
        let period = self.stride / common;
        let tap_step = self.dilation / common;
        let mut entries: Vec<usize> = (0..self.size.min(period)).collect();
        entries.sort_by_key(|entry| entry * self.dilation % self.stride);

        let empty = |phases| Phases {
            phases,
            first_tap: 0,
            taps: 0,
            tap_step,
        };
        let mut runs: Vec<Phases> = Vec::new();
        let mut end = 0;
        for entry in entries {
            let phase = entry * self.dilation % self.stride;
            let taps = (self.size - entry).div_ceil(period);
            let last_entry = entry + (taps - 1) * period;
            let first_tap = self.phase_window().0 - 1 - last_entry * self.dilation / self.stride;
            if phase > end {
                runs.push(empty(end..phase));
            }
            end = phase + 1;
            match runs.last_mut() {
                Some(run) if run.first_tap == first_tap && run.taps == taps => run.phases.end = end,
                _ => runs.push(Phases {
                    phases: phase..end,
                    first_tap,
                    taps,
                    tap_step,
                }),
            }
        }
        if end < self.stride {
            runs.push(empty(end..self.stride));
        }
        runs
    }

    /// The size and the dilation of a window that holds the filter of any phase.
    fn phase_window(&self) -> (usize, usize) {
        match self.stride {
            1 => (self.size, self.dilation),
            stride => (((self.size - 1) * self.dilation + 1).div_ceil(stride), 1),
        }
    }

    /// The first stride of the full result that has an entry which is kept, and the number of such
    /// strides.
    fn kept_strides(&self) -> (Dim, Dim) {
        let first = self.front.floor_div(&self.stride.into());
        let count = &ceil_div(&(&self.front + &self.len), self.stride as i64) - &first;
        (first, count)
    }

    /// Splits `axis` of the filters into the taps of a phase, last one first, and the phases.
    fn split_filters<'g>(&self, mut filters: Expr<'g>, axis: usize) -> Expr<'g> {
        let taps = Dim::from(self.phase_window().0);
        let stride = Dim::from(self.stride);
        if self.stride > 1 && self.dilation > 1 {
            let spaced = padded_slice(
                filters.unsqueeze(axis + 1),
                axis + 1,
                &[(Dim::ZERO, self.dilation.into())],
            );
            filters = axes::regroup(
                spaced,
                axis..axis + 2,
                &[(self.size * self.dilation).into()],
            );
        }
        let whole_strides = padded_slice(filters, axis, &[(Dim::ZERO, &taps * &stride)]);
        let split = axes::regroup(whole_strides, axis..axis + 1, &[taps.clone(), stride]);
        split.slice(axis, &(&taps - &Dim::ONE), &taps, -1)
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
    }
}

/// The entries of the result that have the same position within their stride, a *phase*, are an
/// ordinary convolution with a part of the filters. So a few convolutions give all phases as
/// channels, which are then interleaved, and no zeros are put between the entries of the input.
pub fn convolve<'g>(
    x: Expr<'g>,
    filters: Expr<'g>,
    bias: Option<Expr<'g>>,
    groups: usize,
    spatial_axes: &[ConvTransposeAxis],
) -> Outcome<Expr<'g>> {
    const MAX_PHASES: usize = 1 << 16;
    let divides = groups > 0
        && filters
            .dim(0)
            .as_size()
            .is_some_and(|channels| channels.is_multiple_of(groups));
    ensure!(
        divides,
        "the filters {} do not split into {groups} groups",
        filters.ty()
    );
    let phases = spatial_axes
        .iter()
        .map(|spread| spread.size.min(spread.stride))
        .fold(1, usize::saturating_mul);
    ensure!(
        phases <= MAX_PHASES,
        "one stride of its filters has more than {MAX_PHASES} entries"
    );

    let read = spatial_axes.iter().map(|spread| {
        let (taps, dilation) = spread.phase_window();
        let (first, len) = spread.kept_strides();
        let reach = Dim::from((taps - 1) * dilation);
        (&first - &reach, len + reach)
    });
    let parts = PhaseConvolutions {
        x: padded_slice(x, FIRST_SPATIAL, &read.collect::<Vec<_>>()),
        filters: phase_filters(filters, groups, spatial_axes),
        bias,
        groups,
        outputs: filters.dim(1),
        spatial_axes,
    };

    let mut merged = vec![x.dim(0)];
    let mut kept = Vec::new();
    for spread in spatial_axes {
        let stride = Dim::from(spread.stride);
        let (first, len) = spread.kept_strides();
        merged.push(&len * &stride);
        kept.push((&spread.front - &(&first * &stride), spread.len.clone()));
    }
    merged.push(&Dim::from(groups) * &parts.outputs);
    let image = parts
        .interleaved(&[])
        .reshape(&merged)
        .move_axis(spatial_axes.len() + 1, 1);
    Ok((FIRST_SPATIAL..)
        .zip(kept)
        .fold(image, |image, (axis, (start, len))| {
            part(image, axis, &start, &len)
        }))
}

/// What the convolutions of all phases share.
struct PhaseConvolutions<'a, 'g> {
    /// The input, with the padding that the widest phase reads.
    x: Expr<'g>,
    /// The filters as [`phase_filters`] arranges them.
    filters: Expr<'g>,
    bias: Option<Expr<'g>>,
    groups: usize,
    /// The channels of the result in each group.
    outputs: Dim,
    spatial_axes: &'a [ConvTransposeAxis],
}

impl<'g> PhaseConvolutions<'_, 'g> {
    /// `[batch, (strides, phases).., groups, outputs]`, with the `chosen` phases of the first axes
    /// and all of the others. The channels go last, which is how a convolution writes them and how
    /// the next one wants them.
    fn interleaved(&self, chosen: &[Phases]) -> Expr<'g> {
        let count = self.spatial_axes.len();
        if let Some(spread) = self.spatial_axes.get(chosen.len()) {
            let each = spread
                .phases()
                .into_iter()
                .map(|phases| self.interleaved(&[chosen, &[phases]].concat()));
            let each: Vec<Expr> = each.collect();
            return if let [only] = each[..] {
                only
            } else {
                self.x.builder().concat(&each, 2 + 2 * chosen.len())
            };
        }
        let groups = Dim::from(self.groups);
        let phases: Vec<Dim> = chosen.iter().map(|run| run.phases.len().into()).collect();
        let each_phase = [groups.clone(), Dim::product(&phases), self.outputs.clone()];
        let channels = Dim::product(&each_phase);
        let mut sums = self.sums(chosen, &channels);
        if let Some(bias) = self.bias {
            let bias = bias
                .reshape(&[groups.clone(), Dim::ONE, self.outputs.clone()])
                .broadcast(&each_phase);
            sums = sums + axes::per_channel(bias.reshape(&[channels]), sums);
        }
        let split = axes::regroup(
            sums,
            1..2,
            &[&[groups], &phases[..], std::slice::from_ref(&self.outputs)].concat(),
        );
        let interleaved = (0..count).flat_map(|axis| [count + 3 + axis, 2 + axis]);
        split.transpose(
            &[0].into_iter()
                .chain(interleaved)
                .chain([1, count + 2])
                .collect::<Vec<_>>(),
        )
    }

    /// `[batch, channels, strides..]`, where the `channels` are the groups, the `chosen` phases and
    /// the outputs.
    fn sums(&self, chosen: &[Phases], channels: &Dim) -> Expr<'g> {
        let count = self.spatial_axes.len();
        let strides: Vec<Dim> = self
            .spatial_axes
            .iter()
            .map(|spread| spread.kept_strides().1)
            .collect();
        if chosen.iter().any(|run| run.taps == 0) {
            return self
                .x
                .scalar(0.0)
                .broadcast(&[&[self.x.dim(0), channels.clone()], &strides[..]].concat());
        }
        let mut x = self.x;
        let mut filters = self.filters;
        let mut dilations = Vec::new();
        for (axis, (run, spread)) in chosen.iter().zip(self.spatial_axes).enumerate() {
            let dilation = if run.taps > 1 {
                spread.phase_window().1 * run.tap_step
            } else {
                1
            };
            let len = &strides[axis] + &((run.taps - 1) * dilation).into();
            x = part(x, FIRST_SPATIAL + axis, &run.first_tap.into(), &len);
            filters = part(
                filters,
                1 + axis,
                &run.phases.start.into(),
                &run.phases.len().into(),
            );
            if run.taps < spread.phase_window().0 {
                filters = filters.slice(
                    count + 3 + axis,
                    &run.first_tap.into(),
                    &run.taps.into(),
                    run.tap_step as i64,
                );
            }
            dilations.push(dilation);
        }
        let conv = Conv {
            strides: vec![1; count],
            dilations,
            groups: self.groups,
        };
        x.builder()
            .apply(conv, &[x, axes::merge(filters, 0..count + 2)])
    }
}

/// From `[groups * inputs, outputs, window..]` to `[groups, phases.., outputs, inputs, taps..]`.
fn phase_filters<'g>(
    filters: Expr<'g>,
    groups: usize,
    spatial_axes: &[ConvTransposeAxis],
) -> Expr<'g> {
    let grouped = axes::regroup(
        filters,
        0..1,
        &[groups.into(), filters.dim(0).floor_div(&groups.into())],
    );
    let taps = (0..spatial_axes.len()).map(|axis| 3 + 2 * axis);
    let split = taps
        .clone()
        .zip(spatial_axes)
        .fold(grouped, |filters, (axis, spread)| {
            spread.split_filters(filters, axis)
        });
    let perm: Vec<usize> = [0]
        .into_iter()
        .chain(taps.clone().map(|axis| axis + 1))
        .chain([2, 1])
        .chain(taps)
        .collect();
    split.transpose(&perm)
}
