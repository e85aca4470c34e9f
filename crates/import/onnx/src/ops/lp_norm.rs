//! Lp pooling and normalization, local response normalization and mean-variance normalization.

use schwann_ir::ops::{BinaryFn, Comparison, Reduction, UnaryFn};
use schwann_ir::{Dim, Expr, MAX_SIZE};

use super::slice::padded_slice;
use super::window::{self, FIRST_SPATIAL};
use super::{axes, reduce, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// What the definition of MeanVarianceNormalization adds to the deviation.
const DEVIATION_EPSILON: f32 = 1e-9;

/// The norm of the node's order `p`, of the groups that `sum` adds up.
fn lp_norm<'g>(
    node: &Node<'_, 'g>,
    x: Expr<'g>,
    sum: impl Fn(Expr<'g>) -> Outcome<Expr<'g>>,
) -> Outcome<Expr<'g>> {
    let power = |x: Expr<'g>, exponent| x.binary(BinaryFn::Pow, x.scalar(exponent));
    ensure!(x.dtype().is_float(), "expected floats, found {}", x.ty());
    Ok(match node.int("p", 2)? {
        1 => sum(x.unary(UnaryFn::Abs))?,
        2 => sum(x * x)?.unary(UnaryFn::Sqrt),
        order @ 3.. => power(
            sum(power(x.unary(UnaryFn::Abs), order as f64))?,
            1.0 / order as f64,
        ),
        order => return Err(format!("`p` cannot be {order}")),
    })
}

pub fn lp_pool<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    Ok(lp_norm(node, widen(x), |powers| window::sums(node, powers))?.cast(x.dtype()))
}

pub fn global_lp_pool<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let space: Vec<usize> = (FIRST_SPATIAL..axes::image_shape(x)?.len()).collect();
    Ok(lp_norm(node, widen(x), |powers| Ok(reduce::sum(powers, &space)))?.cast(x.dtype()))
}

/// Zeros stay zeros. Dividing by the largest entry first keeps the powers from overflowing or
/// vanishing.
pub fn lp_normalize<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let wide = widen(x);
    let row = [axes::resolve(node.int("axis", -1)?, x.rank())?];
    let one_unless = |is_usable: Expr<'g>, divisor| is_usable.select(divisor, wide.scalar(1.0));
    let is_positive = |values: Expr<'g>| values.scalar(0.0).compare(Comparison::Less, values);
    let largest = reduce::max(wide.unary(UnaryFn::Abs), &row);
    let is_finite = largest.compare(Comparison::Less, wide.scalar(f64::INFINITY));
    let scaled = wide
        / one_unless(
            is_positive(largest).binary(BinaryFn::And, is_finite),
            largest,
        );
    let norm = lp_norm(node, scaled, |powers| Ok(reduce::sum(powers, &row)))?;
    let is_zero = norm.compare(Comparison::Equal, wide.scalar(0.0));
    Ok((scaled / one_unless(is_zero.unary(UnaryFn::Not), norm)).cast(x.dtype()))
}

pub fn local_response_norm<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let size = node.required_int("size")?;
    ensure!((1..=MAX_SIZE).contains(&size), "`size` cannot be {size}");
    let wide = widen(x);
    let shape = axes::image_shape(x)?;
    let padded = padded_slice(
        wide * wide,
        1,
        &[(Dim::from(-((size - 1) / 2)), &shape[1] + &(size - 1).into())],
    );
    let sums = padded
        .windows(1, size as usize, 1, 1)
        .reduce(Reduction::Sum, &[x.rank()])
        .reshape(&shape);
    let energy = sums * (node.float("alpha", 1e-4)? / size as f64) + node.float("bias", 1.0)?;
    Ok(
        (wide * energy.binary(BinaryFn::Pow, wide.scalar(-node.float("beta", 0.75)?)))
            .cast(x.dtype()),
    )
}

pub fn mean_variance_norm<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let mut group = axes::resolve_all(node.ints("axes")?.unwrap_or(&[0, 2, 3]), x.rank())?;
    if group.is_empty() {
        group.extend(0..x.rank());
    }
    let centered = widen(x) - widen(x).mean(&group);
    let deviation = (centered * centered).mean(&group).unary(UnaryFn::Sqrt);
    Ok((centered / (deviation + node.float("epsilon", DEVIATION_EPSILON)?)).cast(x.dtype()))
}
