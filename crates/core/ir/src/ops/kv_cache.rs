//! What an `int8` KV cache is made with: a rotation that spreads outliers, and the rounding of
//! rows. They are added to a graph on loading, so no artifact stores them.

use super::{Composite, Reduction, Reinterpret, UnaryFn, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::types::ensure;
use crate::{DType, Dim, Expr, Tensor, Type, TypeError};

/// The orthonormal Walsh-Hadamard transform of each block of the last axis of a `float32` tensor.
/// It keeps the dot products of rows. [`Hadamard::block_len`] gives the size of the blocks.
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
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        x.expect_dtype(DType::F32)?;
        let (_, [len]) = x.split_last()?;
        ensure!(
            len.as_size().is_some(),
            "the rows of {x} have no fixed length"
        );
        Ok(x.clone())
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let x = operands[0];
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

/// Rounds each row of `float32[.., n]` to codes from -127 to 127, and gives `int8[.., n + 4]`.
///
/// The last four elements of a row are the little-endian bytes of the `float32` scale that its
/// codes are multiples of. So one tensor holds both, and a row can be moved as a whole.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizeRows {}
attrs!(QuantizeRows "quantize_rows" {});

impl QuantizeRows {
    /// The elements that the scale adds to each row.
    pub const SCALE_BYTES: usize = 4;
    /// The code of a row's largest magnitude.
    pub const MAX_CODE: f32 = 127.0;
    /// The least scale, which a row of zeros gets.
    pub const MIN_SCALE: f32 = f32::MIN_POSITIVE;

    /// The `float32` values that quantized `rows` stand for.
    pub fn dequantize(rows: Expr<'_>) -> Expr<'_> {
        let axis = rows.last_axis();
        let len = rows.dim(axis) - Self::SCALE_BYTES.into();
        let bytes = rows.slice(axis, &len, &Self::SCALE_BYTES.into(), 1);
        let bytes = reinterpret(bytes, DType::U8).cast(DType::U32);
        let bits = (bytes * byte_weights(rows)).reduce(Reduction::Sum, &[axis]);
        rows.slice(axis, &Dim::ZERO, &len, 1).cast(DType::F32) * reinterpret(bits, DType::F32)
    }
}

impl Composite for QuantizeRows {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        x.expect_dtype(DType::F32)?;
        let (rows, [len]) = x.split_last()?;
        let len = len + &Self::SCALE_BYTES.into();
        Ok(Type::new(DType::I8, [rows, &[len]].concat()))
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let x = operands[0];
        let axis = x.last_axis();
        let largest = x.unary(UnaryFn::Abs).reduce(Reduction::Max, &[axis]);
        let scale = (largest / f64::from(Self::MAX_CODE)).max(x.scalar(Self::MIN_SCALE.into()));
        let codes = (x / scale).unary(UnaryFn::Round).cast(DType::I8);
        let bytes = (reinterpret(scale, DType::U32) / byte_weights(x)).cast(DType::I8);
        x.builder().concat(&[codes, bytes], axis)
    }
}

fn reinterpret(x: Expr<'_>, to: DType) -> Expr<'_> {
    x.builder().apply(Reinterpret { to }, &[x])
}

/// What each byte of a `uint32` counts for, in the graph of `x`.
fn byte_weights(x: Expr<'_>) -> Expr<'_> {
    let weights = [1, 1 << 8, 1 << 16, 1 << 24];
    x.builder()
        .constant(Tensor::from_ints(DType::U32, &[weights.len()], weights))
}
