//! Block-quantized weights.

use super::{Composite, UnaryFn, exactly};
use crate::requirement::Requirements;
use crate::text::{attrs, keywords};
use crate::types::ensure;
use crate::{DType, Dim, Expr, Tensor, Type, TypeError};

keywords! {
    /// A table of unevenly spaced levels, which 4-bit codes index.
    pub enum Levels {
        /// Fitted by Lloyd's algorithm to blocks of 64 normally distributed values.
        Normal = "normal",
        /// The levels of GGUF's IQ4 types.
        Iq4 = "iq4",
    }
}

impl Levels {
    /// The level of each code.
    pub fn table(self) -> [u8; 16] {
        match self {
            Self::Normal => [0, 7, 12, 16, 20, 23, 26, 29, 32, 35, 38, 41, 44, 48, 53, 59],
            Self::Iq4 => [
                1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241,
            ],
        }
    }
}

/// `(level - zero) * scale` as `float32[.., blocks * codes in a block]`, where a code is its own
/// level unless there is a table.
///
/// The operands are the codes, `uint8[.., blocks, bytes]`, and the scales and the zero points, both
/// `float32[.., blocks]`. Codes of 2, 4 or 8 bits are packed from the lowest bits of each byte.
///
/// Codes of 5 or 6 bits come in groups of 32 or 16. A group has first their upper four bits, packed
/// like 4-bit codes, and then four bytes with their lower bits. Byte `i` of those four serves the
/// codes `2 * i` and `2 * i + 1` of every eight, so that one shift puts the bits of four codes in
/// place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dequantize {
    /// The bits in each code: 2, 4, 5, 6 or 8.
    pub bits: usize,
    /// The table of levels, for 4-bit codes.
    pub levels: Option<Levels>,
}
attrs!(Dequantize "dequantize" { bits } optional { levels });

impl Dequantize {
    /// For codes that are their own levels.
    pub const fn even(bits: usize) -> Self {
        Self { bits, levels: None }
    }

    /// For 4-bit codes that index `levels`.
    pub const fn uneven(levels: Levels) -> Self {
        Self {
            bits: 4,
            levels: Some(levels),
        }
    }

    /// The bits that hold any level.
    pub fn level_bits(self) -> usize {
        match self.levels {
            None => self.bits,
            Some(Levels::Normal) => 6,
            Some(Levels::Iq4) => 8,
        }
    }

    /// The zero point of symmetric quantization.
    pub fn middle(self) -> u8 {
        1 << (self.level_bits() - 1)
    }

    /// Whether the lower bits of each code lie apart from its upper four.
    pub fn has_groups(self) -> bool {
        matches!(self.bits, 5 | 6)
    }

    /// The fewest codes that a block can have.
    pub fn group_len(self) -> usize {
        if self.has_groups() {
            32 / (self.bits - 4)
        } else {
            8 / self.bits
        }
    }

    /// The codes in a block of so many `bytes`.
    pub fn block_len(self, bytes: &Dim) -> Dim {
        (bytes * &8_usize.into()).floor_div(&self.bits.into())
    }

    /// Packs whole groups of `codes` into `packed`.
    pub fn pack(self, codes: &[u8], packed: &mut [u8]) {
        match self.bits {
            2 => pack_fields::<4>(codes, 0, packed),
            4 => pack_fields::<2>(codes, 0, packed),
            5 => pack_groups::<32, 20>(codes, packed),
            6 => pack_groups::<16, 12>(codes, packed),
            _ => packed.copy_from_slice(codes),
        }
    }

    /// Writes the level of each code in the whole groups `packed` to `levels`.
    pub fn unpack(self, packed: &[u8], levels: &mut [u8]) {
        match self.bits {
            2 => unpack_fields::<4>(packed, levels),
            4 => unpack_fields::<2>(packed, levels),
            5 => unpack_groups::<32, 20>(packed, levels),
            6 => unpack_groups::<16, 12>(packed, levels),
            _ => levels.copy_from_slice(packed),
        }
        if let Some(table) = self.levels.map(Levels::table) {
            for level in levels {
                *level = table[usize::from(*level & 15)];
            }
        }
    }

