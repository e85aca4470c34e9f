//! GGUF's quantized types, unpacked into the operands of
//! [`Dequantize`].
//!
//! A row is cut into blocks, and a block into groups that share a scale. No value is rounded: codes
//! keep their width, but those of 3 bits get 4.

use half::f16;
use schwann_ir::Tensor;
use schwann_ir::ops::{Dequantize, Levels};

/// An unpacked block, with a byte for each code. A value is `(code - zero_point) * scale` in a
/// symmetric type, and otherwise `code * scale + offset`.
struct Block {
    codes: [u8; 256],
    scales: [f32; 16],
    offsets: [f32; 16],
}

/// One of ggml's block quantization types, such as Q4_K.
#[derive(Clone, Copy)]
pub struct Quantization {
    /// Its number in `ggml_type`.
    type_id: u32,
    /// The number of values in a block.
    pub(super) block_size: usize,
    pub(super) block_bytes: usize,
    /// The number of values that share a scale: ggml's sub-block.
    group_size: usize,
    /// How its codes are stored once they are unpacked.
    op: Dequantize,
    /// The level that stands for zero, if the type is symmetric.
    zero_point: Option<u8>,
    read: fn(&[u8], &mut Block),
}

impl PartialEq for Quantization {
    fn eq(&self, other: &Self) -> bool {
        self.type_id == other.type_id
    }
}

const TYPES: [Quantization; 12] = [
    Quantization {
        type_id: 2,
        block_size: 32,
        block_bytes: 18,
        group_size: 32,
        op: Dequantize::even(4),
        zero_point: Some(8),
        read: q4_0,
    },
    Quantization {
        type_id: 3,
        block_size: 32,
        block_bytes: 20,
        group_size: 32,
        op: Dequantize::even(4),
        zero_point: None,
        read: q4_1,
    },
    Quantization {
        type_id: 6,
        block_size: 32,
        block_bytes: 22,
        group_size: 32,
        op: Dequantize::even(5),
        zero_point: Some(16),
        read: q5_0,
    },
    Quantization {
        type_id: 7,
        block_size: 32,
        block_bytes: 24,
        group_size: 32,
        op: Dequantize::even(5),
        zero_point: None,
        read: q5_1,
    },
    Quantization {
        type_id: 8,
        block_size: 32,
        block_bytes: 34,
        group_size: 32,
        op: Dequantize::even(8),
        zero_point: Some(0),
        read: q8_0,
    },
    Quantization {
        type_id: 10,
        block_size: 256,
        block_bytes: 84,
        group_size: 16,
        op: Dequantize::even(2),
        zero_point: None,
        read: q2_k,
    },
    Quantization {
        type_id: 11,
        block_size: 256,
        block_bytes: 110,
        group_size: 16,
        op: Dequantize::even(4),
        zero_point: Some(4),
        read: q3_k,
    },
    Quantization {
        type_id: 12,
        block_size: 256,
        block_bytes: 144,
        group_size: 32,
        op: Dequantize::even(4),
        zero_point: None,
        read: q4_k,
    },
    Quantization {
        type_id: 13,
        block_size: 256,
        block_bytes: 176,
        group_size: 32,
        op: Dequantize::even(5),
        zero_point: None,
        read: q5_k,
    },
    Quantization {
        type_id: 14,
        block_size: 256,
        block_bytes: 210,
        group_size: 16,
        op: Dequantize::even(6),
        zero_point: Some(32),
        read: q6_k,
    },
    Quantization {
        type_id: 20,
        block_size: 32,
        block_bytes: 18,
        group_size: 32,
        op: Dequantize::uneven(Levels::Iq4),
        zero_point: Some(128),
        read: q4_0,
    },
    Quantization {
        type_id: 23,
        block_size: 256,
        block_bytes: 136,
        group_size: 32,
        op: Dequantize::uneven(Levels::Iq4),
        zero_point: Some(128),
        read: iq4_xs,
    },
];

/// The operands of `Dequantize`.
pub struct Unpacked {
    /// The operator.
    pub op: Dequantize,
    /// The packed integer codes.
    pub codes: Tensor,
    /// The scale of each group.
    pub scales: Tensor,
    /// The zero point of each group, or `None` if all are [`Dequantize::middle`].
    pub zeros: Option<Tensor>,
}

impl Quantization {
    pub(super) fn from_type_id(type_id: u32) -> Option<Self> {
        TYPES
            .into_iter()
            .find(|quantization| quantization.type_id == type_id)
    }

