//! Works out the new size and the scale of each axis of a resize, from whichever of the two is
//! given.

use schwann_decompose::resize::AxisResize;
use schwann_ir::ops::{Concat, Reduction};
use schwann_ir::{DType, Dim, Expr, MAX_SIZE, Op};

use super::slice::part;
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// The `count` elements of a vector. Exporters join constant scales to computed ones; those stay
/// constants here.
pub fn entries(vector: Expr<'_>, count: usize) -> Outcome<Vec<Expr<'_>>> {
    let len = vector.ty().count();
    ensure!(
        len.as_size().is_none_or(|len| len == count),
        "expected {count} numbers, found {}",
        vector.ty()
    );
    let pieces = match vector.definition() {
        Some((Op::Concat(Concat { axis: 0 }), pieces))
            if len.is(count as i64) && vector.rank() == 1 =>
        {
            pieces
        }
        _ => vec![vector.reshape(&[count.into()])],
    };
    let elements = pieces.into_iter().flat_map(|piece| {
        let len = piece.dim(0).as_size().unwrap_or_default();
        (0..len).map(move |index| part(piece, 0, &index.into(), &Dim::ONE).reshape(&[]))
    });
    let elements: Vec<_> = elements.collect();
    ensure!(
        elements.len() == count,
        "expected {count} numbers, found {}",
        vector.ty()
    );
    Ok(elements)
}

/// A size is multiplied by its scale in `f32`, as ONNX Runtime does it: 10 times 0.7 is 7, although
/// that `f32` is less than 0.7. For a symbolic size, the fraction that the scale stands for has the
/// same effect.
pub fn by_scales<'g>(
    node: &Node<'_, 'g>,
    x: Expr<'g>,
    axes: &[usize],
    scales: &[Expr<'g>],
) -> Outcome<Vec<AxisResize<'g>>> {
    ensure!(
        scales.len() == axes.len(),
        "expected {} scales, found {}",
        axes.len(),
        scales.len()
    );
    let resize = |(&axis, &scale): (&usize, &Expr<'g>)| {
        let from = x.dim(axis);
        let product =
            (node.builder.size(&from).cast(DType::F32) * scale.cast(DType::F32)).cast(DType::I64);
        let Some(constant) = scale.as_scalar() else {
            return Ok(AxisResize::by_scale(
                x,
                axis,
                node.bind_dim(product)?,
                scale,
            ));
        };
        let [numerator, denominator] = as_fraction(constant as f32)?.map(Dim::from);
        let to = match product.as_scalar() {
            Some(size) if !denominator.is(1) => Dim::from(size as i64),
            _ => (&from * &numerator).floor_div(&denominator),
        };
        Ok(AxisResize::by_ratio(
            x,
            axis,
            to,
            [&numerator, &denominator],
        ))
    };
    axes.iter().zip(scales).map(resize).collect()
}

/// The first convergent of the continued fraction of `scale` that rounds to it.
fn as_fraction(scale: f32) -> Outcome<[i64; 2]> {
    /// Makes a whole number of every `f32` in the accepted range.
    const UNIT: u128 = 1 << 55;
    ensure!(
        (1.0 / MAX_SIZE as f32..=MAX_SIZE as f32).contains(&scale),
        "a scale cannot be {scale}"
    );
    let mut dividend = (f64::from(scale) * UNIT as f64) as u128;
    let mut divisor = UNIT;
    let mut earlier = [0, 1];
    let mut fraction = [1, 0];
    while (fraction[0] as f64 / fraction[1] as f64) as f32 != scale {
        let whole = (dividend / divisor) as i64;
        (earlier, fraction) = (
            fraction,
            [0, 1].map(|term| whole * fraction[term] + earlier[term]),
        );
        (dividend, divisor) = (divisor, dividend % divisor);
    }
    Ok(fraction)
}

/// With `common_scale`, all axes take the least or the greatest of the scales that `sizes` ask for.
pub fn to_sizes<'g>(
    x: Expr<'g>,
    axes: &[usize],
    sizes: &[Dim],
    common_scale: Option<Reduction>,
) -> Outcome<Vec<AxisResize<'g>>> {
    ensure!(
        sizes.len() == axes.len() && !axes.is_empty(),
        "expected {} sizes, found {}",
        axes.len(),
        sizes.len()
    );
    let asked = axes
        .iter()
        .zip(sizes)
        .map(|(&axis, to)| AxisResize::by_ratio(x, axis, to.clone(), [to, &x.dim(axis)]));
    let asked: Vec<AxisResize> = asked.collect();
    let Some(extreme) = common_scale else {
        return Ok(asked);
    };

    let scales: Vec<_> = asked
        .iter()
        .map(|resize| (resize.scale[0] / resize.scale[1]).unsqueeze(0))
        .collect();
    let scale = x
        .builder()
        .concat(&scales, 0)
        .reduce(extreme, &[0])
        .reshape(&[]);
    let choose = if extreme == Reduction::Min {
        Dim::smaller
    } else {
        Dim::larger
    };
    let resizes = asked.iter().map(|own| {
        let rounded = asked.iter().map(|AxisResize { axis, from, to, .. }| {
            if *axis == own.axis {
                to.clone()
            } else {
                (&(&(to + to) * &own.from) + from).floor_div(&(from + from))
            }
        });
        AxisResize::by_scale(
            x,
            own.axis,
            rounded.fold(own.to.clone(), |a, b| choose(&a, &b)),
            scale,
        )
    });
    Ok(resizes.collect())
}
