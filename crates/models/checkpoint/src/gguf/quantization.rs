//! GGUF's quantized types, unpacked into the operands of
//! [`Dequantize`](schwann_ir::ops::Dequantize).
//!
//! A row is cut into blocks, and a block into groups that share a scale. No value is rounded: codes
//! of 3, 5 or 6 bits are widened.

use half::f16;
use schwann_ir::Tensor;

/// A block with a byte for each code. A value is `(code - zero) * scale` in a centred type, and
/// otherwise `code * scale + offset`.
struct Block {
    codes: [u8; 256],
    scales: [f32; 16],
    offsets: [f32; 16],
}

/// One of ggml's block quantization types, such as Q4_K.
#[derive(Clone, Copy)]
pub struct Quantization {
    /// What the files call it.
    number: u32,
    /// In a block.
    values: usize,
    bytes: usize,
    /// The values in a group.
    group: usize,
    /// In a code, once it is widened.
    bits: usize,
    /// The code that stands for zero, if the type is centred.
    zero: Option<u8>,
    read: fn(&[u8], &mut Block),
}

impl PartialEq for Quantization {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

const TYPES: [Quantization; 12] = [
    Quantization {
        number: 2,
        values: 32,
        bytes: 18,
        group: 32,
        bits: 4,
        zero: Some(8),
        read: q4_0,
    },
    Quantization {
        number: 3,
        values: 32,
        bytes: 20,
        group: 32,
        bits: 4,
        zero: None,
        read: q4_1,
    },
    Quantization {
        number: 6,
        values: 32,
        bytes: 22,
        group: 32,
        bits: 8,
        zero: Some(16),
        read: q5_0,
    },
    Quantization {
        number: 7,
        values: 32,
        bytes: 24,
        group: 32,
        bits: 8,
        zero: None,
        read: q5_1,
    },
    Quantization {
        number: 8,
        values: 32,
        bytes: 34,
        group: 32,
        bits: 8,
        zero: Some(0),
        read: q8_0,
    },
    Quantization {
        number: 10,
        values: 256,
        bytes: 84,
        group: 16,
        bits: 2,
        zero: None,
        read: q2_k,
    },
    Quantization {
        number: 11,
        values: 256,
        bytes: 110,
        group: 16,
        bits: 4,
        zero: Some(4),
        read: q3_k,
    },
    Quantization {
        number: 12,
        values: 256,
        bytes: 144,
        group: 32,
        bits: 4,
        zero: None,
        read: q4_k,
    },
    Quantization {
        number: 13,
        values: 256,
        bytes: 176,
        group: 32,
        bits: 8,
        zero: None,
        read: q5_k,
    },
    Quantization {
        number: 14,
        values: 256,
        bytes: 210,
        group: 16,
        bits: 8,
        zero: Some(32),
        read: q6_k,
    },
    Quantization {
        number: 20,
        values: 32,
        bytes: 18,
        group: 32,
        bits: 8,
        zero: Some(0),
        read: iq4_nl,
    },
    Quantization {
        number: 23,
        values: 256,
        bytes: 136,
        group: 32,
        bits: 8,
        zero: Some(0),
        read: iq4_xs,
    },
];

/// The operands of `Dequantize`.
pub struct Unpacked {
    /// The bits in each code: 2, 4 or 8.
    pub bits: usize,
    /// The packed integer codes.
    pub codes: Tensor,
    /// The scale of each group.
    pub scales: Tensor,
    /// The zero point of each group, or `None` if all are `2^(bits - 1)`.
    pub zeros: Option<Tensor>,
}

impl Quantization {
    pub(super) fn numbered(number: u32) -> Option<Self> {
        TYPES
            .into_iter()
            .find(|quantization| quantization.number == number)
    }

    /// The values and the bytes in a block.
    pub(super) fn block(self) -> (usize, usize) {
        (self.values, self.bytes)
    }

