//! MatMul and Gemm.

pub use schwann_decompose::matmul::*;
use schwann_ir::Expr;

use super::scale;
use crate::error::{Outcome, ensure};
use crate::node::Node;

pub fn matmul<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(numpy_matmul(node.input(0)?, node.input(1)?))
}

pub fn gemm<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let operand = |index, transposed| -> Outcome<_> {
        let x = node.input(index)?;
        Ok(if node.flag(transposed, false)? && x.rank() > 1 {
            x.transpose_matrix()
        } else {
            x
        })
    };
    let a = operand(0, "transA")?;
    let b = operand(1, "transB")?;
    ensure!(
        b.rank() == 2,
        "expected a matrix as input 1, found {}",
        b.ty()
    );
    let product = numpy_matmul(a, b);
    let alpha = node.float("alpha", 1.0)?;
    let beta = node.float("beta", 1.0)?;
    let is_exact = product.dtype().is_float() || (alpha.fract() == 0.0 && beta.fract() == 0.0);
    ensure!(is_exact, "fractional factors on integers are not supported");
    Ok(match node.optional_input(2).filter(|_| beta != 0.0) {
        Some(addend) => scale(product, alpha) + scale(addend, beta).broadcast(&product.shape()),
        None => scale(product, alpha),
    })
}
