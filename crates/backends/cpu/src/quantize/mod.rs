//! Dynamic symmetric quantization of `f32`, with one scale for each row, for integer GEMMs.
//!
//! The scale keeps a row's largest element within its type, and its norm below the root of 2^31. By
//! Cauchy-Schwarz the dot product of two such rows then fits an `i32`, whatever their outliers, and
//! nothing needs calibration.

mod blocks;
mod columns;
pub(crate) mod hadamard;

use std::ops::RangeInclusive;

pub use blocks::QuantizeBlocks;
pub use columns::QuantizeColumns;
use hadamard::{SIGNS, rotate};
use schwann_ir::{DType, EvalError};

use crate::loop_nest::{Axis, Pointers, Space};
use crate::rows::RowFunction;
use crate::simd::{Isa, MAX_LANES, Simd, Vector, dispatch, prefetch_l1};
use crate::{Context, F32, Grid, Job, Kernel, Layout, Norm, Split, Work};

/// The narrowest rotation that the kernels have, and the widest.
pub(crate) const ROTATIONS: RangeInclusive<usize> = MAX_LANES..=SIGNS.len();

/// Chooses the scales of rows of one length.
#[derive(Clone, Copy)]
struct ScaleRule {
    highest: f32,
    /// The largest L2 norm that a row of integers may have.
    max_norm: f32,
}

impl ScaleRule {
    /// The smallest scale. Its reciprocal is finite.
    const MIN_SCALE: f32 = 1e-37;

    fn new(grid: Grid, len: usize) -> Self {
        // Rounding adds up to half a unit to each element. The rest of the margin is for the error
        // of the norm.
        let norm =
            0.999 * (f64::from(i32::MAX) / grid.terms as f64).sqrt() - (len as f64).sqrt() / 2.0;
        Self {
            highest: grid.highest.into(),
            max_norm: norm.max(1.0) as f32,
        }
    }

    /// What to measure a row in, so that its squares neither overflow nor vanish.
    #[inline(always)]
    fn unit(largest: f32) -> f32 {
        let is_safe = (1e-12..1e12).contains(&largest) || largest == 0.0;
        if is_safe {
            1.0
        } else {
            largest.clamp(Self::MIN_SCALE, Self::MIN_SCALE.recip())
        }
    }

    /// The scale of a row, from its `largest` magnitude and the sum of its `squares` in
    /// [`Self::unit`].
    #[inline(always)]
    fn scale(self, largest: f32, squares: f32) -> f32 {
        let scale =
            (squares.sqrt() / self.max_norm * Self::unit(largest)).max(largest / self.highest);
        if squares.is_finite() {
            scale.max(Self::MIN_SCALE)
        } else {
            f32::NAN
        }
    }
}

/// Quantizes the rows of operand 1, which must be contiguous. A row of the output holds the
/// integers as 32-bit words, filled up with zeros to whole blocks of the rotation. A row that is
/// not finite has NaN for its scale.
#[derive(Clone, Copy, Debug)]
pub enum Quantize {
    /// Writes each row's integers, and then its scale as one more word.
    Rows(Grid),
    /// Normalizes each row, as [`Norm`] does with the same operands, and quantizes it while it is
    /// in the L1 cache. A row of the output holds the floats, and then what `Rows` writes.
    Normalized(Norm, Grid),
    /// Writes only the smallest scale that each row allows.
    Scales(Grid),
    /// Writes only the integers, for the scales in operand 2, which has one for each row.
    WithScales(Grid),
}

impl Kernel for Quantize {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let (Self::Rows(grid)
        | Self::Normalized(_, grid)
        | Self::Scales(grid)
        | Self::WithScales(grid)) = *self;
        let output = &operands[0];
        let x = &operands[1];
        output.assert_word_rows();
        x.assert_f32_rows();
        let len = x.size_from_end(1);
        let words = (len.next_multiple_of(grid.rotation) * grid.stored.size()).div_ceil(4);
        let (written, inputs) = match self {
            Self::Rows(_) => (words + 1, 1),
            Self::Normalized(..) => (len + words + 1, 3),
            Self::Scales(_) => (1, 1),
            Self::WithScales(_) => (words, 2),
        };
        assert!(output.size_from_end(1) == written && operands.len() == 1 + inputs);
        let other_len = if let Self::WithScales(_) = self {
            1
        } else {
            len
        };
        for other in &operands[2..] {
            other.assert_f32_rows();
            assert_eq!(other.size_from_end(1), other_len);
        }
        assert!(
            grid.rotation == 1
                || grid.rotation.is_power_of_two() && ROTATIONS.contains(&grid.rotation)
        );

        // In the order of the input's memory.
        let mut axes: Vec<Axis> = (0..x.rank() - 1)
            .map(|axis| Axis::of(operands, axis, |_| true))
            .collect();
        axes.sort_by_key(|axis| std::cmp::Reverse(axis.strides[1].abs()));
        let rows = Space::new(axes);
        Box::new(QuantizeJob {
            kernel: *self,
            grid,
            isa: context.isa,
            chunks: Split::for_threads(rows.len(), 60 + len / 3, context.threads),
            scale_rule: ScaleRule::new(grid, len),
            rows,
            len,
            words,
        })
    }
}

struct QuantizeJob {
    kernel: Quantize,
    grid: Grid,
    isa: Isa,
    rows: Space,
    len: usize,
    words: usize,
    scale_rule: ScaleRule,
    chunks: Split,
}