    /// Unpacks `data`, which holds whole blocks that fill `shape`. `None` if a scale or an offset
    /// is not finite.
    pub fn unpack(self, shape: &[usize], data: &[u8]) -> Option<Unpacked> {
        let groups = self.block_size / self.group_size;
        let group_bytes = self.group_size * self.op.bits / 8;
        let count = data.len() / self.block_bytes * groups;
        let mut codes = vec![0; count * group_bytes];
        let mut scales = Vec::with_capacity(count);
        let mut zeros = Vec::with_capacity(if self.zero_point.is_none() { count } else { 0 });
        let mut block = Block {
            codes: [0; 256],
            scales: [0.0; 16],
            offsets: [0.0; 16],
        };
        let packed = codes.chunks_exact_mut(groups * group_bytes);
        for (bytes, packed) in data.chunks_exact(self.block_bytes).zip(packed) {
            block.codes[..self.block_size].fill(0);
            (self.read)(bytes, &mut block);
            match self.zero_point {
                Some(zero_point) => {
                    let shift = self.op.middle() - zero_point;
                    for code in &mut block.codes[..self.block_size] {
                        *code = code.wrapping_add(shift);
                    }
                }
                None => zeros.extend(
                    (0..groups).map(|group| block.offset_as_zero_point(group, self.group_size)),
                ),
            }
            scales.extend_from_slice(&block.scales[..groups]);
            self.op.pack(&block.codes[..self.block_size], packed);
        }
        if !scales.iter().chain(&zeros).all(|number| number.is_finite()) {
            return None;
        }

        let (len, rows) = shape.split_last()?;
        let by_group = [rows, &[len / self.group_size]].concat();
        // The scale of a whole block is an `f16` in the file; that of a group is the product of two
        // scales, and needs an `f32`.
        let scales = if groups == 1 {
            Tensor::new(&by_group, scales.into_iter().map(f16::from_f32).collect())
        } else {
            Tensor::new(&by_group, scales)
        };
        Some(Unpacked {
            op: self.op,
            codes: Tensor::new(&[&by_group[..], &[group_bytes]].concat(), codes)
                .expect("the codes fill the shape"),
            scales: scales.expect("a scale for each group"),
            zeros: self
                .zero_point
                .is_none()
                .then(|| Tensor::new(&by_group, zeros).expect("a zero for each group")),
        })
    }
}

impl Block {
    /// The zero point that has the effect of a group's offset. A group whose scale is 0 is first
    /// given a scale of 1 and codes of 0.
    fn offset_as_zero_point(&mut self, group: usize, len: usize) -> f32 {
        if self.scales[group] == 0.0 {
            self.scales[group] = 1.0;
            self.codes[group * len..][..len].fill(0);
        }
        -self.offsets[group] / self.scales[group]
    }
}

/// Reads fields of `BITS` bits into `codes`, from bit `low_bit` up. Every type lays its fields out
/// in this way: the lowest bits of `RUN` bytes belong to `RUN` codes in a row, their next bits to
/// the next codes, and so on.
fn read_bits<const BITS: usize, const RUN: usize>(bytes: &[u8], low_bit: u8, codes: &mut [u8]) {
    let fields = bytes
        .as_chunks::<RUN>()
        .0
        .iter()
        .flat_map(|run| (0..8).step_by(BITS).map(move |shift| (run, shift)));
    for ((run, shift), codes) in fields.zip(codes.as_chunks_mut::<RUN>().0) {
        for (code, byte) in codes.iter_mut().zip(run) {
            *code |= (byte >> shift & ((1 << BITS) - 1)) << low_bit;
        }
    }
}

fn read_f16(bytes: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32()
}

fn q4_0(bytes: &[u8], block: &mut Block) {
    block.scales[0] = read_f16(bytes, 0);
    read_bits::<4, 16>(&bytes[2..], 0, &mut block.codes);
}

fn q4_1(bytes: &[u8], block: &mut Block) {
    block.scales[0] = read_f16(bytes, 0);
    block.offsets[0] = read_f16(bytes, 2);
    read_bits::<4, 16>(&bytes[4..], 0, &mut block.codes);
}

fn q5_0(bytes: &[u8], block: &mut Block) {
    block.scales[0] = read_f16(bytes, 0);
    read_bits::<1, 1>(&bytes[2..6], 4, &mut block.codes);
    read_bits::<4, 16>(&bytes[6..], 0, &mut block.codes);
}

fn q5_1(bytes: &[u8], block: &mut Block) {
    block.scales[0] = read_f16(bytes, 0);
    block.offsets[0] = read_f16(bytes, 2);
    read_bits::<1, 1>(&bytes[4..8], 4, &mut block.codes);
    read_bits::<4, 16>(&bytes[8..], 0, &mut block.codes);
}

