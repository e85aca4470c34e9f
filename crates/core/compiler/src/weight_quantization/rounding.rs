//! Quantizes the values of one weight. They are widened a few at a time, so the whole weight never
//! exists as `f32`.

use std::array;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use half::{bf16, f16};
use schwann_ir::{DType, Dim, Tensor, Type};

use super::ParallelFor;

/// The number of rows that are rounded side by side, so that the loops vectorize.
const BAND: usize = 16;
/// The number of values that share a scale.
const BLOCK: usize = 32;

/// One number for each row of a band.
type Lanes = [f32; BAND];

pub(super) fn zero_point(bits: usize) -> f32 {
    f32::from(1_u8 << (bits - 1))
}

/// `weight` as `bfloat16`. `None` if it is not `f32`, or if a finite value would become infinite.
pub(super) fn to_bf16(weight: &Tensor) -> Option<Tensor> {
    let values = (weight.dtype() == DType::F32).then(|| weight.bytes().as_chunks().0)?;
    let round = |&bytes| {
        let value = f32::from_le_bytes(bytes);
        Some(bf16::from_f32(value)).filter(|rounded| rounded.is_finite() == value.is_finite())
    };
    Tensor::new(
        weight.shape(),
        values.iter().map(round).collect::<Option<Vec<_>>>()?,
    )
    .ok()
}

/// A weight seen as a matrix, with the blocks running along its rows.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub is_transposed: bool,
    rows: usize,
    len: usize,
    /// The distances in elements between rows, and between columns.
    strides: [usize; 2],
}

impl Matrix {
    /// The axes before `split` index the rows; or the other axes do, if `is_transposed`.
    pub fn new(shape: &[usize], split: usize, is_transposed: bool) -> Self {
        let [first, rest] = [&shape[..split], &shape[split..]].map(|sizes| sizes.iter().product());
        let (rows, len, strides) = if is_transposed {
            (rest, first, [1, rest])
        } else {
            (first, rest, [rest, 1])
        };
        Self {
            is_transposed,
            rows,
            len,
            strides,
        }
    }

    /// The types of the codes and of the scales.
    pub fn types(self, bits: usize) -> [Type; 2] {
        let shape = [self.rows, self.len.div_ceil(BLOCK), BLOCK * bits / 8].map(Dim::from);
        [
            Type::new(DType::U8, shape.clone()),
            Type::new(DType::BF16, shape.into_iter().take(2)),
        ]
    }

    /// The codes and scales of `weight`. `None` unless all values are finite.
    pub fn quantize(
        self,
        weight: &Tensor,
        bits: usize,
        parallel_for: ParallelFor,
    ) -> Option<Vec<Tensor>> {
        let blocks = self.len.div_ceil(BLOCK);
        let bytes = BLOCK * bits / 8;
        let mut codes = vec![0; self.rows * blocks * bytes];
        let mut scales = vec![bf16::ZERO; self.rows * blocks];
        // Each band is locked once, by the thread that rounds it.
        let bands: Vec<_> = codes
            .chunks_mut(BAND * blocks * bytes)
            .zip(scales.chunks_mut(BAND * blocks))
            .map(Mutex::new)
            .collect();
        let is_finite = AtomicBool::new(true);
        parallel_for(bands.len(), &|band| {
            let (codes, scales) = &mut *bands[band].lock().expect("no other thread takes it");
            if self
                .round_band(weight, band * BAND, bits, codes, scales)
                .is_none()
            {
                is_finite.store(false, Ordering::Relaxed);
            }
        });
        if !is_finite.into_inner() {
            return None;
        }
        Some(vec![
            Tensor::new(&[self.rows, blocks, bytes], codes).ok()?,
            Tensor::new(&[self.rows, blocks], scales).ok()?,
        ])
    }

