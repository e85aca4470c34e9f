//! Dynamic quantization of a matmul's operands, with one scale for each row.

use schwann_ir::{DType, ops};

/// The integers that rows are rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    /// The largest magnitude.
    pub highest: u16,
    /// The element type: `I16`, `I8`, or `U8` with [`Grid::OFFSET`] added.
    pub stored: DType,
    /// Each block of this many elements is first multiplied by one orthogonal matrix, which spreads
    /// outliers over the block and changes no dot product. It is a power of two; 1 for no rotation.
    pub rotation: usize,
    /// How many rows share a scale and go into one dot product.
    pub terms: usize,
}

impl Grid {
    /// The zero point of `U8`.
    pub const OFFSET: u8 = 128;
}

/// What a quantizing step writes. Operand 1 is `f32` with contiguous rows. The integers of a row
/// are stored as 32-bit words, padded with zeros to whole blocks of the rotation.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum QuantizeMode {
    /// Each row's integers, and then its scale as one more word.
    Rows,
    /// As `Rows` with both operands transposed: from `[.., len, columns]` to
    /// `[.., words + 1, columns]`. The grid is `I16` without a rotation.
    Columns,
    /// Each row after a norm, whose operands the step has, and then what `Rows` writes for it.
    NormalizedRows(ops::Norm),
    /// Only the smallest scale that each row allows.
    Scales,
    /// Only the integers, for the scales in operand 2, which has one for each row.
    WithScales,
}