impl Job for QuantizeJob {
    fn work(&self) -> Work {
        let rotated = if self.grid.rotation > 1 {
            self.len.next_multiple_of(self.grid.rotation)
        } else {
            0
        };
        Work {
            chunks: self.chunks.parts,
            scratch: rotated * F32 as usize,
            flops: 0,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let points = self.chunks.range(chunk);
        dispatch!(self.isa, |simd| {
            let mut cursor = self.rows.cursor(*operands, points.start);
            for _ in points {
                // SAFETY: the cursor is at a row of each operand that no other chunk has; the
                // scratch holds one.
                unsafe { self.row(simd, &cursor.step(), scratch.cast()) };
            }
        });
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct RowPointers {
    output: *mut f32,
    x: *mut f32,
    /// A later row of the input.
    prefetched: *mut f32,
}

impl QuantizeJob {
    #[inline(always)]
    unsafe fn row<S: Simd>(&self, simd: S, at: &Pointers, scratch: *mut f32) {
        let mut output = at.f32(0);
        let mut x = at.f32(1);
        let mut len = self.len;
        // SAFETY: every access stays within the rows whose lengths `bind` checked, and within the
        // scratch.
        unsafe {
            if let Quantize::Normalized(norm, _) = self.kernel {
                norm.apply(simd, at, len);
                x = output;
                output = output.add(len);
            }
            macro_rules! rotate_by {
                ($($width:literal)*) => {
                    match self.grid.rotation {
                        $($width => {
                            rotate::<S, $width>(simd, scratch, x, len);
                            x = scratch;
                            len = len.next_multiple_of($width);
                        })*
                        _ => {}
                    }
                };
            }
            rotate_by!(16 32 64 128);
            let scale = match self.kernel {
                Quantize::WithScales(_) => at.f32(2).read_unaligned(),
                _ => self.scale(simd, x, len),
            };
            match self.kernel {
                Quantize::Scales(_) => return output.write_unaligned(scale),
                Quantize::Rows(_) | Quantize::Normalized(..) => {
                    output.add(self.words).write_unaligned(scale)
                }
                Quantize::WithScales(_) => {}
            }
            let rows = RowPointers {
                output,
                x,
                prefetched: at.advance(&self.rows.inner.strides, 2).f32(1),
            };
            match self.grid.stored {
                DType::I16 => self.round::<S, 2>(simd, rows, len, scale, 0),
                DType::I8 => self.round::<S, 1>(simd, rows, len, scale, 0),
                _ => self.round::<S, 1>(simd, rows, len, scale, Grid::OFFSET),
            }
        }
    }

    #[inline(always)]
    unsafe fn scale<S: Simd>(&self, simd: S, x: *const f32, len: usize) -> f32 {
        // SAFETY: the row holds `len` floats.
        let (largest, mut squares) = unsafe { magnitudes(simd, x, len, 1.0) };
        if ScaleRule::unit(largest) != 1.0 {
            // SAFETY: as above.
            squares = unsafe { magnitudes(simd, x, len, ScaleRule::unit(largest).recip()) }.1;
        }
        self.scale_rule.scale(largest, squares)
    }

    /// Writes the integers of `x`, each of `SIZE` bytes, into `output`.
    #[inline(always)]
    unsafe fn round<S: Simd, const SIZE: usize>(
        &self,
        simd: S,
        RowPointers {
            output,
            x,
            prefetched,
        }: RowPointers,
        len: usize,
        scale: f32,
        offset: u8,
    ) {
        let inverse_scale = simd.splat(scale.recip());
        let offset = simd.splat(f32::from_bits(offset.into()));
        let output = output.cast::<u8>();
        let whole = len - len % S::LANES;
        // SAFETY: whole vectors lie within both rows; of the last, only the bytes that the output
        // has are written.
        unsafe {
            for at in (0..whole).step_by(S::LANES) {
                prefetch_l1(prefetched.wrapping_add(at).cast());
                let integers = (simd.load(x.add(at)) * inverse_scale)
                    .round_to_integers()
                    .add_integers(offset);
                simd.store_narrow(output.add(at * SIZE), SIZE, integers);
            }
            if whole < len {
                let mut last = [0_u8; 2 * MAX_LANES];
                let integers =
                    (simd.load_upto(x.add(whole), len - whole) * inverse_scale).round_to_integers();
                simd.store_narrow(last.as_mut_ptr(), SIZE, integers.add_integers(offset));
                output
                    .add(whole * SIZE)
                    .copy_from_nonoverlapping(last.as_ptr(), self.words * 4 - whole * SIZE);
            }
        }
    }
}

/// The largest magnitude and the sum of the squares of `x * factor`.
#[inline(always)]
unsafe fn magnitudes<S: Simd>(simd: S, x: *const f32, len: usize, factor: f32) -> (f32, f32) {
    const GROUP: usize = 4;
    let factor = simd.splat(factor);
    let grouped = len - len % (GROUP * S::LANES);
    let mut largest = [simd.splat(0.0); GROUP];
    let mut squares = [simd.splat(0.0); GROUP];
    for at in (0..grouped).step_by(GROUP * S::LANES) {
        for member in 0..GROUP {
            // SAFETY: the whole vector lies in the row.
            let x = unsafe { simd.load(x.add(at + member * S::LANES)) } * factor;
            largest[member] = largest[member].at_least(x.abs());
            squares[member] = x.mul_add(x, squares[member]);
        }
    }
    for at in (grouped..len).step_by(S::LANES) {
        // SAFETY: only the rest of the row is read.
        let x = unsafe { simd.load_upto(x.add(at), len - at) } * factor;
        largest[0] = largest[0].at_least(x.abs());
        squares[0] = x.mul_add(x, squares[0]);
    }
    let largest = largest[0]
        .at_least(largest[1])
        .at_least(largest[2].at_least(largest[3]));
    let squares = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    (simd.max_lane(largest), simd.sum_lanes(squares))
}
