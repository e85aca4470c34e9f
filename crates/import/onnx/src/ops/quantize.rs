//! Quantize, dequantize, and integer matmuls and convolutions.

use schwann_ir::ops::{Comparison, Param, Reduction, UnaryFn};
use schwann_ir::{DType, Expr};

use super::matmul::numpy_matmul;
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
fn broadcast_to<'g>(node: &Node<'_, 'g>, values: Expr<'g>, x: Expr<'g>) -> Outcome<Expr<'g>> {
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
    let mut codes = widen(x.cast(precision) / broadcast_to(node, scale.cast(precision), x)?);
    if !to.is_float() {
        codes = codes.unary(UnaryFn::Round);
    }
    if let Some(zero) = zero {
        codes = codes + broadcast_to(node, zero.cast(codes.dtype()), x)?;
    }
    Ok(if node.flag("saturate", true)? || !to.is_float() {
        saturate(codes, to)
    } else {
        codes.cast(to)
    })
}

pub fn dequantize<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?.cast(DType::F32);
    let scale = node.input(1)?;
    let to = named_type(node, "output_dtype")?.unwrap_or(scale.dtype());
    let centered = zero_points(node, 2).map_or(Ok(x), |zero| {
        broadcast_to(node, float(zero), x).map(|zero| x - zero)
    })?;
    Ok((centered * broadcast_to(node, scale.cast(DType::F32), x)?).cast(to))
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

/// The indices of the inputs that hold a quantized operand.
#[derive(Clone, Copy)]
pub struct Quantized {
    pub values: usize,
    pub zero_point: usize,
}

/// A quantized operand minus its zero point, as `dtype`. `axis` maps the operand's rank to the axis
/// of per-channel zero points.
pub fn centered<'g>(
    node: &Node<'_, 'g>,
    operand: Quantized,
    axis: impl Fn(usize) -> usize,
    dtype: DType,
) -> Outcome<Expr<'g>> {
    let x = node.input(operand.values)?;
    ensure!(
        x.dtype().is_integer() && x.dtype().size() == 1,
        "expected bytes as input {}, found {}",
        operand.values,
        x.dtype()
    );
    let x = x.cast(DType::F32);
    Ok(zero_points(node, operand.zero_point)
        .map_or(x, |zero| x - along(float(zero), axis(x.rank()), x.rank()))
        .cast(dtype))
}

pub fn centered_matmul<'g>(
    node: &Node<'_, 'g>,
    left: Quantized,
    right: Quantized,
    dtype: DType,
) -> Outcome<Expr<'g>> {
    let left = centered(node, left, |rank| rank.saturating_sub(2), dtype)?;
    Ok(numpy_matmul(
        left,
        centered(node, right, |rank| rank.saturating_sub(1), dtype)?,
    ))
}

fn centered_conv<'g>(
    node: &Node<'_, 'g>,
    x: Quantized,
    filters: Quantized,
    dtype: DType,
) -> Outcome<Expr<'g>> {
    super::window::convolve(
        node,
        centered(node, x, |_| 1, dtype)?,
        centered(node, filters, |_| 0, dtype)?,
    )
}

/// Requantizes `sums`, which have `scale`, to the output's scale and zero point in inputs 6 and 7.
fn requantize<'g>(node: &Node<'_, 'g>, sums: Expr<'g>, scale: Expr<'g>) -> Outcome<Expr<'g>> {
    let output_scale = widen(node.input(6)?);
    let zero = node.input(7)?;
    let codes = sums * (scale / output_scale.reshape(&[]));
    ensure!(
        zero.dtype().is_integer(),
        "an output of {} is not supported yet",
        zero.dtype()
    );
    Ok(saturate(
        codes.unary(UnaryFn::Round) + zero.reshape(&[]).cast(DType::F32),
        zero.dtype(),
    ))
}

// The QLinear operators have a scale after each operand, and the Integer ones do not.
const ACTIVATIONS: Quantized = Quantized {
    values: 0,
    zero_point: 2,
};
const INTEGER_WEIGHTS: Quantized = Quantized {
    values: 1,
    zero_point: 3,
};
const QLINEAR_WEIGHTS: Quantized = Quantized {
    values: 3,
    zero_point: 5,
};

pub fn matmul_integer<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    centered_matmul(node, ACTIVATIONS, INTEGER_WEIGHTS, DType::I16)
}

pub fn conv_integer<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    centered_conv(node, ACTIVATIONS, INTEGER_WEIGHTS, DType::I16)
}

pub fn linear_matmul<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let scale = along(widen(node.input(1)?), 0, 2) * along(widen(node.input(4)?), 1, 2);
    requantize(
        node,
        centered_matmul(node, ACTIVATIONS, QLINEAR_WEIGHTS, DType::F32)?,
        scale,
    )
}

pub fn linear_conv<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let sums = centered_conv(node, ACTIVATIONS, QLINEAR_WEIGHTS, DType::F32)?;
    let sums = node.optional_input(8).map_or(sums, |bias| {
        sums + axes::per_channel(bias.cast(DType::F32), sums)
    });
    requantize(
        node,
        sums,
        node.input(1)?.reshape(&[]) * along(node.input(4)?, 1, sums.rank()),
    )
}
