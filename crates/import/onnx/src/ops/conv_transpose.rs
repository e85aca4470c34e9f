//! The transposes of sliding a window: each entry of the input is spread over a window of the
//! result.

use schwann_decompose::conv_transpose::*;
use schwann_ir::ops::Comparison;
use schwann_ir::{Dim, Expr, List, MAX_RANK};

use super::axes::{self, ceil_div};
use super::window::{self, FIRST_SPATIAL, Padding};
use super::{filter, reduce, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;

fn spatial_axes(
    node: &Node<'_, '_>,
    space: &[Dim],
    kernel: &[i64],
) -> Outcome<Vec<ConvTransposeAxis>> {
    let count = space.len();
    let sizes = window::checked("kernel_shape", kernel, count, 1)?;
    let strides = window::listed(node, "strides", count, 1)?;
    let dilations = window::listed(node, "dilations", count, 1)?;
    let extras = window::listed(node, "output_padding", count, 0)?;
    let pads = window::listed(node, "pads", 2 * count, 0)?;
    let padding = Padding::of(node, &pads)?;
    // Some exporters list the batch and the channels too.
    let requested = node
        .ints("output_shape")?
        .filter(|shape| !shape.is_empty())
        .map(|shape| {
            let spatial = if shape.len() == FIRST_SPATIAL + count {
                &shape[FIRST_SPATIAL..]
            } else {
                shape
            };
            window::checked("output_shape", spatial, count, 1)
        });
    let requested = requested.transpose()?;

    let spread = |axis: usize| {
        let size = sizes[axis];
        let stride = strides[axis];
        let dilation = dilations[axis];
        let full = (&space[axis] - &Dim::ONE) * stride.into()
            + ((size - 1) * dilation + 1 + extras[axis]).into();
        let centered = |len: Dim| {
            let cut = (&full - &len).larger(&Dim::ZERO);
            let is_odd_behind = matches!(
                padding,
                Padding::Same {
                    odd_in_front: false
                }
            );
            (
                if is_odd_behind {
                    cut.floor_div(&2_i64.into())
                } else {
                    ceil_div(&cut, 2)
                },
                len,
            )
        };
        let (front, len) = match (&requested, padding) {
            (Some(shape), _) => centered(shape[axis].into()),
            (None, Padding::Same { .. }) => centered(&space[axis] * &stride.into()),
            (None, _) => (
                pads[axis].into(),
                &full - &(pads[axis] + pads[count + axis]).into(),
            ),
        };
        ConvTransposeAxis {
            size,
            stride,
            dilation,
            front,
            len,
        }
    };
    Ok((0..count).map(spread).collect())
}

pub fn conv<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let filters = node.input(1)?;
    let shape = axes::image_shape(x)?;
    let (kernel, groups) = window::kernel_and_groups(node, filters)?;
    convolve(
        x,
        filters,
        node.optional_input(2),
        groups,
        &spatial_axes(node, &shape[FIRST_SPATIAL..], &kernel)?,
    )
}

pub fn col2im<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let image = node.sizes(1)?;
    let block = node.sizes(2)?;
    let count = image.len();
    let fits = x.rank() == 3 && block.len() == count && count <= MAX_RANK;
    ensure!(
        fits,
        "{} does not hold blocks of {} of an image of {}",
        x.ty(),
        List(&block),
        List(&image)
    );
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
    let split = axes::regroup(
        axes::regroup(widen(x), 2..3, &blocks),
        0..2,
        &[&leading, &block[..]].concat(),
    );
    let pairs = (FIRST_SPATIAL..FIRST_SPATIAL + count).flat_map(|axis| [axis, count + axis]);
    let paired = split.transpose(&(0..FIRST_SPATIAL).chain(pairs).collect::<Vec<_>>());
    let sums = (0..count).fold(paired, |x, axis| {
        let positions = node.builder.iota(&image[axis]) + pads[axis] as f64;
        add_overlaps(
            x,
            FIRST_SPATIAL + axis,
            positions,
            strides[axis],
            dilations[axis],
        )
    });
    Ok(sums.cast(x.dtype()))
}

/// `axis` runs through a block and the next axis counts the blocks. They become one, of the sums at
/// `positions`.
fn add_overlaps<'g>(
    x: Expr<'g>,
    axis: usize,
    positions: Expr<'g>,
    stride: usize,
    dilation: usize,
) -> Expr<'g> {
    let builder = x.builder();
    let blocks = x.dim(axis + 1);
    let taps = builder.iota(&x.dim(axis)).unsqueeze(1);
    let starts = positions - taps * dilation as f64;
    let block = filter::clamp(starts / stride as f64, &blocks);
    let is_hit = (block * stride as f64).compare(Comparison::Equal, starts);
    let terms = axes::merge(x, axis..axis + 2).gather(axis, taps * builder.size(&blocks) + block);
    let terms = axes::align(is_hit, axis, x.rank()).select(terms, x.scalar(0.0));
    axes::merge(reduce::sum(terms, &[axis]), axis..axis + 2)
}
