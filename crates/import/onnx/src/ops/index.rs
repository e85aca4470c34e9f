//! Operators that pick or write elements by their indices, or give indices.

pub use schwann_decompose::index::*;
use schwann_ir::ops::{BinaryFn, Comparison, NonZero, UnaryFn, Update};
use schwann_ir::{DType, Dim, Expr};

use super::axes;
use super::slice::part;
use crate::error::{Outcome, ensure};
use crate::node::Node;

fn data_and_indices<'g>(node: &Node<'_, 'g>) -> Outcome<(Expr<'g>, Expr<'g>)> {
    let indices = node.input(1)?;
    ensure!(
        indices.dtype().is_integer(),
        "indices must be integers, not {}",
        indices.dtype()
    );
    Ok((node.input(0)?, indices))
}

pub fn gather<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, indices) = data_and_indices(node)?;
    Ok(x.gather(axes::resolve(node.int("axis", 0)?, x.rank())?, indices))
}

pub fn gather_elements<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, indices) = data_and_indices(node)?;
    let indexed = axes::resolve(node.int("axis", 0)?, x.rank())?;
    ensure!(
        indices.rank() == x.rank(),
        "{} and its indices {} differ in rank",
        x.ty(),
        indices.ty()
    );
    Ok(take_along(x, indexed, indices))
}

pub fn gather_nd<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, indices) = data_and_indices(node)?;
    Ok(gather_at(x, &tuple_coordinates(node, x, indices)?))
}

pub fn scatter_elements<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, indices) = data_and_indices(node)?;
    let indexed = axes::resolve(node.int("axis", 0)?, x.rank())?;
    ensure!(
        indices.rank() == x.rank(),
        "{} and its indices {} differ in rank",
        x.ty(),
        indices.ty()
    );
    scatter_at(node, x, &element_coordinates(x, indexed, indices))
}

pub fn scatter_nd<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, indices) = data_and_indices(node)?;
    scatter_at(node, x, &tuple_coordinates(node, x, indices)?)
}

/// Writes new tokens into a KV cache, each sequence from its own offset.
pub fn tensor_scatter<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let builder = node.builder;
    let cache = node.input(0)?;
    let updates = node.input(1)?;
    let axis = axes::resolve(node.int("axis", -2)?, cache.rank())?;
    let mut coordinates: Vec<Expr> = (0..=axis)
        .map(|own| axes::align(builder.iota(&updates.dim(own)), own, axis + 1))
        .collect();
    let mut locations = node.optional_input(2).map_or(coordinates[axis], |starts| {
        coordinates[axis] + axes::align(starts, 0, axis + 1)
    });
    if node.choice("mode", &[("linear", false), ("circular", true)])? {
        locations = locations.binary(BinaryFn::Rem, builder.size(&cache.dim(axis)));
    }
    coordinates[axis] = checked(locations, &cache.dim(axis));
    Ok(write_at(cache, &coordinates, updates, Update::Replace))
}

pub fn max_unpool<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, indices) = data_and_indices(node)?;
    let mut shape = axes::image_shape(x)?;
    let kernel = node.ints("kernel_shape")?.unwrap_or_default();
    let strides = node
        .ints("strides")?
        .map_or(vec![1; kernel.len()], <[i64]>::to_vec);
    let pads = node
        .ints("pads")?
        .map_or(vec![0; 2 * kernel.len()], <[i64]>::to_vec);
    let fits = kernel.len() + 2 == shape.len()
        && strides.len() == kernel.len()
        && pads.len() == 2 * kernel.len();
    ensure!(fits, "the window does not fit {}", x.ty());
    for (axis, size) in shape[2..].iter_mut().enumerate() {
        let padding = Dim::from(pads[axis]) + pads[axis + kernel.len()].into();
        *size = (&*size - &Dim::ONE) * strides[axis].into() + kernel[axis].into() - padding;
    }
    if node.optional_input(2).is_some() {
        shape = node.sizes(2)?;
    }
    let zeros = x.scalar(0.0).broadcast(&[Dim::product(&shape)]);
    Ok(write_at(zeros, &[indices.cast(DType::I64)], x, Update::Replace).reshape(&shape))
}

