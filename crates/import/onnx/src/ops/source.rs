//! Operators whose results follow from attributes and sizes.

use schwann_ir::ops::{Cast, UnaryFn};
use schwann_ir::{DType, Dim, Expr, MAX_SIZE, Tensor};

use super::axes::ceil_div;
use super::{scale, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::proto::AttributeType;

pub fn constant<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let floats = |shape: &[usize], values: &[f32]| {
        Tensor::from_floats(DType::F32, shape, values.iter().map(|&x| x.into()))
    };
    let ints = |shape: &[usize], values: &[i64]| {
        Tensor::from_ints(DType::I64, shape, values.iter().map(|&x| x.into()))
    };
    let forms = [
        node.tensor("value")?,
        node.attribute("value_float", AttributeType::Float)?
            .map(|value| floats(&[], &[value.f])),
        node.attribute("value_floats", AttributeType::Floats)?
            .map(|list| floats(&[list.floats.len()], &list.floats)),
        node.optional_int("value_int")?
            .map(|value| ints(&[], &[value])),
        node.ints("value_ints")?
            .map(|list| ints(&[list.len()], list)),
    ];
    let mut values = forms.into_iter().flatten();
    let value = values
        .next()
        .ok_or("it has no dense numeric value; others are not supported yet")?;
    ensure!(values.next().is_none(), "it has several values");
    let name = node.proto.output.first().ok_or("it has no output")?;
    Ok(node
        .scope
        .shared
        .store
        .borrow_mut()
        .weights
        .define(node.builder, name, value))
}

pub fn constant_of_shape<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let value = node
        .tensor("value")?
        .unwrap_or_else(|| Tensor::from_floats(DType::F32, &[], [0.0]));
    ensure!(
        value.len() == 1,
        "`value` must have one element, not {}",
        value.len()
    );
    Ok(node
        .builder
        .constant(value)
        .reshape(&[])
        .broadcast(&node.sizes(0)?))
}

pub fn shape<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let shape = node.input(0)?.shape();
    let rank = shape.len() as i64;
    let clamp = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let start = clamp(node.int("start", 0)?);
    let end = clamp(node.int("end", rank)?);
    Ok(node.builder.sizes(&shape[start..end.max(start)]))
}

pub fn range<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    ensure!(
        node.int("stash_type", 1)? == 1,
        "a `stash_type` other than float32 is not supported"
    );
    let scalar = |index| node.input(index).map(|input| input.reshape(&[]));
    let start = scalar(0)?;
    let limit = scalar(1)?;
    let delta = scalar(2)?;
    let len = match known_length(node, [start, limit, delta])? {
        Some(len) => len.larger(&Dim::ZERO),
        None => {
            let [start, limit, delta] = [start, limit, delta].map(|x| {
                if x.dtype().is_float() {
                    widen(x)
                } else {
                    x.cast(DType::F64)
                }
            });
            let len = ((limit - start) / delta)
                .unary(UnaryFn::Ceil)
                .cast(DType::I64);
            node.bind_dims(len.max(len.scalar(0.0)))?.remove(0)
        }
    };
    ensure!(
        len.as_const().is_none_or(|len| len <= MAX_SIZE),
        "the range has {len} elements, which is too many"
    );

    let first = widen(start);
    let counts = node.builder.iota(&len).cast(widen(start).dtype());
    let offsets = delta
        .as_scalar()
        .map_or_else(|| counts * widen(delta), |step| scale(counts, step));
    Ok(if start.as_scalar() == Some(0.0) {
        offsets
    } else {
        offsets + first
    }
    .cast(start.dtype()))
}

/// The length of a range, if it follows from the sizes alone. It may be negative.
fn known_length(node: &Node, [start, limit, delta]: [Expr; 3]) -> Outcome<Option<Dim>> {
    let Some(step) = delta.as_scalar() else {
        return Ok(None);
    };
    ensure!(step.is_finite() && step != 0.0, "the step cannot be {step}");
    if let (Some(start), Some(limit)) = (start.as_scalar(), limit.as_scalar()) {
        return Ok(Some(Dim::from(((limit - start) / step).ceil() as i64)));
    }
    let bounds = whole_number(node.input(0)?)
        .zip(whole_number(node.input(1)?))
        .filter(|_| step.fract() == 0.0);
    Ok(bounds.map(|(start, limit)| {
        ceil_div(
            &if step > 0.0 {
                limit - start
            } else {
                start - limit
            },
            step.abs() as i64,
        )
    }))
}

/// The size that the one element of `x` equals. Position encodings count in floats, up to a size
/// that was cast.
fn whole_number(x: Expr<'_>) -> Option<Dim> {
    if !x.dtype().is_float() {
        return x.as_sizes()?.pop();
    }
    match x.matches::<Cast, 1>() {
        Some((_, [source])) => source.as_sizes()?.pop(),
        None => x
            .as_scalar()
            .filter(|value| value.fract() == 0.0)
            .map(|value| Dim::from(value as i64)),
    }
}
