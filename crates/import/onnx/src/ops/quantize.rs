//! Conversions to and from quantized values, and products of them.

use schwann_ir::ops::{Comparison, Param, Reduction, UnaryFn};
use schwann_ir::{DType, Expr};

use super::product::multiply;
use super::{axes, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::tensor;

/// `x` as `to`, with what is out of range moved to the nearest end.
pub fn saturate(x: Expr<'_>, to: DType) -> Expr<'_> {
    if x.dtype().is_float() && to.is_integer() {
        return x.cast(to);
    }
    let range = to.finite_range();
    x.max(x.scalar(*range.start()))
        .min(x.scalar(*range.end()))
        .cast(to)
}

/// The type that an attribute names, unless it is absent or 0.
fn named_type(node: &Node, name: &str) -> Outcome<Option<DType>> {
    node.optional_int(name)?
        .filter(|&code| code != 0)
        .map(tensor::dtype)
        .transpose()
}

/// The zero points in an input. Weights have one for each channel, but usually the same, which the
/// compiler should see.
fn zero_points<'g>(node: &Node<'_, 'g>, index: usize) -> Option<Expr<'g>> {
    let zeros = node.optional_input(index)?;
    let stored = zeros
        .matches::<Param, 0>()
        .and_then(|(param, [])| node.scope.shared.store.borrow().weights.get(&param.name));
    let values = stored
        .filter(|stored| stored.dtype().is_integer() && stored.dtype().size() == 1)
        .map(|stored| stored.floats());
    Some(match values.as_deref() {
        Some([first, rest @ ..]) if rest.iter().all(|value| value == first) => {
            zeros.scalar(*first).broadcast(&zeros.shape())
        }
        _ => zeros,
    })
}

/// As `f32`, in which the compiler expects the arithmetic on quantized values.
fn float(x: Expr<'_>) -> Expr<'_> {
    x.as_scalar().map_or_else(
        || x.cast(DType::F32),
        |value| x.builder().scalar(DType::F32, value),
    )
}

/// Lines scales or zero points up with `x`: one for all, one for each entry of an axis, or one for
/// each block.
fn spread<'g>(node: &Node<'_, 'g>, values: Expr<'g>, x: Expr<'g>) -> Outcome<Expr<'g>> {
    let axis = node.int("axis", 1)?;
    let block = node.int("block_size", 0)?;
    if values.rank() == 0 || values.ty().count().is(1) && block == 0 {
        return Ok(values.reshape(&[]));
    }
    let axis = axes::resolve(axis, x.rank())?;
    if block == 0 {
        return Ok(axes::align(values, axis, x.rank()).broadcast(&x.shape()));
    }
    ensure!(
        block > 0 && values.rank() == x.rank(),
        "{} cannot scale {} in blocks of {block}",
        values.ty(),
        x.ty()
    );
    Ok(values
        .gather(axis, node.builder.iota(&x.dim(axis)) / block as f64)
        .broadcast(&x.shape()))
}

pub fn quantize<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let scale = node.input(1)?;
    let zero = node.optional_input(2);
    let to = named_type(node, "output_dtype")?
        .or(zero.map(Expr::dtype))
        .unwrap_or(DType::U8);
    let precision = named_type(node, "precision")?.unwrap_or(scale.dtype());
    let precision = if precision.is_float() && precision.size() > 1 {
        precision
    } else {
        DType::F32
    };
    let mut steps = widen(x.cast(precision) / spread(node, scale.cast(precision), x)?);
    if !to.is_float() {
        steps = steps.unary(UnaryFn::Round);
    }
    if let Some(zero) = zero {
        steps = steps + spread(node, zero.cast(steps.dtype()), x)?;
    }
    Ok(if node.flag("saturate", true)? || !to.is_float() {
        saturate(steps, to)
    } else {
        steps.cast(to)
    })
}

pub fn dequantize<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?.cast(DType::F32);
    let scale = node.input(1)?;
    let to = named_type(node, "output_dtype")?.unwrap_or(scale.dtype());
    let centered = zero_points(node, 2).map_or(Ok(x), |zero| {
        spread(node, float(zero), x).map(|zero| x - zero)
    })?;
    Ok((centered * spread(node, scale.cast(DType::F32), x)?).cast(to))
}

/// Bytes that span the range of `x`, their scale and their zero point.
pub fn quantize_dynamically(x: Expr<'_>) -> [Expr<'_>; 3] {
    let extreme = |reduction| {
        x.reshape(&[x.ty().count()])
            .reduce(reduction, &[0])
            .reshape(&[])
    };
    let low = extreme(Reduction::Min).min(x.scalar(0.0));
    let high = extreme(Reduction::Max).max(x.scalar(0.0));
    let scale = high
        .compare(Comparison::Equal, low)
        .select(x.scalar(1.0), (high - low) / 255.0);
    let zero = saturate((-low / scale).unary(UnaryFn::Round), DType::U8);
    [
        saturate(
            (x / scale).unary(UnaryFn::Round) + zero.cast(x.dtype()),
            DType::U8,
        ),
        scale,
        zero,
    ]
}

/// `values`, if it is a vector of several, lined up with `axis` of a tensor of `rank`.
pub fn along(values: Expr<'_>, axis: usize, rank: usize) -> Expr<'_> {
    match values.rank() {
        _ if values.ty().count().is(1) => values.reshape(&[]),
        1 => axes::align(values, axis, rank),
        _ => values,
    }
}

/// An input minus its zero point, as `dtype`.
pub fn centered<'g>(
    node: &Node<'_, 'g>,
    [value, zero]: [usize; 2],
    axis: impl Fn(usize) -> usize,
    dtype: DType,
) -> Outcome<Expr<'g>> {
    let x = node.input(value)?;
    ensure!(
        x.dtype().is_integer() && x.dtype().size() == 1,
        "expected bytes as input {value}, found {}",
        x.dtype()
    );
    let x = x.cast(DType::F32);
    Ok(zero_points(node, zero)
        .map_or(x, |zero| x - along(float(zero), axis(x.rank()), x.rank()))
        .cast(dtype))
}

