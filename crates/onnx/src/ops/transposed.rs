//! The transposes of sliding a window: each entry of the input is spread over a window of the result.

use schwann_ir::ops::{Comparison, Conv};
use schwann_ir::{Dim, Expr, List, MAX_RANK};

use super::axes::{self, ceil_div};
use super::slice::{excerpt, part};
use super::window::{self, FIRST_SPATIAL, Padding};
use super::{filter, reduce, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// One spatial axis of a transposed convolution.
struct Spread {
    size: usize,
    stride: usize,
    dilation: usize,
    /// The entries that are cut from the front of the full result.
    front: Dim,
    /// The entries that are kept.
    len: Dim,
}

impl Spread {
    fn of_axes(node: &Node<'_, '_>, space: &[Dim], kernel: &[i64]) -> Outcome<Vec<Self>> {
        let count = space.len();
        let sizes = window::checked("kernel_shape", kernel, count, 1)?;
        let strides = window::listed(node, "strides", count, 1)?;
        let dilations = window::listed(node, "dilations", count, 1)?;
        let extras = window::listed(node, "output_padding", count, 0)?;
        let pads = window::listed(node, "pads", 2 * count, 0)?;
        let padding = Padding::of(node, &pads)?;
        // Some exporters list the batch and the channels too.
        let requested = node.ints("output_shape")?.filter(|shape| !shape.is_empty()).map(|shape| {
            let spatial = if shape.len() == FIRST_SPATIAL + count { &shape[FIRST_SPATIAL..] } else { shape };
            window::checked("output_shape", spatial, count, 1)
        });
        let requested = requested.transpose()?;

        let spread = |axis: usize| {
            let (size, stride, dilation) = (sizes[axis], strides[axis], dilations[axis]);
            let full = (&space[axis] - &Dim::ONE) * stride.into() + ((size - 1) * dilation + 1 + extras[axis]).into();
            let centered = |len: Dim| {
                let cut = (&full - &len).larger(&Dim::ZERO);
                let is_odd_behind = matches!(padding, Padding::Same { odd_in_front: false });
                (if is_odd_behind { cut.floor_div(&2_i64.into()) } else { ceil_div(&cut, 2) }, len)
            };
            let (front, len) = match (&requested, padding) {
                (Some(shape), _) => centered(shape[axis].into()),
                (None, Padding::Same { .. }) => centered(&space[axis] * &stride.into()),
                (None, _) => (pads[axis].into(), &full - &(pads[axis] + pads[count + axis]).into()),
            };
            Self { size, stride, dilation, front, len }
        };
        Ok((0..count).map(spread).collect())
    }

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
pub fn conv<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, filters) = (node.input(0)?, node.input(1)?);
    let (shape, (kernel, groups)) = (axes::image_shape(x)?, window::kernel_and_groups(node, filters)?);
    let spreads = Spread::of_axes(node, &shape[FIRST_SPATIAL..], &kernel)?;
    let divides = groups > 0 && filters.dim(0).as_size().is_some_and(|channels| channels.is_multiple_of(groups));
    ensure!(divides, "the filters {} do not split into {groups} groups", filters.ty());
    let (count, group_count, group_outputs) = (spreads.len(), Dim::from(groups), filters.dim(1));
    let strides: Vec<Dim> = spreads.iter().map(|spread| spread.stride.into()).collect();

    let read = spreads.iter().map(|spread| {
        let ((taps, dilation), (first, len)) = (spread.phase_window(), spread.kept_strides());
        let reach = Dim::from((taps - 1) * dilation);
        (&first - &reach, len + reach)
    });
    let operands = [excerpt(x, FIRST_SPATIAL, &read.collect::<Vec<_>>()), phase_filters(filters, groups, &spreads)];
    let dilations = spreads.iter().map(|spread| spread.phase_window().1).collect();
    let mut phases = node.builder.apply(Conv { strides: vec![1; count], dilations, groups }, &operands);
    if let Some(bias) = node.optional_input(2) {
        let each_phase = [group_count.clone(), Dim::product(&strides), group_outputs.clone()];
        let bias = bias.reshape(&[group_count.clone(), Dim::ONE, group_outputs.clone()]).broadcast(&each_phase);
        phases = phases + axes::per_channel(bias.reshape(&[Dim::product(&each_phase)]), phases);
    }

    // The channels go last for the copy, which is how a convolution writes them and how the next one wants them.
    let channels = &group_count * &group_outputs;
    let split = axes::regroup(phases, 1..2, &[&[group_count], &strides[..], &[group_outputs]].concat());
    let interleaved = (0..count).flat_map(|axis| [count + 3 + axis, 2 + axis]);
    let perm: Vec<usize> = [0].into_iter().chain(interleaved).chain([1, count + 2]).collect();
    let (mut merged, mut kept) = (vec![shape[0].clone()], Vec::new());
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

pub fn columns_to_image<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, image, block) = (node.input(0)?, node.sizes(1)?, node.sizes(2)?);
    let count = image.len();
    let fits = x.rank() == 3 && block.len() == count && count <= MAX_RANK;
    ensure!(fits, "{} does not hold blocks of {} of an image of {}", x.ty(), List(&block), List(&image));
    let strides = window::listed(node, "strides", count, 1)?;
    let dilations = window::listed(node, "dilations", count, 1)?;
    let pads = window::listed(node, "pads", 2 * count, 0)?;

    let block_count = |axis: usize| {
        let reach = (&block[axis] - &Dim::ONE) * dilations[axis].into();
        let padded = &image[axis] + &(pads[axis] + pads[count + axis]).into();
        ceil_div(&(padded - reach), strides[axis] as i64)
    };
    let blocks: Vec<Dim> = (0..count).map(block_count).collect();
    let leading = [x.dim(0), x.dim(1).floor_div(&Dim::product(&block))];
    let split = axes::regroup(axes::regroup(widen(x), 2..3, &blocks), 0..2, &[&leading, &block[..]].concat());
    let pairs = (FIRST_SPATIAL..FIRST_SPATIAL + count).flat_map(|axis| [axis, count + axis]);
    let paired = split.transpose(&(0..FIRST_SPATIAL).chain(pairs).collect::<Vec<_>>());
    let sums = (0..count).fold(paired, |x, axis| {
        let places = node.builder.iota(&image[axis]) + pads[axis] as f64;
        add_overlaps(x, FIRST_SPATIAL + axis, places, strides[axis], dilations[axis])
    });
    Ok(sums.cast(x.dtype()))
}

/// `axis` runs through a block and the next axis counts the blocks. They become one, of the sums at `places`.
fn add_overlaps<'g>(x: Expr<'g>, axis: usize, places: Expr<'g>, stride: usize, dilation: usize) -> Expr<'g> {
    let (builder, blocks) = (x.builder(), x.dim(axis + 1));
    let taps = builder.iota(&x.dim(axis)).unsqueeze(1);
    let starts = places - taps * dilation as f64;
    let block = filter::clamp(starts / stride as f64, &blocks);
    let is_hit = (block * stride as f64).compare(Comparison::Equal, starts);
    let terms = axes::merge(x, axis..axis + 2).gather(axis, taps * builder.size(&blocks) + block);
    let terms = axes::align(is_hit, axis, x.rank()).select(terms, x.scalar(0.0));
    axes::merge(reduce::sum(terms, &[axis]), axis..axis + 2)
}