    /// `data` holds whole blocks that fill `shape`. `None` if a scale or an offset is not finite.
    pub fn unpack(self, shape: &[usize], data: &[u8]) -> Option<Unpacked> {
        let groups = self.values / self.group;
        let group_bytes = self.group * self.bits / 8;
        let count = data.len() / self.bytes * groups;
        let mut codes = Vec::with_capacity(count * group_bytes);
        let mut scales = Vec::with_capacity(count);
        let mut zeros = Vec::with_capacity(if self.zero.is_none() { count } else { 0 });
        let mut block = Block {
            codes: [0; 256],
            scales: [0.0; 16],
            offsets: [0.0; 16],
        };
        for bytes in data.chunks_exact(self.bytes) {
            block.codes[..self.values].fill(0);
            (self.read)(bytes, &mut block);
            match self.zero {
                Some(zero) => {
                    let shift = (1_u8 << (self.bits - 1)) - zero;
                    for code in block.codes[..self.values].iter_mut() {
                        *code = code.wrapping_add(shift);
                    }
                }
                None => {
                    zeros.extend((0..groups).map(|group| block.offset_as_zero(group, self.group)))
                }
            }
            scales.extend_from_slice(&block.scales[..groups]);
            pack(&block.codes[..self.values], self.bits, &mut codes);
        }
        scales
            .iter()
            .chain(&zeros)
            .all(|number| number.is_finite())
            .then_some(())?;

        let (len, rows) = shape.split_last()?;
        let by_group = [rows, &[len / self.group]].concat();
        // The scale of a whole block is an `f16` in the file; that of a group is a product.
        let scales = if groups == 1 {
            Tensor::new(&by_group, scales.into_iter().map(f16::from_f32).collect())
        } else {
            Tensor::new(&by_group, scales)
        };
        Some(Unpacked {
            bits: self.bits,
            codes: Tensor::new(&[&by_group[..], &[group_bytes]].concat(), codes)
                .expect("the codes fill the shape"),
            scales: scales.expect("a scale for each group"),
            zeros: self
                .zero
                .is_none()
                .then(|| Tensor::new(&by_group, zeros).expect("a zero for each group")),
        })
    }
}

impl Block {
    /// The zero that has the effect of a group's offset. A group whose scale is 0 is first given
    /// another.
    fn offset_as_zero(&mut self, group: usize, len: usize) -> f32 {
        if self.scales[group] == 0.0 {
            self.scales[group] = 1.0;
            self.codes[group * len..][..len].fill(0);
        }
        -self.offsets[group] / self.scales[group]
    }
}

/// Appends `codes`, with the first of a byte in its lowest bits.
fn pack(codes: &[u8], bits: usize, packed: &mut Vec<u8>) {
    match bits {
        2 => packed.extend(
            codes
                .as_chunks()
                .0
                .iter()
                .map(|[a, b, c, d]| a | b << 2 | c << 4 | d << 6),
        ),
        4 => packed.extend(
            codes
                .as_chunks()
                .0
                .iter()
                .map(|[low, high]| low | high << 4),
        ),
        _ => packed.extend_from_slice(codes),
    }
}

/// Reads fields of `BITS` bits into `codes`, from bit `place` up. Every type lays its fields out in
/// this way: the lowest bits of `RUN` bytes belong to `RUN` codes in a row, their next bits to the
/// next codes, and so on.
fn spread<const BITS: usize, const RUN: usize>(bytes: &[u8], place: u8, codes: &mut [u8]) {
    let fields = bytes
        .as_chunks::<RUN>()
        .0
        .iter()
        .flat_map(|run| (0..8).step_by(BITS).map(move |shift| (run, shift)));
    for ((run, shift), codes) in fields.zip(codes.as_chunks_mut::<RUN>().0) {
        for (code, byte) in codes.iter_mut().zip(run) {
            *code |= (byte >> shift & ((1 << BITS) - 1)) << place;
        }
    }
}

fn half(bytes: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32()
}

fn q4_0(bytes: &[u8], block: &mut Block) {
    block.scales[0] = half(bytes, 0);
    spread::<4, 16>(&bytes[2..], 0, &mut block.codes);
}

fn q4_1(bytes: &[u8], block: &mut Block) {
    (block.scales[0], block.offsets[0]) = (half(bytes, 0), half(bytes, 2));
    spread::<4, 16>(&bytes[4..], 0, &mut block.codes);
}

fn q5_0(bytes: &[u8], block: &mut Block) {
    block.scales[0] = half(bytes, 0);
    spread::<1, 1>(&bytes[2..6], 4, &mut block.codes);
    spread::<4, 16>(&bytes[6..], 0, &mut block.codes);
}

fn q5_1(bytes: &[u8], block: &mut Block) {
    (block.scales[0], block.offsets[0]) = (half(bytes, 0), half(bytes, 2));
    spread::<1, 1>(&bytes[4..8], 4, &mut block.codes);
    spread::<4, 16>(&bytes[8..], 0, &mut block.codes);
}

fn q8_0(bytes: &[u8], block: &mut Block) {
    block.scales[0] = half(bytes, 0);
    block.codes[..32].copy_from_slice(&bytes[2..]);
}

fn q2_k(bytes: &[u8], block: &mut Block) {
    let scale = half(bytes, 80);
    let offset = -half(bytes, 82);
    block.scales = std::array::from_fn(|group| scale * f32::from(bytes[group] & 15));
    block.offsets = std::array::from_fn(|group| offset * f32::from(bytes[group] >> 4));
    spread::<2, 32>(&bytes[16..80], 0, &mut block.codes);
}

fn q3_k(bytes: &[u8], block: &mut Block) {
    spread::<1, 32>(&bytes[..32], 2, &mut block.codes);
    spread::<2, 32>(&bytes[32..96], 0, &mut block.codes);
    let scale = half(bytes, 108);
    let mut steps = [0; 16];
    spread::<4, 8>(&bytes[96..104], 0, &mut steps);
    spread::<2, 4>(&bytes[104..108], 4, &mut steps);
    block.scales = steps.map(|step| scale * (f32::from(step) - 32.0));
}

fn q4_k(bytes: &[u8], block: &mut Block) {
    scales_and_offsets(bytes, block);
    spread::<4, 32>(&bytes[16..], 0, &mut block.codes);
}

fn q5_k(bytes: &[u8], block: &mut Block) {
    scales_and_offsets(bytes, block);
    spread::<1, 32>(&bytes[16..48], 4, &mut block.codes);
    spread::<4, 32>(&bytes[48..], 0, &mut block.codes);
}

/// Two units, and eight multiples of each in six bits. The first four multiples have a byte each,
/// whose spare bits are the top of the last four; the rest of those is in the last four bytes.
fn scales_and_offsets(bytes: &[u8], block: &mut Block) {
    let units = [half(bytes, 0), -half(bytes, 2)];
    for (kind, numbers) in [&mut block.scales, &mut block.offsets]
        .into_iter()
        .enumerate()
    {
        for group in 0..4 {
            let own = bytes[4 + 4 * kind + group];
            let shared = bytes[12 + group];
            numbers[group] = units[kind] * f32::from(own & 63);
            numbers[group + 4] = units[kind] * f32::from(own >> 6 << 4 | shared >> (4 * kind) & 15);
        }
    }
}

fn q6_k(bytes: &[u8], block: &mut Block) {
    spread::<4, 64>(&bytes[..128], 0, &mut block.codes);
    spread::<2, 32>(&bytes[128..192], 4, &mut block.codes);
    let scale = half(bytes, 208);
    block.scales = std::array::from_fn(|group| scale * f32::from(bytes[192 + group].cast_signed()));
}

fn iq4_nl(bytes: &[u8], block: &mut Block) {
    q4_0(bytes, block);
    look_up_levels(&mut block.codes[..32]);
}

fn iq4_xs(bytes: &[u8], block: &mut Block) {
    let scale = half(bytes, 0);
    let mut steps = [0; 16];
    spread::<2, 1>(&bytes[2..4], 4, &mut steps);
    spread::<4, 1>(&bytes[4..8], 0, &mut steps);
    block.scales = steps.map(|step| scale * (f32::from(step) - 32.0));
    spread::<4, 16>(&bytes[8..], 0, &mut block.codes);
    look_up_levels(&mut block.codes);
}

/// The codes of the non-linear types stand for unevenly spaced bytes.
fn look_up_levels(codes: &mut [u8]) {
    const LEVELS: [i8; 16] = [
        -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
    ];
    for code in codes.iter_mut() {
        *code = LEVELS[usize::from(*code & 15)].cast_unsigned();
    }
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
            assert!(is_present, "type {}", quantization.number);
        }
    }

    #[test]
    fn an_infinite_scale_is_damage() {
        let block = [&f16::INFINITY.to_le_bytes()[..], &[0; 32]].concat();
        assert!(
            Quantization::numbered(8)
                .unwrap()
                .unpack(&[32], &block)
                .is_none()
        );
    }
}
