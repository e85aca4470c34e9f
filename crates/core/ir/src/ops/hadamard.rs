//! The rotation that spreads outliers before quantization.

use super::Composite;
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::types::ensure;
use crate::{DType, Dim, Expr, Tensor, Type, TypeError};

/// The orthonormal Walsh-Hadamard transform of each block of the last axis of a `float32` tensor.
/// It keeps the dot products of rows. [`Hadamard::block_len`] gives the size of the blocks.
///
/// If there is a second operand, of the same type, the first is multiplied by it beforehand.
#[derive(Clone, Debug, PartialEq)]
pub struct Hadamard {}
attrs!(Hadamard "hadamard" {});

impl Hadamard {
    /// The longest block.
    pub const MAX_BLOCK_LEN: usize = 128;

    /// The largest power of two that divides `row_len`, up to [`Self::MAX_BLOCK_LEN`].
    pub fn block_len(row_len: usize) -> usize {
        1 << (row_len | Self::MAX_BLOCK_LEN).trailing_zeros()
    }
}

impl Composite for Hadamard {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        ensure!(
            matches!(operands.len(), 1 | 2),
            "expected 1 or 2 operands, found {}",
            operands.len()
        );
        let x = operands[0];
        if let Some(factors) = operands.get(1) {
            requirements.same_type(factors, x)?;
        }
        x.expect_dtype(DType::F32)?;
        let (_, [len]) = x.split_last()?;
        ensure!(
            len.as_size().is_some(),
            "the rows of {x} have no fixed length"
        );
        Ok(x.clone())
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let x = operands
            .get(1)
            .map_or(operands[0], |&factors| operands[0] * factors);
        let axis = x.last_axis();
        let row_len = x.dim(axis).as_size().expect("the length is fixed");
        let len = Self::block_len(row_len);
        let entries = (0..len * len).map(|at| {
            let is_negative = ((at / len) & (at % len)).count_ones() % 2 == 1;
            (if is_negative { -1.0 } else { 1.0 }) / (len as f64).sqrt()
        });
        let matrix = Tensor::from_floats(DType::F32, &[len, len], entries);
        let blocks = Dim::product(&x.shape()[..axis]) * (row_len / len).into();
        x.reshape(&[blocks, len.into()])
            .matmul(x.builder().constant(matrix))
            .reshape(&x.shape())
    }
}