pub fn centered_matmul<'g>(
    node: &Node<'_, 'g>,
    left: [usize; 2],
    right: [usize; 2],
    dtype: DType,
) -> Outcome<Expr<'g>> {
    let left = centered(node, left, |rank| rank.saturating_sub(2), dtype)?;
    Ok(multiply(
        left,
        centered(node, right, |rank| rank.saturating_sub(1), dtype)?,
    ))
}

fn centered_conv<'g>(
    node: &Node<'_, 'g>,
    x: [usize; 2],
    filters: [usize; 2],
    dtype: DType,
) -> Outcome<Expr<'g>> {
    super::window::convolve(
        node,
        centered(node, x, |_| 1, dtype)?,
        centered(node, filters, |_| 0, dtype)?,
    )
}

/// Scales the sums of a product to the output's steps, which inputs 6 and 7 describe.
fn requantize<'g>(node: &Node<'_, 'g>, sums: Expr<'g>, scale: Expr<'g>) -> Outcome<Expr<'g>> {
    let step = widen(node.input(6)?);
    let zero = node.input(7)?;
    let steps = sums * (scale / step.reshape(&[]));
    ensure!(
        zero.dtype().is_integer(),
        "an output of {} is not supported yet",
        zero.dtype()
    );
    Ok(saturate(
        steps.unary(UnaryFn::Round) + zero.reshape(&[]).cast(DType::F32),
        zero.dtype(),
    ))
}

pub fn matmul_integer<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    centered_matmul(node, [0, 2], [1, 3], DType::I16)
}

pub fn conv_integer<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    centered_conv(node, [0, 2], [1, 3], DType::I16)
}

pub fn linear_matmul<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let scale = along(widen(node.input(1)?), 0, 2) * along(widen(node.input(4)?), 1, 2);
    requantize(
        node,
        centered_matmul(node, [0, 2], [3, 5], DType::F32)?,
        scale,
    )
}

pub fn linear_conv<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let sums = centered_conv(node, [0, 2], [3, 5], DType::F32)?;
    let sums = node.optional_input(8).map_or(sums, |bias| {
        sums + axes::per_channel(bias.cast(DType::F32), sums)
    });
    requantize(
        node,
        sums,
        node.input(1)?.reshape(&[]) * along(node.input(4)?, 1, sums.rank()),
    )
}
