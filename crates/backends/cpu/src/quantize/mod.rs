//! Rounds rows of `f32` to whole numbers of a step, so that products can take them as narrow
//! integers.
//!
//! The step keeps a row's largest element within its type, and its norm below the root of 2^31. By
//! Cauchy-Schwarz the dot product of two such rows then fits an `i32`, whatever their outliers, and
//! nothing needs calibration.

mod columns;

pub use columns::QuantizeColumns;
use schwann_ir::{DType, EvalError};

use crate::rows::RowFunction;
use crate::simd::{Isa, MAX_LANES, Simd, Vector, dispatch, prefetch_near};
use crate::space::{Axis, Pointers, Space};
use crate::{Context, F32, Job, Kernel, Layout, Norm, Split, Work};

/// The integers that rows are rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    /// The largest magnitude.
    pub highest: u16,
    /// `I16`, `I8`, or `U8` with 128 added.
    pub stored: DType,
    /// Each block of this many elements is first multiplied by one orthogonal matrix, which spreads
    /// outliers over the block and changes no dot product. It is 1, or a power of two within
    /// [`Grid::ROTATIONS`].
    pub rotation: usize,
    /// How many rows share a step and go into one dot product.
    pub terms: usize,
}

impl Grid {
    /// The narrowest rotation and the widest.
    pub const ROTATIONS: std::ops::RangeInclusive<usize> = MAX_LANES..=SIGNS.len();
    /// What `U8` stores for zero.
    pub const OFFSET: u8 = 128;
}

/// Chooses the steps of rows of one length.
#[derive(Clone, Copy)]
struct Stepping {
    highest: f32,
    steps_per_norm: f32,
}

impl Stepping {
    /// Its reciprocal is finite.
    const SMALLEST: f32 = 1e-37;

    fn new(grid: Grid, len: usize) -> Self {
        // Rounding adds up to half a step to each element. The rest of the margin is for the error
        // of the norm.
        let norm =
            0.999 * (f64::from(i32::MAX) / grid.terms as f64).sqrt() - (len as f64).sqrt() / 2.0;
        Self {
            highest: grid.highest.into(),
            steps_per_norm: norm.max(1.0) as f32,
        }
    }

    /// What to measure a row in, so that its squares neither overflow nor vanish.
    #[inline(always)]
    fn unit(largest: f32) -> f32 {
        let is_safe = (1e-12..1e12).contains(&largest) || largest == 0.0;
        if is_safe {
            1.0
        } else {
            largest.clamp(Self::SMALLEST, Self::SMALLEST.recip())
        }
    }

    /// `squares` is their sum in that unit.
    #[inline(always)]
    fn step(self, largest: f32, squares: f32) -> f32 {
        let step = (squares.sqrt() / self.steps_per_norm * Self::unit(largest))
            .max(largest / self.highest);
        if squares.is_finite() {
            step.max(Self::SMALLEST)
        } else {
            f32::NAN
        }
    }
}

/// The input, operand 1, has contiguous rows. A row of the output holds the integers as 32-bit
/// words, filled up with zeros to whole blocks of the rotation. A row that is not finite has NaN
/// for its step.
#[derive(Clone, Copy, Debug)]
pub enum Quantize {
    /// Writes each row's integers, and then its step as one more word.
    Rows(Grid),
    /// Normalizes each row, as [`Norm`] does with the same operands, and quantizes it while it is
    /// in the first cache. A row of the output holds the floats, and then what `Rows` writes.
    Normalized(Norm, Grid),
    /// Writes only the smallest step that each row allows.
    Steps(Grid),
    /// Writes only the integers, for the steps in operand 2, which has one for each row.
    By(Grid),
}