    /// The codes in `bytes`, as floats along the last axis.
    fn codes(self, bytes: Expr<'_>) -> Expr<'_> {
        if !self.has_groups() {
            return fields(bytes, self.bits);
        }
        let axis = bytes.last_axis();
        let len = self.group_len();
        let block_len = self.block_len(&bytes.dim(axis));
        let mut lead = bytes.shape();
        lead[axis] = block_len.floor_div(&len.into());
        let per_group = |sizes: &[usize]| {
            let sizes = sizes.iter().map(|&size| Dim::from(size));
            Vec::from_iter(lead.iter().cloned().chain(sizes))
        };
        let groups = bytes.reshape(&per_group(&[len / 2 + 4]));
        let part = |start: usize, len: usize| groups.slice(axis + 1, &start.into(), &len.into(), 1);
        let upper = fields(part(0, len / 2), 4);
        let lower = fields(part(len / 2, 4), self.bits - 4)
            .reshape(&per_group(&[4, len / 8, 2]))
            .move_axis(axis + 1, axis + 2)
            .reshape(&per_group(&[len]));
        let codes = upper * f64::from(1 << (self.bits - 4)) + lower;
        codes.reshape(&[&lead[..axis], &[block_len]].concat())
    }
}

impl Composite for Dequantize {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [codes, scales, zeros] = exactly(operands)?;
        codes.expect_dtype(DType::U8)?;
        let (rows, [blocks, bytes]) = codes.split_last()?;
        let is_whole_groups =
            |bytes: usize| bytes > 0 && bytes.is_multiple_of(self.group_len() * self.bits / 8);
        let is_possible =
            [2, 4, 5, 6, 8].contains(&self.bits) && bytes.as_size().is_some_and(is_whole_groups);
        ensure!(
            is_possible,
            "{codes} cannot hold blocks of {}-bit codes",
            self.bits
        );
        ensure!(
            self.levels.is_none() || self.bits == 4,
            "only 4-bit codes have a table of levels"
        );
        let rows_of = |len: Dim| Type::new(DType::F32, [rows, &[len]].concat());
        requirements.same_type(scales, &rows_of(blocks.clone()))?;
        requirements.same_type(zeros, &rows_of(blocks.clone()))?;
        Ok(rows_of(blocks * &self.block_len(bytes)))
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let axis = operands[0].last_axis();
        let mut levels = self.codes(operands[0].cast(DType::F32));
        if let Some(table) = self.levels.map(Levels::table) {
            let table = Tensor::from_floats(DType::F32, &[table.len()], table.map(f64::from));
            let table = levels.builder().constant(table);
            levels = table.gather(0, levels.cast(DType::I64));
        }
        let [scales, zeros] = [1, 2].map(|operand| operands[operand].unsqueeze(axis));
        join_last_axes((levels - zeros) * scales)
    }
}

/// Splits each of `bytes`, which are floats, into its fields of so many `bits`, the lowest first.
fn fields(bytes: Expr<'_>, bits: usize) -> Expr<'_> {
    let axis = bytes.rank();
    let base = f64::from(1 << bits);
    let bytes = bytes.unsqueeze(axis);
    let shifted = |by: usize| (bytes / base.powi(by as i32)).unary(UnaryFn::Floor);
    let fields: Vec<Expr> = (0..8 / bits)
        .map(|index| shifted(index) - shifted(index + 1) * base)
        .collect();
    join_last_axes(bytes.builder().concat(&fields, axis))
}

fn join_last_axes(x: Expr<'_>) -> Expr<'_> {
    let shape = x.shape();
    let (lead, joined) = shape.split_at(shape.len() - 2);
    x.reshape(&[lead, &[Dim::product(joined)]].concat())
}

/// Packs `PER_BYTE` codes into each byte, without their lowest `dropped` bits.
#[inline]
fn pack_fields<const PER_BYTE: usize>(codes: &[u8], dropped: usize, packed: &mut [u8]) {
    for (byte, codes) in packed.iter_mut().zip(codes.as_chunks::<PER_BYTE>().0) {
        *byte = 0;
        for (place, code) in codes.iter().enumerate() {
            *byte |= code >> dropped << (place * 8 / PER_BYTE);
        }
    }
}

#[inline]
fn unpack_fields<const PER_BYTE: usize>(packed: &[u8], codes: &mut [u8]) {
    let bits = 8 / PER_BYTE;
    for (byte, codes) in packed.iter().zip(codes.as_chunks_mut::<PER_BYTE>().0) {
        for (place, code) in codes.iter_mut().enumerate() {
            *code = byte >> (place * bits) & u8::MAX >> (8 - bits);
        }
    }
}

/// The byte and the bit at which code `index` of a group of `len` has its lower bits.
#[inline]
fn lower_bits_at(index: usize, len: usize) -> (usize, usize) {
    let field = index / 8 * 2 + index % 2;
    (len / 2 + index % 8 / 2, field * (32 / len))
}

fn pack_groups<const LEN: usize, const BYTES: usize>(codes: &[u8], packed: &mut [u8]) {
    let lower_bits = 32 / LEN;
    let groups = packed.as_chunks_mut::<BYTES>().0;
    for (group, codes) in groups.iter_mut().zip(codes.as_chunks::<LEN>().0) {
        *group = [0; BYTES];
        pack_fields::<2>(codes, lower_bits, group);
        for (index, code) in codes.iter().enumerate() {
            let (byte, bit) = lower_bits_at(index, LEN);
            group[byte] |= (code & ((1 << lower_bits) - 1)) << bit;
        }
    }
}

fn unpack_groups<const LEN: usize, const BYTES: usize>(packed: &[u8], codes: &mut [u8]) {
    let lower_bits = 32 / LEN;
    let groups = packed.as_chunks::<BYTES>().0;
    for (group, codes) in groups.iter().zip(codes.as_chunks_mut::<LEN>().0) {
        unpack_fields::<2>(group, codes);
        for (index, code) in codes.iter_mut().enumerate() {
            let (byte, bit) = lower_bits_at(index, LEN);
            *code = *code << lower_bits | group[byte] >> bit & ((1 << lower_bits) - 1);
        }
    }
}
