//! Dynamic quantization of a matmul's operands, with a scale for each row or for each block.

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

/// The operands of a GEMM that multiplies bytes, with a scale for each block along K on both sides.
///
/// A block of the left operand is its `i8`, and then three words: their scale over
/// [`Self::MIDDLE`], their sum times minus `MIDDLE` as an `i32`, and their sum times their scale.
///
/// The panels of the right operand hold 32 bits of the stored codes for each column. A code's level
/// is the top of a byte, which stands for `(byte / MIDDLE - 1) * scale + offset`. For signed dot
/// products, 8-bit codes have their top bit flipped. The scales and any offsets follow as operands, each
/// `int16[panels, blocks, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ByteBlocks {
    /// The elements of a block, a multiple of 16.
    pub len: usize,
    /// Whether each eight `i8` are stored with the even ones first, to meet codes of fewer than
    /// eight bits.
    pub is_interleaved: bool,
}

impl ByteBlocks {
    /// The byte that stands for a block's offset.
    pub const MIDDLE: u8 = 128;
    /// The words after the integers of a block of the left operand.
    pub const TRAILER_WORDS: usize = 3;

    /// The words in a block of the left operand.
    #[inline]
    pub fn left_words(self) -> usize {
        self.len / 4 + Self::TRAILER_WORDS
    }
}
