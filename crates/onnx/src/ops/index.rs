//! Operators that pick elements by their indices, or give indices.

use schwann_ir::ops::{BinaryFn, Comparison, NonZero};
use schwann_ir::{DType, Dim, Expr};

use super::axes;
use super::slice::part;
use crate::error::{Outcome, ensure};
use crate::node::Node;

fn data_and_indices<'g>(node: &Node<'_, 'g>) -> Outcome<(Expr<'g>, Expr<'g>)> {
    let indices = node.input(1)?;
    ensure!(indices.dtype().is_integer(), "indices must be integers, not {}", indices.dtype());
    Ok((node.input(0)?, indices))
}

pub fn gather<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, indices) = data_and_indices(node)?;
    Ok(x.gather(axes::resolve(node.int("axis", 0)?, x.rank())?, indices))
}

pub fn gather_elements<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, indices) = data_and_indices(node)?;
    let indexed = axes::resolve(node.int("axis", 0)?, x.rank())?;
    ensure!(indices.rank() == x.rank(), "{} and its indices {} differ in rank", x.ty(), indices.ty());
    let coordinates = (0..x.rank()).map(|axis| {
        if axis == indexed {
            return checked(indices, &x.dim(axis));
        }
        let own_places = part(node.builder.iota(&x.dim(axis)), 0, &Dim::ZERO, &indices.dim(axis));
        axes::align(own_places, axis, x.rank())
    });
    Ok(gather_at(x, &coordinates.collect::<Vec<_>>()))
}

pub fn gather_nd<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, indices) = data_and_indices(node)?;
    let index_shape = indices.shape();
    let (depth, tuples) = index_shape.split_last().ok_or("the indices must have an axis")?;
    let depth = depth.as_size().ok_or("index tuples whose length is not fixed are not supported yet")?;
    let batch_rank = usize::try_from(node.int("batch_dims", 0)?).map_err(|_| "`batch_dims` cannot be negative")?;
    let fits = batch_rank <= tuples.len() && depth > 0 && batch_rank + depth <= x.rank();
    ensure!(fits, "{} cannot index {} with {batch_rank} batch axes", indices.ty(), x.ty());

    // The reshape requires the batch sizes of both inputs to be equal.
    let batch_places = (0..batch_rank)
        .map(|axis| axes::align(node.builder.iota(&x.dim(axis)).reshape(&tuples[axis..=axis]), axis, tuples.len()));
    let given_places = (0..depth).map(|entry| {
        let column = part(indices, tuples.len(), &entry.into(), &Dim::ONE).reshape(tuples);
        checked(column, &x.dim(batch_rank + entry))
    });
    Ok(gather_at(x, &batch_places.chain(given_places).collect::<Vec<_>>()))
}

/// `indices` counted from the front. One that is out of range fails here; in a flat position it could go unnoticed.
fn checked<'g>(indices: Expr<'g>, size: &Dim) -> Expr<'g> {
    indices.builder().iota(size).gather(0, indices)
}

/// Picks from the leading axes of `x`, given one or more `coordinates` that broadcast together.
fn gather_at<'g>(x: Expr<'g>, coordinates: &[Expr<'g>]) -> Expr<'g> {
    let shape = x.shape();
    let (indexed, kept) = shape.split_at(coordinates.len());
    let later = coordinates.iter().zip(indexed).skip(1);
    let positions = later.fold(coordinates[0], |outer, (&place, size)| outer * x.builder().size(size) + place);
    x.reshape(&[&[Dim::product(indexed)], kept].concat()).gather(0, positions)
}

pub fn nonzero<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, builder, count) = (node.input(0)?, node.builder, node.fresh_size(0, 1));
    let (shape, mask) = (x.shape(), x.cast(DType::Bool).reshape(&[x.ty().count()]));
    let positions = builder.apply(NonZero { count }, &[mask]);
    let per_axis = |sizes: &[Dim]| builder.sizes(sizes).unsqueeze(1);
    let strides: Vec<Dim> = (1..=shape.len()).map(|next| Dim::product(&shape[next..])).collect();
    Ok((positions / per_axis(&strides)).binary(BinaryFn::Rem, per_axis(&shape)))
}

pub fn triangle<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, builder) = (node.input(0)?, node.builder);
    let shape = x.shape();
    let [rows, columns] = shape.last_chunk().ok_or_else(|| format!("expected matrices, found {}", x.ty()))?;
    let diagonals = builder.iota(columns) - builder.iota(rows).unsqueeze(1);
    let border = node.optional_input(1).map_or(diagonals.scalar(0.0), |border| border.reshape(&[]));
    let (low, high) = if node.flag("upper", true)? { (border, diagonals) } else { (diagonals, border) };
    Ok(low.compare(Comparison::AtMost, high).select(x, x.scalar(0.0)))
}
