//! Matmuls and linear layers.

use schwann_decompose::Outcome;
use schwann_decompose::matmul::numpy_matmul;
use schwann_ir::Expr;
use schwann_ir::ops::Reshape;

use super::math::times;
use crate::call::Call;

pub fn linear<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.operand("input")?;
    let weights = call.operand("weight")?;
    let product = numpy_matmul(
        x,
        if weights.rank() > 1 {
            weights.transpose_matrix()
        } else {
            weights
        },
    );
    Ok(call
        .if_given("bias", Call::operand)?
        .map_or(product, |bias| product + bias))
}

pub fn matmul<'g>(call: &Call<'_, 'g>, right: &str) -> Outcome<Expr<'g>> {
    let left = call.tensor("self")?;
    let right = call.operand(right)?;
    Ok(numpy_matmul(unflattened(left, right).cast(right.dtype()), right).reshape(call.shape()))
}

/// `beta * self + alpha * left @ right`.
pub fn addmm<'g>(call: &Call<'_, 'g>, left: &str, right: &str) -> Outcome<Expr<'g>> {
    let left = call.tensor(left)?;
    let right = call.operand(right)?;
    let addend = call.operand("self")?;
    let left = if addend.rank() <= 1 {
        unflattened(left, right)
    } else {
        left
    };
    let product = times(call, left.cast(right.dtype()).matmul(right), "alpha")?;
    // With a beta of 0 the addend is ignored, even if it is NaN.
    let is_ignored = call.value("beta")?.as_scalar() == Some(0.0);
    Ok(if is_ignored {
        product
    } else {
        product + times(call, addend, "beta")?
    }
    .reshape(call.shape()))
}

/// PyTorch merges the axes of a batch and of its tokens around a linear layer. The compiler has to
/// tell them apart to leave padding out, so the matmul takes the tensor from before that reshape.
fn unflattened<'g>(left: Expr<'g>, right: Expr<'g>) -> Expr<'g> {
    let source = left
        .matches::<Reshape, 1>()
        .map(|(_, [source])| source)
        .filter(|_| [left.rank(), right.rank()] == [2, 2]);
    source
        .filter(|source| source.rank() > 2 && source.shape().last() == left.shape().last())
        .unwrap_or(left)
}
