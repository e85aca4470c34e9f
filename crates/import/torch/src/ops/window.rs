//! Convolution and pooling.

use schwann_decompose::conv_transpose::{self, ConvTransposeAxis};
use schwann_decompose::window::{FIRST_SPATIAL, Window, WindowAxis};
use schwann_decompose::{Outcome, axes, ensure, reduce};
use schwann_ir::ops::{BinaryFn, Comparison};
use schwann_ir::{Dim, Expr};

use crate::call::Call;

fn window(
    sizes: &[usize],
    strides: &[usize],
    dilations: &[usize],
    pads: &[usize],
    ceil_mode: bool,
) -> Window {
    let slide = |axis: usize| WindowAxis {
        size: sizes[axis],
        stride: strides[axis],
        dilation: dilations[axis],
        padding: [pads[axis].into(), pads[axis].into()],
        ceil_mode,
    };
    (0..sizes.len()).map(slide).collect()
}

pub fn convolve<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.operand("input")?;
    let filters = call.operand("weight")?;
    let bias = call.if_given("bias", Call::operand)?;
    convolution(call, x, filters, bias, call.shape())
}

/// The convolution with the settings of `call`, whose result has `shape`.
pub fn convolution<'g>(
    call: &Call<'_, 'g>,
    x: Expr<'g>,
    filters: Expr<'g>,
    bias: Option<Expr<'g>>,
    shape: &[Dim],
) -> Outcome<Expr<'g>> {
    call.allow(&["output_padding"]);
    let sizes = filters
        .ty()
        .static_shape()
        .filter(|shape| shape.len() > FIRST_SPATIAL && !shape.contains(&0));
    let sizes = sizes
        .ok_or("its filters must have a fixed size")?
        .split_off(FIRST_SPATIAL);
    ensure!(
        x.rank() == filters.rank(),
        "{} and its filters {} differ in rank",
        x.ty(),
        filters.ty()
    );
    let listed = |name, least| call.for_each_axis(name, sizes.len(), least);
    let strides = listed("stride", 1)?;
    let dilations = listed("dilation", 1)?;
    let pads = listed("padding", 0)?;
    let groups = call.for_each_axis("groups", 1, 1)?[0];
    if call.flag("transposed") {
        let spread = |axis: usize| {
            let size = sizes[axis];
            let stride = strides[axis];
            let dilation = dilations[axis];
            Ok(ConvTransposeAxis {
                size,
                stride,
                dilation,
                front: pads[axis].into(),
                len: shape
                    .get(FIRST_SPATIAL + axis)
                    .ok_or("its result lacks an axis")?
                    .clone(),
            })
        };
        let spatial_axes: Vec<ConvTransposeAxis> =
            (0..sizes.len()).map(spread).collect::<Outcome<_>>()?;
        return conv_transpose::convolve(x, filters, bias, groups, &spatial_axes);
    }
    let sums = window(&sizes, &strides, &dilations, &pads, false).convolve(x, filters, groups);
    Ok(bias.map_or(sums, |bias| sums + axes::per_channel(bias, sums)))
}

/// `self` as a batch of images with `count` spatial axes. It may come without the batch axis.
fn images<'g>(call: &Call<'_, 'g>, count: usize) -> Outcome<Expr<'g>> {
    let x = call.operand("self")?;
    ensure!(
        (count + 1..=count + 2).contains(&x.rank()),
        "{} is no image with {count} spatial axes",
        x.ty()
    );
    Ok(x.with_rank(FIRST_SPATIAL + count))
}

/// Takes away a batch axis that [`images`] added.
fn as_given<'g>(call: &Call<'_, 'g>, result: Expr<'g>) -> Expr<'g> {
    if result.rank() > call.shape().len() {
        axes::merge(result, 0..2)
    } else {
        result
    }
}

fn pool_window(call: &Call<'_, '_>, count: usize) -> Outcome<Window> {
    let listed = |name: &str, least| call.for_each_axis(name, count, least);
    let sizes = listed("kernel_size", 1)?;
    let strides = if call.ints("stride")?.is_empty() {
        sizes.clone()
    } else {
        listed("stride", 1)?
    };
    let dilations = call
        .if_given("dilation", |_, name| listed(name, 1))?
        .unwrap_or(vec![1; count]);
    Ok(window(
        &sizes,
        &strides,
        &dilations,
        &listed("padding", 0)?,
        call.flag("ceil_mode"),
    ))
}

/// The second result has the index of each maximum within its channel.
pub fn max_pool<'g>(call: &Call<'_, 'g>, count: usize) -> Outcome<Vec<Expr<'g>>> {
    let x = images(call, count)?;
    let window = pool_window(call, count)?;
    let area = call
        .builder
        .size(&Dim::product(&x.shape()[FIRST_SPATIAL..]));
    let results = [
        window.max_pool(x),
        window.max_pool_indices(x).binary(BinaryFn::Rem, area),
    ];
    Ok(results.map(|result| as_given(call, result)).into())
}

pub fn average_pool<'g>(call: &Call<'_, 'g>, count: usize) -> Outcome<Expr<'g>> {
    let x = images(call, count)?;
    let window = pool_window(call, count)?;
    let counts_padding = call.flag("count_include_pad");
    let divisor = call.if_given("divisor_override", Call::operand)?;
    Ok(as_given(
        call,
        divisor.map_or_else(
            || window.average_pool(x, counts_padding),
            |divisor| window.sum_pool(x) / divisor,
        ),
    ))
}

pub fn adaptive_average<'g>(call: &Call<'_, 'g>, count: usize) -> Outcome<Expr<'g>> {
    call.allow(&["output_size"]);
    let x = images(call, count)?;
    let wanted = &call.shape()[call.shape().len().saturating_sub(count)..];
    let spatial = (FIRST_SPATIAL..).zip(wanted);
    let factors = spatial.clone().map(|(axis, to)| {
        x.dim(axis)
            .exact_div(to)?
            .as_size()
            .filter(|&factor| factor > 0)
    });
    let result = match factors.collect::<Option<Vec<usize>>>() {
        _ if wanted.iter().all(|size| size.is(1)) => {
            x.mean(&spatial.map(|(axis, _)| axis).collect::<Vec<_>>())
        }
        Some(sizes) if sizes.iter().all(|&size| size == 1) => x,
        Some(sizes) => {
            window(&sizes, &sizes, &vec![1; count], &vec![0; count], false).average_pool(x, false)
        }
        None => spatial.fold(x, |x, (axis, to)| uneven_means(x, axis, to)),
    };
    Ok(as_given(call, result))
}

/// Entry `i` of `to` is the mean of all those that the interval from `i / to` to `(i + 1) / to` of
/// the axis touches.
fn uneven_means<'g>(x: Expr<'g>, axis: usize, to: &Dim) -> Expr<'g> {
    let builder = x.builder();
    let from = x.dim(axis);
    let entries = builder.iota(to).unsqueeze(1);
    let length = builder.size(&from);
    let count = builder.size(to);
    let starts = entries * length / count;
    let ends = ((entries + 1.0) * length + count - 1.0) / count;
    let taps = starts + builder.iota(&(from.floor_div(to) + 2_i64.into()));
    let aligned = |values| axes::align(values, axis, x.rank() + 1);
    let terms = x.gather(axis, taps.min(length - 1.0));
    let sums = reduce::sum(
        aligned(taps.compare(Comparison::Less, ends)).select(terms, x.scalar(0.0)),
        &[axis + 1],
    );
    axes::merge(
        sums / aligned((ends - starts).cast(x.dtype())),
        axis..axis + 2,
    )
}