impl Kernel for Quantize {
    fn name(&self) -> String {
        match self {
            Self::Normalized(norm, _) => norm.name() + "+quantize",
            Self::Steps(_) => "measure_rows".into(),
            Self::Rows(_) | Self::By(_) => "quantize".into(),
        }
    }

    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let (Self::Rows(grid) | Self::Normalized(_, grid) | Self::Steps(grid) | Self::By(grid)) =
            *self;
        let output = &operands[0];
        let x = &operands[1];
        output.assert_word_rows();
        x.assert_f32_rows();
        let len = x.size_from_end(1);
        let words = (len.next_multiple_of(grid.rotation) * grid.stored.size()).div_ceil(4);
        let (written, inputs) = match self {
            Self::Rows(_) => (words + 1, 1),
            Self::Normalized(..) => (len + words + 1, 3),
            Self::Steps(_) => (1, 1),
            Self::By(_) => (words, 2),
        };
        assert!(output.size_from_end(1) == written && operands.len() == 1 + inputs);
        operands[2..].iter().for_each(Layout::assert_f32_rows);
        assert!(
            operands[2..].iter().all(|other| other.size_from_end(1) == if let Self::By(_) = self { 1 } else { len })
        );
        assert!(
            grid.rotation == 1
                || grid.rotation.is_power_of_two() && Grid::ROTATIONS.contains(&grid.rotation)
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
            stepping: Stepping::new(grid, len),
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
    stepping: Stepping,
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
                            (x, len) = (scratch, len.next_multiple_of($width));
                        })*
                        _ => {}
                    }
                };
            }
            rotate_by!(16 32 64 128);
            let step = match self.kernel {
                Quantize::By(_) => at.f32(2).read_unaligned(),
                _ => self.step(simd, x, len),
            };
            match self.kernel {
                Quantize::Steps(_) => return output.write_unaligned(step),
                Quantize::Rows(_) | Quantize::Normalized(..) => {
                    output.add(self.words).write_unaligned(step)
                }
                Quantize::By(_) => {}
            }
            let rows = [output, x, at.advance(&self.rows.inner.strides, 2).f32(1)];
            match self.grid.stored {
                DType::I16 => self.round::<S, 2>(simd, rows, len, step, 0),
                DType::I8 => self.round::<S, 1>(simd, rows, len, step, 0),
                _ => self.round::<S, 1>(simd, rows, len, step, Grid::OFFSET),
            }
        }
    }

    #[inline(always)]
    unsafe fn step<S: Simd>(&self, simd: S, x: *const f32, len: usize) -> f32 {
        // SAFETY: the row holds `len` floats.
        let (largest, mut squares) = unsafe { magnitudes(simd, x, len, 1.0) };
        if Stepping::unit(largest) != 1.0 {
            // SAFETY: as above.
            squares = unsafe { magnitudes(simd, x, len, Stepping::unit(largest).recip()) }.1;
        }
        self.stepping.step(largest, squares)
    }

    /// Writes the integers of `x`, each of `SIZE` bytes, into `output`, and fetches the row `next`.
    #[inline(always)]
    unsafe fn round<S: Simd, const SIZE: usize>(
        &self,
        simd: S,
        [output, x, next]: [*mut f32; 3],
        len: usize,
        step: f32,
        offset: u8,
    ) {
        let factor = simd.splat(step.recip());
        let offset = simd.splat(f32::from_bits(offset.into()));
        let output = output.cast::<u8>();
        let whole = len - len % S::LANES;
        // SAFETY: whole vectors lie within both rows; of the last, only the bytes that the output
        // has are written.
        unsafe {
            for at in (0..whole).step_by(S::LANES) {
                prefetch_near(next.wrapping_add(at).cast());
                let integers = (simd.load(x.add(at)) * factor)
                    .round_to_integers()
                    .add_integers(offset);
                simd.store_narrow(output.add(at * SIZE), SIZE, integers);
            }
            if whole < len {
                let mut last = [0_u8; 2 * MAX_LANES];
                let integers =
                    (simd.load_upto(x.add(whole), len - whole) * factor).round_to_integers();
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
            (largest[member], squares[member]) = (
                largest[member].at_least(x.abs()),
                x.mul_add(x, squares[member]),
            );
        }
    }
    for at in (grouped..len).step_by(S::LANES) {
        // SAFETY: only the rest of the row is read.
        let x = unsafe { simd.load_upto(x.add(at), len - at) } * factor;
        (largest[0], squares[0]) = (largest[0].at_least(x.abs()), x.mul_add(x, squares[0]));
    }
    (
        simd.max_lane(
            largest[0]
                .at_least(largest[1])
                .at_least(largest[2].at_least(largest[3])),
        ),
        simd.sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3])),
    )
}

/// Arbitrary, and applied before the Hadamard transform, which alone would gather a row's mean into
/// one outlier.
static SIGNS: [f32; 128] = {
    const BITS: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c834;
    let mut signs = [1.0; 128];
    let mut at = 0;
    while at < signs.len() {
        signs[at] = if BITS >> at & 1 == 0 { 1.0 } else { -1.0 };
        at += 1;
    }
    signs
};

/// For each distance within a vector, the sign that each lane has in its butterfly.
static BUTTERFLIES: [[f32; MAX_LANES]; 4] = {
    let mut signs = [[1.0; MAX_LANES]; 4];
    let mut at = 0;
    while at < 4 * MAX_LANES {
        signs[at / MAX_LANES][at % MAX_LANES] = if (at % MAX_LANES) >> (at / MAX_LANES) & 1 == 0 {
            1.0
        } else {
            -1.0
        };
        at += 1;
    }
    signs
};

/// Rotates each block of `WIDTH` floats, the last filled up with zeros. The result is the same for
/// any vector width.
#[inline(always)]
unsafe fn rotate<S: Simd, const WIDTH: usize>(
    simd: S,
    output: *mut f32,
    x: *const f32,
    len: usize,
) {
    const MOST_VECTORS: usize = SIGNS.len() / 4;
    let vectors = WIDTH / S::LANES;
    let norm = simd.splat((WIDTH as f32).sqrt().recip());
    for start in (0..len).step_by(WIDTH) {
        let mut block = [simd.splat(0.0); MOST_VECTORS];
        // SAFETY: only the rest of the input is read, the tables hold whole vectors, and the output
        // whole blocks.
        unsafe {
            for (index, vector) in block[..vectors].iter_mut().enumerate() {
                let at = start + index * S::LANES;
                let signs = simd.load(SIGNS[index * S::LANES..].as_ptr()) * norm;
                *vector = simd.load_upto(x.wrapping_add(at), len.saturating_sub(at)) * signs;
                for (level, signs) in BUTTERFLIES[..S::LANES.ilog2() as usize].iter().enumerate() {
                    *vector = vector.mul_add(
                        simd.load(signs.as_ptr()),
                        simd.swap_lanes(*vector, 1 << level),
                    );
                }
            }
            for level in 0..vectors.ilog2() {
                for pair in 0..vectors / 2 {
                    let low = pair + (pair >> level << level);
                    let high = low + (1 << level);
                    (block[low], block[high]) =
                        (block[low] + block[high], block[low] - block[high]);
                }
            }
            for (index, &vector) in block[..vectors].iter().enumerate() {
                simd.store(output.add(start + index * S::LANES), vector);
            }
        }
    }
}