fn scatter_at<'g>(node: &Node<'_, 'g>, x: Expr<'g>, coordinates: &[Expr<'g>]) -> Outcome<Expr<'g>> {
    let reductions = [
        ("none", Some(Update::Replace)),
        ("add", Some(Update::Add)),
        ("mul", Some(Update::Mul)),
        ("max", Some(Update::Max)),
        ("min", Some(Update::Min)),
        ("mean", None),
    ];
    let updates = node.input(2)?;
    if let Some(update) = node.choice("reduction", &reductions)? {
        return Ok(write_at(x, coordinates, updates, update));
    }
    let add = |[x, updates]: [Expr<'g>; 2]| write_at(x, coordinates, updates, Update::Add);
    let operands = [x, updates].map(|operand| operand.cast(DType::F64));
    let mean = add(operands)
        / add(operands.map(|operand| operand.scalar(1.0).broadcast(&operand.shape())));
    Ok(if x.dtype().is_float() {
        mean
    } else {
        mean.unary(UnaryFn::Floor)
    }
    .cast(x.dtype()))
}

fn tuple_coordinates<'g>(
    node: &Node<'_, 'g>,
    x: Expr<'g>,
    indices: Expr<'g>,
) -> Outcome<Vec<Expr<'g>>> {
    let index_shape = indices.shape();
    let (tuple_len, tuples) = index_shape
        .split_last()
        .ok_or("the indices must have an axis")?;
    let tuple_len = tuple_len
        .as_size()
        .ok_or("index tuples whose length is not fixed are not supported yet")?;
    let batch_rank = usize::try_from(node.int("batch_dims", 0)?)
        .map_err(|_| "`batch_dims` cannot be negative")?;
    let fits = batch_rank <= tuples.len() && tuple_len > 0 && batch_rank + tuple_len <= x.rank();
    ensure!(
        fits,
        "{} cannot index {} with {batch_rank} batch axes",
        indices.ty(),
        x.ty()
    );

    // The reshape requires the batch sizes of both inputs to be equal.
    let batch_indices = (0..batch_rank).map(|axis| {
        axes::align(
            node.builder
                .iota(&x.dim(axis))
                .reshape(&tuples[axis..=axis]),
            axis,
            tuples.len(),
        )
    });
    let given_indices = (0..tuple_len).map(|entry| {
        let column = part(indices, tuples.len(), &entry.into(), &Dim::ONE).reshape(tuples);
        checked(column, &x.dim(batch_rank + entry))
    });
    Ok(batch_indices.chain(given_indices).collect())
}

pub fn nonzero<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let builder = node.builder;
    let count = node.fresh_size(0, 1);
    let shape = x.shape();
    let mask = x.cast(DType::Bool).reshape(&[x.ty().count()]);
    let positions = builder.apply(NonZero { count }, &[mask]);
    let per_axis = |sizes: &[Dim]| builder.sizes(sizes).unsqueeze(1);
    let strides: Vec<Dim> = (1..=shape.len())
        .map(|next| Dim::product(&shape[next..]))
        .collect();
    Ok((positions / per_axis(&strides)).binary(BinaryFn::Rem, per_axis(&shape)))
}

pub fn trilu<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let builder = node.builder;
    let shape = x.shape();
    let [rows, columns] = shape
        .last_chunk()
        .ok_or_else(|| format!("expected matrices, found {}", x.ty()))?;
    let diagonals = builder.iota(columns) - builder.iota(rows).unsqueeze(1);
    let border = node
        .optional_input(1)
        .map_or(diagonals.scalar(0.0), |border| border.reshape(&[]));
    let (low, high) = if node.flag("upper", true)? {
        (border, diagonals)
    } else {
        (diagonals, border)
    };
    Ok(low
        .compare(Comparison::AtMost, high)
        .select(x, x.scalar(0.0)))
}

pub fn reverse_sequence<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let lengths = node.input(1)?.cast(DType::I64);
    let builder = node.builder;
    let (batch, time) = match (node.int("batch_axis", 1)?, node.int("time_axis", 0)?) {
        (0, 1) => (0, 1),
        (1, 0) => (1, 0),
        _ => return Err("`batch_axis` and `time_axis` must be 0 and 1, in either order".into()),
    };
    ensure!(
        x.rank() >= 2,
        "expected a batch axis and a time axis, found {}",
        x.ty()
    );
    let mut coordinates = [0, 1].map(|axis| axes::align(builder.iota(&x.dim(axis)), axis, 2));
    let steps = coordinates[time];
    let lengths = axes::align(lengths.reshape(&[x.dim(batch)]), batch, 2);
    let sources = steps
        .compare(Comparison::Less, lengths)
        .select(lengths - 1.0 - steps, steps);
    coordinates[time] = checked(sources, &x.dim(time));
    Ok(gather_at(x, &coordinates))
}
