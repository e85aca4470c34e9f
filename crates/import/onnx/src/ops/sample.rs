//! Operators that sample an image at computed coordinates: GridSample, DeformConv and RoiAlign.
//!
//! The channels go last, so that each position reads whole rows of one table of pixels.

use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};
use schwann_ir::{DType, Dim, Expr, MAX_SIZE};

use super::filter::{self, CUBIC_SLOPE, Filter};
use super::index::{checked, gather_at};
use super::slice::{padded_slice, part};
use super::window::{self, FIRST_SPATIAL};
use super::{axes, reduce, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// What lies beyond the edges of an image.
#[derive(Clone, Copy, PartialEq)]
enum PaddingMode {
    Zeros,
    Edge,
    Mirror { aligns_corners: bool },
}

/// Reads `[batch, points, channels]`, given `[batch, points]` positions on each spatial axis.
/// Without a filter it takes the nearest pixels.
fn read_at<'g>(
    image: Expr<'g>,
    indices: &[Expr<'g>],
    filter: Option<Filter>,
    beyond: PaddingMode,
) -> Expr<'g> {
    let builder = image.builder();
    let rank = FIRST_SPATIAL + indices.len();
    // Each spatial axis adds an axis of taps to `[batch, points]`.
    let tap_axes: Vec<usize> = (FIRST_SPATIAL..rank).collect();
    let mut coordinates = vec![axes::align(builder.iota(&image.dim(0)), 0, rank)];
    let mut weights = Vec::new();
    let mut framed = Vec::new();
    for (&axis, &indices) in tap_axes.iter().zip(indices) {
        let on_own_axis =
            |taps: Expr<'g>| axes::align(taps, 0, rank).move_axis(FIRST_SPATIAL, axis);
        let taps = match filter {
            None => indices.unary(UnaryFn::Round),
            Some(filter) => {
                let (taps, offsets) = filter::neighbours(indices, &filter.radius().into());
                weights.push(on_own_axis(filter.weight(offsets)));
                taps
            }
        };
        let size = image.dim(axis);
        let size_with_frame = image.dim(axis) + 2_i64.into();
        let inside = match beyond {
            PaddingMode::Zeros => filter::clamp(taps + 1.0, &size_with_frame),
            PaddingMode::Edge => filter::clamp(taps, &size),
            PaddingMode::Mirror { aligns_corners } => {
                mirror(taps, builder.size(&size).cast(taps.dtype()), aligns_corners)
            }
        };
        coordinates.push(on_own_axis(inside.cast(DType::I64)));
        framed.push((-&Dim::ONE, size_with_frame));
    }

    let source = if beyond == PaddingMode::Zeros {
        padded_slice(image, FIRST_SPATIAL, &framed)
    } else {
        image
    };
    let mut pixels = pixels_at(source, &coordinates);
    if let Some(weights) = weights.into_iter().reduce(|a, b| a * b) {
        let dtype = filter::interpolation_type(image.dtype());
        pixels = reduce::sum(
            pixels.cast(dtype) * weights.cast(dtype).unsqueeze(rank),
            &tap_axes,
        );
    }
    axes::merge(pixels.cast(image.dtype()), 1..rank)
}