    fn round_band(
        self,
        weight: &Tensor,
        first_row: usize,
        bits: usize,
        codes: &mut [u8],
        scales: &mut [bf16],
    ) -> Option<()> {
        let half = zero_point(bits);
        let blocks = self.len.div_ceil(BLOCK);
        let bytes = BLOCK * bits / 8;
        for block in 0..blocks {
            let values = &mut [[0.0; BAND]; BLOCK];
            let column = block * BLOCK;
            match weight.dtype() {
                DType::BF16 => self.read(weight, first_row, column, values, |bytes| {
                    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
                }),
                DType::F16 => self.read(weight, first_row, column, values, |bytes| {
                    f16::from_le_bytes(bytes).to_f32_const()
                }),
                _ => self.read(weight, first_row, column, values, f32::from_le_bytes),
            }
            values
                .as_flattened()
                .iter()
                .fold(true, |all, value| all & value.is_finite())
                .then_some(())?;
            let chosen = best_scales(values, half);
            let inverse_scales = chosen.map(reciprocal);
            for (byte, values) in values.chunks(8 / bits).enumerate() {
                let packed = values
                    .iter()
                    .rev()
                    .fold([0; BAND], |high: [u32; BAND], values| {
                        // A whole number from 0 to 255 is then the lowest byte.
                        let code = |lane: usize| {
                            (nearest(values[lane] * inverse_scales[lane], half) + half + ROUNDER)
                                .to_bits()
                        };
                        array::from_fn(|lane| high[lane] << bits | code(lane) & 0xff)
                    });
                for (row, code) in codes.chunks_exact_mut(blocks * bytes).zip(packed) {
                    row[block * bytes + byte] = code as u8;
                }
            }
            for (row, scale) in scales.chunks_exact_mut(blocks).zip(chosen) {
                row[block] = bf16::from_f32(scale);
            }
        }
        Some(())
    }

    /// Fills `block` from `row` and `column` on, as far as the matrix reaches.
    fn read<const SIZE: usize>(
        self,
        weight: &Tensor,
        row: usize,
        column: usize,
        block: &mut [Lanes],
        widen: impl Fn([u8; SIZE]) -> f32,
    ) {
        let elements = weight.bytes().as_chunks().0;
        for (lane, row) in (row..self.rows.min(row + BAND)).enumerate() {
            for (lanes, column) in block.iter_mut().zip(column..self.len) {
                lanes[lane] = widen(elements[row * self.strides[0] + column * self.strides[1]]);
            }
        }
    }
}

/// Adding this rounds a small number to an integer, with vector instructions that every CPU has.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// The nearest whole number in `-half..half`.
fn nearest(x: f32, half: f32) -> f32 {
    let x = if x > -half { x } else { -half };
    (if x < half - 1.0 { x } else { half - 1.0 }) + ROUNDER - ROUNDER
}

fn reciprocal(scale: f32) -> f32 {
    let inverse = scale.recip();
    if inverse.is_finite() { inverse } else { 0.0 }
}

/// For each lane, the `bfloat16` scale with the least squared error, of a few candidates.
fn best_scales(block: &[Lanes], half: f32) -> Lanes {
    // The largest magnitude maps to the negative end, which has one more code.
    let extremes = block.iter().fold([0.0; BAND], |extremes: Lanes, values| {
        array::from_fn(|lane| {
            if values[lane].abs() > extremes[lane].abs() {
                values[lane]
            } else {
                extremes[lane]
            }
        })
    });
    let mut best = [(f32::INFINITY, 0.0); BAND];
    for beyond in [-1.0, -0.5, 0.0, 0.4, 0.8] {
        let scales = extremes.map(|extreme| bf16::from_f32(extreme / -(half + beyond)).to_f32());
        let inverse_scales = scales.map(reciprocal);
        let mut errors = [0.0_f32; BAND];
        for values in block {
            for lane in 0..BAND {
                let scaled = values[lane] * inverse_scales[lane];
                errors[lane] += (scaled - nearest(scaled, half)).powi(2);
            }
        }
        for lane in 0..BAND {
            // Relative to the extreme, so that no square overflows.
            let error = errors[lane] * (scales[lane] * reciprocal(extremes[lane])).powi(2);
            if error < best[lane].0 {
                best[lane] = (error, scales[lane]);
            }
        }
    }
    best.map(|(_, scale)| scale)
}
