//! The register tile: the innermost loop of every matrix product, convolution and attention.
//!
//! The left operand is read where it lies, one element at a time, through a pointer for each row. The right one is
//! a packed panel. Each sum runs through the depth in order, so blocking never changes a result.

use crate::simd::{Simd, Vector, prefetch_far, prefetch_near};
use crate::space::Pointers;

/// With four vectors across, six rows take 24 of AVX-512's 32 registers; with two, 12 of AVX2's 16.
pub(crate) const TILE_ROWS: usize = 6;

/// The operand that a tile writes, and the one that it multiplies.
pub(crate) const OUTPUT: usize = 0;
pub(crate) const LEFT: usize = 1;

/// A contiguous stretch of the depth in the left operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    /// Bytes from the start of a row.
    pub offset: isize,
    pub len: usize,
}

/// Work on the finished sums while they are still in registers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    /// Adds the operand with this index, whose rows are contiguous.
    Add(usize),
    /// Multiplies by the operand with this index, whose rows are contiguous.
    Mul(usize),
    Scale(f32),
    AtLeast(f32),
    AtMost(f32),
}

/// What the tiles of one block share.
pub(crate) struct Panel<'a> {
    pub runs: &'a [Run],
    /// The right operand. Its rows may be read to the end of their last vector.
    pub right: *const f32,
    /// Floats between the rows of `right`.
    pub width: usize,
    pub columns: usize,
    /// Whether the sums start from the output rather than from zero.
    pub resumes: bool,
    pub stages: &'a [Stage],
    /// Memory to fetch meanwhile, `ahead_step` bytes for each step through the depth.
    pub ahead: *const u8,
    pub ahead_step: usize,
}

/// Multiplies up to [`TILE_ROWS`] rows by the panel.
///
/// # Safety
/// For each row, the left operand must hold the runs, and the output and the stages' operands `panel.columns`
/// floats. The panel must hold a row for each element of the runs, and be no wider than the tile.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd>(simd: S, rows: &[Pointers], panel: &Panel) {
    macro_rules! choose {
        ([$($rows:literal)*], $vectors:tt) => {
            match rows.len() {
                $($rows => choose!($rows, $vectors),)*
                _ => unreachable!("more rows than a tile has"),
            }
        };
        ($rows:literal, [$($vectors:literal)*]) => {
            match panel.columns.div_ceil(S::LANES) {
                $($vectors if const { $vectors <= S::TILE_VECTORS } => simd.vectorize(
                    // SAFETY: the tile has the rows and columns that the caller vouches for.
                    #[inline(always)] || unsafe { tile::<S, $rows, $vectors>(simd, rows.try_into().unwrap(), panel) },
                ),)*
                _ => unreachable!("more columns than a tile has"),
            }
        };
    }
    choose!([1 2 3 4 5 6], [1 2 3 4]);
}

#[inline(always)]
unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(simd: S, rows: &[Pointers; ROWS], panel: &Panel) {
    let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
    let last_lanes = panel.columns - (VECTORS - 1) * S::LANES;

    /// Evaluates `$body` for each sum, with `$at(operand)` giving its place and `$lanes` its valid lanes.
    macro_rules! for_each_sum {
        (|$sum:ident, $at:ident, $lanes:ident| $body:expr) => {
            for (row, sums) in rows.iter().zip(&mut sums) {
                for (vector, $sum) in sums.iter_mut().enumerate() {
                    let $at = |operand: usize| row.f32(operand).wrapping_add(vector * S::LANES);
                    let $lanes = if vector + 1 < VECTORS { S::LANES } else { last_lanes };
                    $body;
                }
            }
        };
    }

    // SAFETY: all accesses are to the runs, the columns and the panel that the caller of `multiply` vouches for.
    unsafe {
        if panel.resumes {
            for_each_sum!(|sum, at, lanes| *sum = simd.load_upto(at(OUTPUT), lanes));
        } else {
            for_each_sum!(|_sum, at, _lanes| prefetch_near(at(OUTPUT).cast()));
        }
        for stage in panel.stages {
            if let Stage::Add(operand) | Stage::Mul(operand) = *stage {
                for_each_sum!(|_sum, at, _lanes| prefetch_near(at(operand).cast()));
            }
        }

        let (mut right, mut ahead) = (panel.right, panel.ahead);
        for run in panel.runs {
            let mut left = [std::ptr::null::<f32>(); ROWS];
            for (left, row) in left.iter_mut().zip(rows) {
                *left = row.f32(LEFT).wrapping_byte_offset(run.offset);
            }
            for depth in 0..run.len {
                prefetch_far(ahead);
                ahead = ahead.wrapping_add(panel.ahead_step);
                let mut factors = [simd.splat(0.0); VECTORS];
                for (vector, factor) in factors.iter_mut().enumerate() {
                    *factor = simd.load(right.add(vector * S::LANES));
                }
                right = right.wrapping_add(panel.width);
                for (left, sums) in left.iter().zip(&mut sums) {
                    let element = simd.splat(left.add(depth).read_unaligned());
                    for (sum, factor) in sums.iter_mut().zip(factors) {
                        *sum = element.mul_add(factor, *sum);
                    }
                }
            }
        }

        for stage in panel.stages {
            match *stage {
                Stage::Add(operand) => for_each_sum!(|sum, at, lanes| *sum = *sum + simd.load_upto(at(operand), lanes)),
                Stage::Mul(operand) => for_each_sum!(|sum, at, lanes| *sum = *sum * simd.load_upto(at(operand), lanes)),
                Stage::Scale(by) => for_each_sum!(|sum, _at, _lanes| *sum = *sum * simd.splat(by)),
                Stage::AtLeast(floor) => for_each_sum!(|sum, _at, _lanes| *sum = sum.at_least(simd.splat(floor))),
                Stage::AtMost(ceiling) => for_each_sum!(|sum, _at, _lanes| *sum = sum.at_most(simd.splat(ceiling))),
            }
        }
        for_each_sum!(|sum, at, lanes| simd.store_upto(at(OUTPUT), lanes, *sum));
    }
}
