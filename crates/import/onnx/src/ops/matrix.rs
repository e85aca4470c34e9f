//! Matrices of zeros and ones, and determinants.

use schwann_ir::ops::{Comparison, Reduction, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use super::math::is_negative;
use super::slice::part;
use super::{axes, reduce, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::tensor;

/// Each row of a determinant adds some thirty nodes to the graph.
const MAX_DETERMINANT_ROWS: usize = 256;

pub fn eye_like<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let builder = node.builder;
    ensure!(x.rank() == 2, "expected a matrix, found {}", x.ty());
    let dtype = node
        .optional_int("dtype")?
        .map_or(Ok(x.dtype()), tensor::dtype)?;
    let diagonals = builder.iota(&x.dim(1)) - builder.iota(&x.dim(0)).unsqueeze(1);
    Ok(diagonals
        .compare(Comparison::Equal, builder.size(&node.int("k", 0)?.into()))
        .cast(dtype))
}

/// An index that is out of range turns nothing on.
pub fn one_hot<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let indices = node.input(0)?.cast(DType::I64);
    let builder = node.builder;
    let depth = node.bind_dim(node.input(1)?.cast(DType::I64))?;
    let values = node.input(2)?.reshape(&[2_i64.into()]);
    let [off, on] = [Dim::ZERO, Dim::ONE].map(|at| part(values, 0, &at, &Dim::ONE));
    let axis = axes::resolve(node.int("axis", -1)?, indices.rank() + 1)?;
    let from_front = is_negative(indices).select(indices + builder.size(&depth), indices);
    let classes = axes::align(builder.iota(&depth), axis, indices.rank() + 1);
    Ok(from_front
        .unsqueeze(axis)
        .compare(Comparison::Equal, classes)
        .select(on, off))
}

/// Gaussian elimination with partial pivoting, unrolled over the rows.
pub fn determinant<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let shape = x.shape();
    let (batch, sides) = shape
        .split_last_chunk::<2>()
        .ok_or_else(|| format!("expected matrices, found {}", x.ty()))?;
    let side = sides[0]
        .as_size()
        .filter(|&side| side <= MAX_DETERMINANT_ROWS && sides[1].is(side as i64));
    let side = side.ok_or_else(|| {
        format!(
            "expected square matrices of a fixed size up to {MAX_DETERMINANT_ROWS}, found {}",
            x.ty()
        )
    })?;

    let rows = batch.len();
    let columns = batch.len() + 1;
    let first = |x: Expr<'g>, axis| part(x, axis, &Dim::ZERO, &Dim::ONE);
    let rest = |x: Expr<'g>, axis| part(x, axis, &Dim::ONE, &(x.dim(axis) - Dim::ONE));
    let mut minor = widen(x);
    let zero = minor.scalar(0.0);
    let one = minor.scalar(1.0);
    let mut product = one.broadcast(&[batch, &[Dim::ONE, Dim::ONE]].concat());
    for _ in 0..side {
        let best = reduce::arg_extreme(
            first(minor, columns).unary(UnaryFn::Abs),
            rows,
            Reduction::Max,
            false,
        );
        let is_best = node
            .builder
            .iota(&minor.dim(rows))
            .unsqueeze(1)
            .compare(Comparison::Equal, best);
        let pivot_row = reduce::sum(is_best.select(minor, zero), &[rows]);
        let others = rest(is_best.select(first(minor, rows), minor), rows);
        let pivot = first(pivot_row, columns);
        product = product * best.cast(DType::Bool).select(-pivot, pivot);
        let multiples =
            first(others, columns) / pivot.compare(Comparison::Equal, zero).select(one, pivot);
        minor = rest(others, columns) - multiples * rest(pivot_row, columns);
    }
    Ok(product.reshape(batch).cast(x.dtype()))
}
