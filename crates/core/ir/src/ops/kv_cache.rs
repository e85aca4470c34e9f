//! The rounding of rows for an `int8` KV cache. It is added to a graph on loading, so no artifact
//! stores it.

use super::{Composite, Reduction, Reinterpret, UnaryFn, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::{DType, Dim, Expr, Tensor, Type, TypeError};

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
