//! Matrix products.

use schwann_ir::Expr;

use super::{axes, scale};
use crate::error::{Outcome, ensure};
use crate::node::Node;

pub fn matmul<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(multiply(node.input(0)?, node.input(1)?))
}

/// A vector is a row on the left and a column on the right; the result does not have that axis.
pub fn multiply<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let (is_row, is_column) = (a.rank() == 1, b.rank() == 1);
    let product = if is_row { a.unsqueeze(0) } else { a }.matmul(if is_column { b.unsqueeze(1) } else { b });
    let column_axis = a.rank().max(b.rank()).max(2) - 1;
    let added: Vec<usize> =
        is_row.then_some(column_axis - 1).into_iter().chain(is_column.then_some(column_axis)).collect();
    product.reshape(&axes::without(&product.shape(), &added))
}

pub fn gemm<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let operand = |index, transposed| -> Outcome<_> {
        let x = node.input(index)?;
        Ok(if node.flag(transposed, false)? && x.rank() > 1 { x.transpose_matrix() } else { x })
    };
    let (a, b) = (operand(0, "transA")?, operand(1, "transB")?);
    ensure!(b.rank() == 2, "expected a matrix as input 1, found {}", b.ty());
    let product = multiply(a, b);
    let (alpha, beta) = (node.float("alpha", 1.0)?, node.float("beta", 1.0)?);
    let is_exact = product.dtype().is_float() || (alpha.fract() == 0.0 && beta.fract() == 0.0);
    ensure!(is_exact, "fractional factors on integers are not supported");
    Ok(match node.optional_input(2).filter(|_| beta != 0.0) {
        Some(addend) => scale(product, alpha) + scale(addend, beta).broadcast(&product.shape()),
        None => scale(product, alpha),
    })
}