/// `coordinates` are for the batch and the spatial axes. The channels are the last axis of the
/// result.
fn pixels_at<'g>(image: Expr<'g>, coordinates: &[Expr<'g>]) -> Expr<'g> {
    let table = image.move_axis(1, coordinates.len());
    // After a type error the table is a placeholder, which has no axes to index.
    if table.rank() == 0 {
        table
    } else {
        gather_at(table, coordinates)
    }
}

pub fn grid_sample<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let grid = widen(node.input(1)?);
    let shape = axes::image_shape(x)?;
    let last = x.last_axis();
    let space = &shape[FIRST_SPATIAL..];
    let fits = grid.rank() == x.rank() && grid.dtype().is_float() && !space.is_empty();
    ensure!(fits, "{} is not a grid for {}", grid.ty(), x.ty());
    let linear = Some(Filter::Linear);
    let cubic = Some(Filter::Cubic {
        slope: CUBIC_SLOPE.into(),
    });
    let modes = [
        ("linear", linear),
        ("bilinear", linear),
        ("nearest", None),
        ("cubic", cubic),
        ("bicubic", cubic),
    ];
    let aligns_corners = node.flag("align_corners", false)?;
    let paddings = [
        ("zeros", PaddingMode::Zeros),
        ("border", PaddingMode::Edge),
        ("reflection", PaddingMode::Mirror { aligns_corners }),
    ];

    // The reshapes require the batch of the input, and a coordinate for each spatial axis, the last
    // one first.
    let points = axes::regroup(axes::merge(grid, 1..last), 2..3, &[space.len().into()]);
    let points = axes::regroup(points, 0..1, &shape[..1]);
    let indices = space
        .iter()
        .zip((0..space.len()).rev())
        .map(|(size, column)| {
            let relative = axes::merge(part(points, 2, &column.into(), &Dim::ONE), 1..3) + 1.0;
            let size = node.builder.size(size).cast(grid.dtype());
            if aligns_corners {
                relative * 0.5 * (size - 1.0)
            } else {
                (relative * size - 1.0) * 0.5
            }
        });
    let filter = node.choice("mode", &modes)?;
    let beyond = node.choice("padding_mode", &paddings)?;
    let pixels = read_at(x, &indices.collect::<Vec<_>>(), filter, beyond);
    Ok(axes::regroup(
        pixels,
        1..2,
        &(1..last).map(|axis| grid.dim(axis)).collect::<Vec<_>>(),
    )
    .move_axis(last, 1))
}

/// Reads the moved entries of every window, and multiplies them by the filters as matrices.
pub fn deformable_conv<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let filters = node.input(1)?;
    let displacements = widen(node.input(2)?);
    let builder = node.builder;
    let shape = axes::image_shape(x)?;
    let (kernel, groups) = window::kernel_and_groups(node, filters)?;
    let count = shape.len() - FIRST_SPATIAL;
    let groups = Dim::from(groups);
    let offset_groups = node.int("offset_group", 1)?;
    let fits = count > 0 && kernel.len() == count && displacements.rank() == x.rank();
    ensure!(
        fits,
        "{}, filters {} and offsets {} differ in rank",
        x.ty(),
        filters.ty(),
        displacements.ty()
    );
    ensure!(
        offset_groups > 0 && !groups.is(0),
        "there must be at least one group"
    );
    let strides = window::listed(node, "strides", count, 1)?;
    let dilations = window::listed(node, "dilations", count, 1)?;
    let pads = window::listed(node, "pads", 2 * count, 0)?;
    let kernel: Vec<Dim> = kernel.into_iter().map(Dim::from).collect();
    let window_count = |axis: usize| {
        let padded = &shape[FIRST_SPATIAL + axis] + &(pads[axis] + pads[count + axis]).into();
        axes::ceil_div(
            &(padded - (&kernel[axis] - &Dim::ONE) * dilations[axis].into()),
            strides[axis] as i64,
        )
    };
    let windows: Vec<Dim> = (0..count).map(window_count).collect();

    // Channels that move together are read as one image.
    let images = &shape[0] * &offset_groups.into();
    let taps = Dim::product(&kernel);
    let positions = Dim::product(&windows);
    let channels = shape[1].floor_div(&offset_groups.into());
    let points = [images.clone(), &taps * &positions];
    let displacements = displacements.reshape(&[
        images.clone(),
        taps.clone(),
        count.into(),
        positions.clone(),
    ]);
    let indices = (0..count).map(|axis| {
        let along =
            |axis, size: &Dim, step| axes::align(builder.iota(size) * step as f64, axis, 2 * count);
        let unmoved = along(axis, &kernel[axis], dilations[axis])
            + along(count + axis, &windows[axis], strides[axis]);
        let unmoved = (unmoved - pads[axis] as f64)
            .cast(displacements.dtype())
            .broadcast(&[&kernel[..], &windows].concat());
        unmoved.reshape(&points[1..])
            + part(displacements, 2, &axis.into(), &Dim::ONE).reshape(&points)
    });
    let grouped = axes::regroup(x, 0..2, &[images, channels]);
    let mut entries = read_at(
        grouped,
        &indices.collect::<Vec<_>>(),
        Some(Filter::Linear),
        PaddingMode::Zeros,
    );
    if let Some(mask) = node.optional_input(4) {
        entries = entries * mask.reshape(&points).unsqueeze(2);
    }

    let k = filters.dim(1) * taps;
    let columns = entries.transpose_matrix().reshape(&[
        shape[0].clone(),
        groups.clone(),
        k.clone(),
        positions,
    ]);
    let rows = filters.reshape(&[groups.clone(), filters.dim(0).floor_div(&groups), k]);
    let sums = rows
        .matmul(columns)
        .reshape(&[&[shape[0].clone(), filters.dim(0)], &windows[..]].concat());
    Ok(node
        .optional_input(3)
        .map_or(sums, |bias| sums + axes::per_channel(bias, sums)))
}

