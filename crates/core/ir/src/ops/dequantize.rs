//! Block-quantized weights.

use super::{Composite, UnaryFn, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::types::ensure;
use crate::{DType, Dim, Expr, Type, TypeError};

/// `(code - zero) * scale` as `float32[.., blocks * codes in a block]`.
///
/// The operands are the codes, `uint8[.., blocks, bytes]`, packed from the lowest bits of each
/// byte; and the scales and the zero points, both `float32[.., blocks]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Dequantize {
    /// The bits in each code: 2, 4 or 8.
    pub bits: usize,
}
attrs!(Dequantize "dequantize" { bits });

impl Composite for Dequantize {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [codes, scales, zeros] = exactly(operands)?;
        codes.expect_dtype(DType::U8)?;
        let (rows, [blocks, bytes]) = codes.split_last()?;
        let is_possible =
            [2, 4, 8].contains(&self.bits) && bytes.as_size().is_some_and(|bytes| bytes > 0);
        ensure!(
            is_possible,
            "{codes} cannot hold blocks of {}-bit codes",
            self.bits
        );
        let rows_of = |len: Dim| Type::new(DType::F32, [rows, &[len]].concat());
        requirements.same_type(scales, &rows_of(blocks.clone()))?;
        requirements.same_type(zeros, &rows_of(blocks.clone()))?;
        Ok(rows_of(blocks * bytes * (8 / self.bits).into()))
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let rank = operands[0].rank();
        let levels = f64::from(1 << self.bits);
        let bytes = operands[0].cast(DType::F32).unsqueeze(rank);
        let shifted = |by: usize| (bytes / levels.powi(by as i32)).unary(UnaryFn::Floor);
        let codes: Vec<Expr> = (0..8 / self.bits)
            .map(|index| shifted(index) - shifted(index + 1) * levels)
            .collect();
        let [scales, zeros] =
            [1, 2].map(|operand| operands[operand].unsqueeze(rank - 1).unsqueeze(rank));
        let values = (bytes.builder().concat(&codes, rank) - zeros) * scales;
        let shape = values.shape();
        values.reshape(&[&shape[..rank - 2], &[Dim::product(&shape[rank - 2..])]].concat())
    }
}