fn q8_0(bytes: &[u8], block: &mut Block) {
    block.scales[0] = read_f16(bytes, 0);
    block.codes[..32].copy_from_slice(&bytes[2..]);
}

fn q2_k(bytes: &[u8], block: &mut Block) {
    let scale = read_f16(bytes, 80);
    let offset = -read_f16(bytes, 82);
    block.scales = std::array::from_fn(|group| scale * f32::from(bytes[group] & 15));
    block.offsets = std::array::from_fn(|group| offset * f32::from(bytes[group] >> 4));
    read_bits::<2, 32>(&bytes[16..80], 0, &mut block.codes);
}

fn q3_k(bytes: &[u8], block: &mut Block) {
    read_bits::<1, 32>(&bytes[..32], 2, &mut block.codes);
    read_bits::<2, 32>(&bytes[32..96], 0, &mut block.codes);
    let scale = read_f16(bytes, 108);
    let mut sub_scales = [0; 16];
    read_bits::<4, 8>(&bytes[96..104], 0, &mut sub_scales);
    read_bits::<2, 4>(&bytes[104..108], 4, &mut sub_scales);
    block.scales = sub_scales.map(|sub_scale| scale * (f32::from(sub_scale) - 32.0));
}

fn q4_k(bytes: &[u8], block: &mut Block) {
    k_scales_and_mins(bytes, block);
    read_bits::<4, 32>(&bytes[16..], 0, &mut block.codes);
}

fn q5_k(bytes: &[u8], block: &mut Block) {
    k_scales_and_mins(bytes, block);
    read_bits::<1, 32>(&bytes[16..48], 4, &mut block.codes);
    read_bits::<4, 32>(&bytes[48..], 0, &mut block.codes);
}

/// The scales and mins of Q4_K and Q5_K: two `f16` super-scales, and eight 6-bit multiples of each.
/// The first four multiples have a byte each. The two spare bits of those bytes are the top bits of
/// the last four multiples, whose low bits are in the last four bytes.
fn k_scales_and_mins(bytes: &[u8], block: &mut Block) {
    let super_scales = [read_f16(bytes, 0), -read_f16(bytes, 2)];
    for (kind, numbers) in [&mut block.scales, &mut block.offsets]
        .into_iter()
        .enumerate()
    {
        for group in 0..4 {
            let byte = bytes[4 + 4 * kind + group];
            let shared = bytes[12 + group];
            numbers[group] = super_scales[kind] * f32::from(byte & 63);
            numbers[group + 4] =
                super_scales[kind] * f32::from(byte >> 6 << 4 | shared >> (4 * kind) & 15);
        }
    }
}

fn q6_k(bytes: &[u8], block: &mut Block) {
    read_bits::<4, 64>(&bytes[..128], 0, &mut block.codes);
    read_bits::<2, 32>(&bytes[128..192], 4, &mut block.codes);
    let scale = read_f16(bytes, 208);
    block.scales = std::array::from_fn(|group| scale * f32::from(bytes[192 + group].cast_signed()));
}

fn iq4_xs(bytes: &[u8], block: &mut Block) {
    let scale = read_f16(bytes, 0);
    let mut sub_scales = [0; 16];
    read_bits::<2, 1>(&bytes[2..4], 4, &mut sub_scales);
    read_bits::<4, 1>(&bytes[4..8], 0, &mut sub_scales);
    block.scales = sub_scales.map(|sub_scale| scale * (f32::from(sub_scale) - 32.0));
    read_bits::<4, 16>(&bytes[8..], 0, &mut block.codes);
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::{Encoding, gguf};

    /// `schwann-architectures` compares each tensor of this file with its expected values.
    #[test]
    fn the_fixture_has_a_tensor_of_each_type() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../../../tests/checkpoints/gguf/types.gguf");
        let (_, tensors) = gguf::read(&path).unwrap();
        for quantization in TYPES {
            let encoding = Encoding::Quantized(quantization);
            let is_present = tensors
                .stored
                .values()
                .any(|tensor| tensor.encoding == encoding);
            assert!(is_present, "type {}", quantization.type_id);
        }
    }

    #[test]
    fn an_infinite_scale_is_damage() {
        let block = [&f16::INFINITY.to_le_bytes()[..], &[0; 32]].concat();
        assert!(
            Quantization::from_type_id(8)
                .unwrap()
                .unpack(&[32], &block)
                .is_none()
        );
    }
}