/// Reflects whole `indices` in the middles of the outermost entries, or else in their outer edges.
fn mirror<'g>(indices: Expr<'g>, size: Expr<'g>, aligns_corners: bool) -> Expr<'g> {
    let margin = if aligns_corners { 0.0 } else { 0.5 };
    let period = ((size + (2.0 * margin - 1.0)) * 2.0).max(size.scalar(1.0));
    let phase = (indices + margin)
        .unary(UnaryFn::Abs)
        .binary(BinaryFn::Rem, period);
    phase.min(period - phase) - margin
}

pub fn affine_grid<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let theta = node.input(0)?;
    let shape = node.sizes(1)?;
    let builder = node.builder;
    let fits = matches!(shape.len(), 4 | 5) && theta.rank() == 3 && theta.dtype().is_float();
    ensure!(
        fits,
        "{} cannot transform an image with {} axes",
        theta.ty(),
        shape.len()
    );
    let space = &shape[FIRST_SPATIAL..];
    let matrices = widen(theta);
    let aligns_corners = node.flag("align_corners", false)?;

    let real = |size: &Dim| builder.size(size).cast(matrices.dtype());
    let coordinates = space.iter().enumerate().rev().map(|(axis, size)| {
        let doubled = builder.iota(size).cast(matrices.dtype()) * 2.0;
        let gaps = (size - &Dim::ONE).larger(&Dim::ONE);
        let relative = if aligns_corners {
            doubled / real(&gaps)
        } else {
            (doubled + 1.0) / real(size)
        };
        axes::align(relative - 1.0, axis, space.len())
    });
    let column = |values: Expr<'g>| {
        values
            .broadcast(space)
            .reshape(&[Dim::product(space), Dim::ONE])
    };
    let columns: Vec<_> = coordinates
        .chain([matrices.scalar(1.0)])
        .map(column)
        .collect();
    let points = builder
        .concat(&columns, 1)
        .matmul(matrices.transpose_matrix());
    Ok(points
        .reshape(&[&shape[..1], space, &[space.len().into()]].concat())
        .cast(theta.dtype()))
}

/// The entries that the bins of all regions read along one axis, as `[regions, bins, samples * 2]`.
struct BinTaps<'g> {
    entries: Expr<'g>,
    weights: Expr<'g>,
    /// All regions have as many samples as the largest one needs; the others ignore some.
    is_used: Expr<'g>,
    /// The samples in a bin, as `[regions, 1, 1]`; at least 1.
    samples: Expr<'g>,
}

