//! Reads, rounds and stores one band of a weight.

use half::{bf16, f16};
use schwann_compiler::Blocks;
use schwann_ir::{DType, Tensor};

use super::Basis;
use super::grid::Grid;
use crate::quantize::hadamard::butterflies;
use crate::simd::{MAX_LANES, Simd, Vector};

/// The longest block.
pub(super) const MAX_BLOCK_LEN: usize = 128;

/// The numbers in the lanes of a vector.
type Lanes = [f32; MAX_LANES];

/// Rounds the bands of one weight.
pub(super) struct Rounder<'a> {
    weight: &'a Tensor,
    blocks: Blocks,
    basis: Option<&'a Basis>,
    grid: Grid,
}

impl<'a> Rounder<'a> {
    pub fn new(weight: &'a Tensor, blocks: Blocks, basis: Option<&'a Basis>) -> Self {
        assert!(blocks.block_len <= MAX_BLOCK_LEN);
        Self {
            weight,
            blocks,
            basis,
            grid: Grid::new(blocks.codes),
        }
    }

    /// Writes the `codes` and the `scales` of the band that starts at `first_row`. Returns whether
    /// all its values are finite.
    #[inline(always)]
    pub fn round<S: Simd>(
        &self,
        simd: S,
        first_row: usize,
        codes: &mut [u8],
        scales: &mut [bf16],
    ) -> bool {
        let len = self.blocks.block_len;
        let zero = simd.splat(0.0);
        let mut windows = self.basis.iter().flat_map(|basis| &basis.feedback);
        let mut feedback = windows.next();
        // What the blocks of the current window are off by so far.
        let mut errors = Vec::new();
        let mut poison = zero;
        let mut values = [zero; MAX_BLOCK_LEN];
        let values = &mut values[..len];
        for block in 0..self.blocks.shape()[1] {
            read_block(simd, self.weight, self.blocks, first_row, block, values);
            if let Some(basis) = self.basis {
                let norm = (len as f32).sqrt().recip();
                for (value, factor) in values.iter_mut().zip(&basis.factors[block * len..]) {
                    *value = *value * simd.splat(norm / factor);
                }
                butterflies(values);
            }
            for value in values.iter() {
                poison = value.mul_add(zero, poison);
            }

            let scale = match feedback {
                Some(window) => window.round_block(simd, &self.grid, values, &mut errors),
                None => self.grid.round_block(simd, values),
            };
            if feedback.is_some_and(|window| errors.len() == window.len) {
                errors.clear();
                feedback = windows.next();
            }
            self.store(simd, block, values, scale, codes, scales);
        }
        simd.sum_lanes(poison) == 0.0
    }

    /// Stores the `levels` and the `scale` of a `block` in each row of the band.
    #[inline(always)]
    fn store<S: Simd>(
        &self,
        simd: S,
        block: usize,
        levels: &[S::F32],
        scale: S::F32,
        codes: &mut [u8],
        scales: &mut [bf16],
    ) {
        let [_, row_blocks, bytes] = self.blocks.shape();
        let mut by_lane = [[0; MAX_BLOCK_LEN]; MAX_LANES];
        for (index, &level) in levels.iter().enumerate() {
            let own = lanes(simd, self.grid.code(level).round_to_integers());
            for lane in 0..S::LANES {
                by_lane[lane][index] = own[lane].to_bits() as u8;
            }
        }
        for (row, own) in codes.chunks_exact_mut(row_blocks * bytes).zip(&by_lane) {
            let packed = &mut row[block * bytes..][..bytes];
            self.blocks.codes.pack(&own[..levels.len()], packed);
        }
        for (row, scale) in scales.chunks_exact_mut(row_blocks).zip(lanes(simd, scale)) {
            row[block] = bf16::from_f32(scale);
        }
    }
}

/// Reads a `block` of the band that starts at `first_row`. What lies outside the matrix is zero.
#[inline(always)]
pub(super) fn read_block<S: Simd>(
    simd: S,
    weight: &Tensor,
    blocks: Blocks,
    first_row: usize,
    block: usize,
    values: &mut [S::F32],
) {
    let start = block * blocks.block_len;
    let len = blocks.block_len.min(blocks.row_len - start);
    let (row_stride, stride) = if blocks.is_transposed {
        (1, blocks.rows)
    } else {
        (blocks.row_len, 1)
    };
    let bytes = weight.bytes();
    let mut columns = [[0.0; MAX_LANES]; MAX_BLOCK_LEN];
    for lane in 0..S::LANES.min(blocks.rows - first_row) {
        let first = (first_row + lane) * row_stride + start * stride;
        let row = columns[..len].iter_mut().map(|column| &mut column[lane]);
        match weight.dtype() {
            DType::BF16 => widen(bytes, first, stride, row, |bytes| {
                f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
            }),
            DType::F16 => widen(bytes, first, stride, row, |bytes| {
                f16::from_le_bytes(bytes).to_f32_const()
            }),
            _ => widen(bytes, first, stride, row, f32::from_le_bytes),
        }
    }
    for (value, column) in values.iter_mut().zip(&columns) {
        // SAFETY: a column fills the widest vector.
        *value = unsafe { simd.load(column.as_ptr()) };
    }
}

/// Fills `row` with the elements from `first` on that are `stride` apart.
#[inline(always)]
fn widen<'a, const SIZE: usize>(
    bytes: &[u8],
    first: usize,
    stride: usize,
    row: impl Iterator<Item = &'a mut f32>,
    to_f32: impl Fn([u8; SIZE]) -> f32,
) {
    let elements = bytes.as_chunks().0;
    for (index, value) in row.enumerate() {
        *value = to_f32(elements[first + index * stride]);
    }
}

#[inline(always)]
fn lanes<S: Simd>(simd: S, vector: S::F32) -> Lanes {
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: the array holds the widest vector.
    unsafe { simd.store(lanes.as_mut_ptr(), vector) };
    lanes
}