impl<'g> BinTaps<'g> {
    /// `start` and `extent` are `[regions, 1, 1]`.
    fn of(
        node: &Node<'_, 'g>,
        [start, extent]: [Expr<'g>; 2],
        bins: i64,
        size: &Dim,
    ) -> Outcome<Self> {
        let builder = node.builder;
        let dtype = start.dtype();
        let ratio = node.int("sampling_ratio", 0)?;
        ensure!(
            (1..=MAX_SIZE).contains(&bins),
            "a region cannot have {bins} bins"
        );
        ensure!(ratio <= MAX_SIZE, "a bin cannot have {ratio} samples");
        let bin_extent = extent / bins as f64;
        let one = start.scalar(1.0);
        let (asked, most) = if ratio > 0 {
            (
                start.scalar(ratio as f64).broadcast(&start.shape()),
                ratio.into(),
            )
        } else {
            let asked = bin_extent.unary(UnaryFn::Ceil);
            (
                asked,
                node.bind_dim(reduce::max(asked, &[0]).max(one).cast(DType::I64))?,
            )
        };
        let samples = asked.max(one);
        let sample = builder.iota(&most).cast(dtype);
        let bin = builder.iota(&bins.into()).cast(dtype).unsqueeze(1);
        let indices = start + bin * bin_extent + (sample + 0.5) * bin_extent / samples;

        let is_near = (indices + 1.0).compare(
            Comparison::Equal,
            filter::clamp(indices + 1.0, &(size + &2_i64.into())),
        );
        let counts = is_near.binary(BinaryFn::And, sample.compare(Comparison::Less, asked));
        let (taps, offsets) = filter::neighbours(filter::clamp(indices, size), &Dim::ONE);
        let weights = counts
            .unsqueeze(3)
            .select(Filter::Linear.weight(offsets), start.scalar(0.0));
        let is_used = sample
            .compare(Comparison::Less, samples)
            .unsqueeze(3)
            .broadcast(&taps.shape());
        let [entries, weights, is_used] =
            [filter::clamp(taps, size).cast(DType::I64), weights, is_used]
                .map(|table| axes::merge(table, 2..4));
        Ok(Self {
            entries,
            weights,
            is_used,
            samples,
        })
    }
}

/// In mode `max` the result is the largest weighted pixel, not the largest sample; so ONNX defines
/// it.
pub fn roi_align<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let boxes = widen(node.input(1)?);
    let images = node.input(2)?;
    let fits = x.rank() == 4 && boxes.rank() == 2 && boxes.dtype().is_float();
    ensure!(fits, "{} does not hold regions of {}", boxes.ty(), x.ty());
    let takes_largest = node.choice("mode", &[("avg", false), ("max", true)])?;
    let mut mappings = [("half_pixel", true), ("output_half_pixel", false)];
    if node.opset < 16 {
        mappings.reverse();
    }
    let is_centered = node.choice("coordinate_transformation_mode", &mappings)?;

    let regions = boxes.dim(0);
    let scaled =
        boxes.reshape(&[regions.clone(), 4_i64.into()]) * node.float("spatial_scale", 1.0)?;
    let corners = if is_centered { scaled - 0.5 } else { scaled };
    let taps = |column: usize, bins, size: Dim| {
        let [start, end] =
            [column, column + 2].map(|at| part(corners, 1, &at.into(), &Dim::ONE).unsqueeze(2));
        let extent = if is_centered {
            end - start
        } else {
            (end - start).max(start.scalar(1.0))
        };
        BinTaps::of(node, [start, extent], node.int(bins, 1)?, &size)
    };
    let rows = taps(1, "output_height", x.dim(2))?;
    let columns = taps(0, "output_width", x.dim(3))?;

    // The axes are now: regions, rows of bins, columns of bins, taps down, taps across, and for
    // pixels the channels.
    let down = |table: Expr<'g>| table.unsqueeze(2).unsqueeze(4);
    let across = |table: Expr<'g>| table.unsqueeze(1).unsqueeze(3);
    let images = axes::align(checked(images.reshape(&[regions]), &x.dim(0)), 0, 5);
    let pixels = pixels_at(
        widen(x),
        &[images, down(rows.entries), across(columns.entries)],
    );
    let terms = pixels * (down(rows.weights) * across(columns.weights)).unsqueeze(5);
    let pooled = if takes_largest {
        let is_used = down(rows.is_used)
            .binary(BinaryFn::And, across(columns.is_used))
            .unsqueeze(5);
        reduce::max(
            is_used.select(terms, terms.scalar(f64::NEG_INFINITY)),
            &[3, 4],
        )
    } else {
        reduce::sum(terms, &[3, 4]) / axes::align(rows.samples * columns.samples, 0, 6)
    };
    Ok(axes::merge(pooled, 3..6).move_axis(3, 1).cast(x.dtype()))
}
