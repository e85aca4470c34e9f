//! The register tile: the innermost loop of every matrix product, convolution and attention.
//!
//! The left operand is read where it lies, one word at a time, through a pointer for each row. The
//! right one is a packed panel. A word is an `f32`, or several narrower [`Factors`](crate::Factors)
//! that take its place. Each sum runs through the depth in order, so blocking never changes a
//! result.

use std::ops::Range;

use crate::Split;
use crate::epilogue::{Stage, with_stage};
use crate::simd::{Dot, LINE, Simd, prefetch_far, prefetch_near};
use crate::space::{MAX_OPERANDS, Pointers, Space};

/// With four vectors across, six rows take 24 of the 32 registers of AVX-512 and NEON; with two, 12
/// of AVX2's 16.
pub(crate) const TILE_ROWS: usize = 6;

/// The operand that a tile writes, and the one that it multiplies.
pub(crate) const OUTPUT: usize = 0;
pub(crate) const LEFT: usize = 1;

/// A contiguous stretch of the depth in the left operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    /// Words from the start of a row.
    pub start: isize,
    pub len: usize,
}

/// For each operand, where each of up to `N` rows starts, in bytes. Rows need not be evenly spaced.
pub(crate) struct RowTable<const N: usize, const OPERANDS: usize>(pub [[isize; N]; OPERANDS]);

impl<const N: usize, const OPERANDS: usize> RowTable<N, OPERANDS> {
    /// Lists `points` of `rows` for the first `operands` operands.
    #[inline(always)]
    pub fn fill(&mut self, rows: &Space, points: Range<usize>, operands: usize) {
        let mut done = 0;
        for (at, len) in rows.runs(Pointers::NULL, points) {
            for (operand, offsets) in self.0[..operands].iter_mut().enumerate() {
                let mut offset = at.0[operand] as isize;
                for entry in &mut offsets[done..done + len] {
                    *entry = offset;
                    offset = offset + rows.inner.strides[operand];
                }
            }
            done += len;
        }
    }

    /// The first `count` rows, with their offsets counted from `origin`.
    #[inline(always)]
    pub fn rows<'a>(&'a self, origin: &'a Pointers, count: usize) -> Rows<'a> {
        assert!(count <= N);
        Rows {
            origin,
            offsets: self.0.as_flattened(),
            capacity: N,
            count,
        }
    }
}

/// Rows of a [`RowTable`].
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    origin: &'a Pointers,
    offsets: &'a [isize],
    capacity: usize,
    pub count: usize,
}

impl Rows<'_> {
    /// # Safety
    /// The row must be one of these, and the operand one of the table's.
    #[inline(always)]
    pub unsafe fn start(&self, operand: usize, row: usize) -> *mut f32 {
        let operand = operand % MAX_OPERANDS;
        // SAFETY: the table has `capacity` entries for each operand, and no fewer than there are
        // rows.
        self.origin.f32(operand).wrapping_byte_offset(unsafe {
            *self.offsets.get_unchecked(operand * self.capacity + row)
        })
    }
}

/// What rows are multiplied by.
pub(crate) struct Panel<'a> {
    pub dot: Dot,
    pub runs: &'a [Run],
    /// The right operand. Its rows may be read to the end of their last vector.
    pub right: *const f32,
    /// Floats between the rows of `right`.
    pub width: usize,
    pub columns: usize,
    /// Whether the sums start from the output rather than from zero.
    pub resumes: bool,
    pub stages: &'a [Stage],
    /// Operands whose rows of the tile are fetched: one as each run begins, since a core drops the
    /// prefetches of a longer burst.
    pub fetched: &'a [usize],
    /// The floats to fetch of each such row.
    pub fetched_len: usize,
}

/// Memory that is fetched into the second cache, a little at each step through the depth.
#[derive(Clone, Copy)]
pub(crate) struct Stream {
    pub next: *const u8,
    /// Bytes for each step, at most half a row of the widest panel.
    pub step: usize,
}

impl Stream {
    /// Stays on one line of the program's own.
    pub const IDLE: Self = Self { next: &0, step: 0 };
}

/// Multiplies rows by a panel, a tile at a time.
///
/// # Safety
/// For each row, the left operand must hold the runs, and the output and the stages' operands
/// `panel.columns` floats. The panel must hold a row for each element of the runs, and be no wider
/// than the tile. The CPU must have its `dot`.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd>(simd: S, rows: Rows, panel: &Panel, mut stream: Stream) {
    // Tiles of nearly equal height, since a very low one would wait for its own sums.
    let Split { parts, short, long } = Split::at_most(rows.count, TILE_ROWS);
    for (height, span) in [
        (short + 1, 0..long * (short + 1)),
        (short, long * (short + 1)..long + parts * short),
    ] {
        macro_rules! choose {
            ([$($rows:literal)*], $vectors:tt) => {
                match height {
                    $($rows => choose!($rows, $vectors),)*
                    _ => unreachable!("more rows than a tile has"),
                }
            };
            ($rows:literal, [$($vectors:literal)*]) => {
                match panel.columns.div_ceil(S::LANES) {
                    $($vectors if const { $vectors <= S::TILE_VECTORS } => simd.vectorize(
                        // SAFETY: the tiles have the rows and columns that the caller vouches for.
                        #[inline(always)] || unsafe { tiles::<S, $rows, $vectors>(simd, rows, span, panel, &mut stream) },
                    ),)*
                    _ => unreachable!("more columns than a tile has"),
                }
            };
        }
        if !span.is_empty() {
            choose!([1 2 3 4 5 6], [1 2 3 4]);
        }
    }
}

#[inline(always)]
unsafe fn tiles<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    rows: Rows,
    span: Range<usize>,
    panel: &Panel,
    stream: &mut Stream,
) {
    let last_lanes = panel.columns - (VECTORS - 1) * S::LANES;
    let mut ahead = *stream;
    for first in span.step_by(ROWS) {
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];

        /// See [`with_stage`].
        macro_rules! for_each_sum {
            ($operand:expr, row: |$sum:ident, $at:ident| $body:expr) => {
                for (row, sums) in sums.iter_mut().enumerate() {
                    let $at = rows.start($operand, first + row);
                    for $sum in sums {
                        $body;
                    }
                }
            };
            ($operand:expr, |$sum:ident, $at:ident, $lanes:ident| $body:expr) => {
                for (row, sums) in sums.iter_mut().enumerate() {
                    let start = rows.start($operand, first + row);
                    for (vector, $sum) in sums.iter_mut().enumerate() {
                        let $at = start.wrapping_add(vector * S::LANES);
                        let $lanes = if vector + 1 < VECTORS {
                            S::LANES
                        } else {
                            last_lanes
                        };
                        $body;
                    }
                }
            };
        }

        // SAFETY: all accesses are to the runs, the columns and the panel that the caller of
        // `multiply` vouches for.
        unsafe {
            if panel.resumes {
                for_each_sum!(OUTPUT, |sum, at, lanes| *sum = simd.load_upto(at, lanes));
            }

            macro_rules! sweep_by {
                ($($dot:ident),*) => {
                    match panel.dot {
                        $(Dot::$dot if S::DOTS.contains(&Dot::$dot) => {
                            sweep(simd, Dot::$dot, &mut sums, rows, first, panel, &mut ahead)
                        })*
                        _ => unreachable!("the instruction set lacks this product"),
                    }
                };
            }
            sweep_by!(
                Floats,
                Pairs,
                FusedPairs,
                Quads,
                SignedQuads,
                Blocks,
                BrainPairs
            );

            for stage in panel.stages {
                with_stage!(simd, *stage, for_each_sum);
            }
            for_each_sum!(OUTPUT, |sum, at, lanes| simd.store_upto(at, lanes, *sum));
        }
    }
    *stream = ahead;
}

/// Takes the tile whose first row is `first` through the depth. `dot` should be a constant.
#[inline(always)]
unsafe fn sweep<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    dot: Dot,
    sums: &mut [[S::F32; VECTORS]; ROWS],
    rows: Rows,
    first: usize,
    panel: &Panel,
    ahead: &mut Stream,
) {
    // SAFETY: all accesses are to the runs and the panel that the caller of `multiply` vouches for.
    unsafe {
        // The rows of the next tile are fetched in turns, at the same place in the depth.
        let mut left = [std::ptr::null::<f32>(); ROWS];
        let mut coming = [rows.start(LEFT, first).cast_const(); 8];
        for (row, (left, coming)) in left.iter_mut().zip(&mut coming).enumerate() {
            *left = rows.start(LEFT, first + row);
            *coming = rows.start(LEFT, (first + ROWS + row).min(rows.count - 1));
        }
        // A core has few slots to spare beside the arithmetic, and fewer still if it runs a second
        // thread.
        const STRIDE: usize = 2;
        let mut right = panel.right;
        swap_blocks(simd, dot, sums);
        for (index, run) in panel.runs.iter().enumerate() {
            if let Some(&operand) = panel.fetched.get(index) {
                for column in (0..panel.fetched_len).step_by(LINE / 4) {
                    (first..first + ROWS).for_each(|row| {
                        prefetch_near(rows.start(operand, row).wrapping_add(column).cast())
                    });
                }
            }
            let mut depth = run.start;
            let end = depth + (run.len - run.len % STRIDE) as isize;
            while depth != end {
                // A single row reads weights as fast as they come; prefetches would only compete
                // with it.
                if ROWS > 1 {
                    prefetch_far(
                        coming[depth as usize / STRIDE % coming.len()]
                            .wrapping_offset(depth)
                            .cast(),
                    );
                    prefetch_far(ahead.next);
                    if VECTORS > 2 && ahead.step * STRIDE > LINE {
                        (1..4).for_each(|part| {
                            prefetch_far(ahead.next.wrapping_add(part * (ahead.step / 2)))
                        });
                    }
                    ahead.next = ahead.next.wrapping_add(ahead.step * STRIDE);
                }
                if dot == Dot::Blocks {
                    accumulate_blocks(
                        simd,
                        sums,
                        &left,
                        depth,
                        &[right, right.wrapping_add(panel.width)],
                    );
                    depth = depth + STRIDE as isize;
                    right = right.wrapping_add(STRIDE * panel.width);
                    continue;
                }
                for _ in 0..STRIDE {
                    accumulate(simd, dot, sums, &left, depth, right);
                    depth = depth + 1;
                    right = right.wrapping_add(panel.width);
                }
            }
            if !run.len.is_multiple_of(STRIDE) {
                match dot {
                    Dot::Blocks => accumulate_blocks(simd, sums, &left, depth, &[right]),
                    _ => accumulate(simd, dot, sums, &left, depth, right),
                }
                right = right.wrapping_add(panel.width);
            }
        }
        swap_blocks(simd, dot, sums);
    }
}

/// Changes each two rows of sums into the order of [`Dot::Blocks`], or back.
#[inline(always)]
fn swap_blocks<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    dot: Dot,
    sums: &mut [[S::F32; VECTORS]; ROWS],
) {
    for [upper, lower] in sums
        .as_chunks_mut()
        .0
        .iter_mut()
        .filter(|_| dot == Dot::Blocks)
    {
        for vector in 0..VECTORS {
            [upper[vector], lower[vector]] = simd.interleave_pairs(upper[vector], lower[vector]);
        }
    }
}

/// A step through the depth for each row of the panel in `right`, which are one or two.
#[inline(always)]
unsafe fn accumulate_blocks<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::F32; VECTORS]; ROWS],
    left: &[*const f32; ROWS],
    depth: isize,
    right: &[*const f32],
) {
    let zero = simd.splat(0.0);
    let (pairs, odd) = sums.as_chunks_mut::<2>();
    // SAFETY: these are rows of the panel, the run has a word for each from `depth` on, and the CPU
    // has both products.
    unsafe {
        let mut blocks = [zero; TILE_ROWS / 2];
        for (block, [upper, lower]) in blocks.iter_mut().zip(left.as_chunks().0) {
            let upper = simd.load_first(upper.offset(depth), right.len(), zero);
            *block = simd.interleave_pairs(
                upper,
                simd.load_first(lower.offset(depth), right.len(), zero),
            )[0];
        }
        for vector in 0..VECTORS {
            let mut factors = [zero; 2];
            for (step, row) in right.iter().enumerate() {
                factors[step] = simd.load(row.add(vector * S::LANES));
                for sums in odd.iter_mut() {
                    let word = simd.splat(left[ROWS - 1].offset(depth).add(step).read_unaligned());
                    sums[vector] = simd.dot(Dot::Quads, sums[vector], word, factors[step]);
                }
            }
            let columns = simd.interleave(factors[0], factors[1]);
            for (halves, block) in pairs.iter_mut().zip(blocks) {
                for (sums, columns) in halves.iter_mut().zip(columns) {
                    sums[vector] = simd.dot(Dot::Blocks, sums[vector], block, columns);
                }
            }
        }
    }
}

/// One step through the depth.
#[inline(always)]
unsafe fn accumulate<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    dot: Dot,
    sums: &mut [[S::F32; VECTORS]; ROWS],
    left: &[*const f32; ROWS],
    depth: isize,
    right: *const f32,
) {
    // SAFETY: `right` is a row of the panel, `depth` lies within the run, and the CPU has `dot`.
    unsafe {
        let mut factors = [simd.splat(0.0); VECTORS];
        for (vector, factor) in factors.iter_mut().enumerate() {
            *factor = simd.load(right.add(vector * S::LANES));
        }
        for (left, sums) in left.iter().zip(sums) {
            let word = simd.splat(left.offset(depth).read_unaligned());
            for (sum, factor) in sums.iter_mut().zip(factors) {
                *sum = simd.dot(dot, *sum, word, factor);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Portable;

    /// AVX-512's tile, on any CPU. The tests of the runtime cover the instruction sets that this
    /// one has.
    #[test]
    fn wide_tiles_multiply_every_height_and_width() {
        const DEPTH: usize = 3;
        let mut left: Vec<f32> = (0..13 * DEPTH).map(|at| at as f32).collect();
        let right: Vec<f32> = (0..DEPTH * 64).map(|at| (at % 7) as f32).collect();
        for (rows, columns) in
            (0..=13).flat_map(|rows| [1, 16, 17, 40, 63, 64].map(|columns| (rows, columns)))
        {
            let mut output = vec![0.0_f32; rows * columns];
            let mut origin = Pointers::NULL;
            let mut table = RowTable([[0; 13]; 2]);
            for (operand, start, stride) in [
                (OUTPUT, output.as_mut_ptr(), columns),
                (LEFT, left.as_mut_ptr(), DEPTH),
            ] {
                (origin.0[operand], table.0[operand]) = (
                    start.cast(),
                    std::array::from_fn(|row| (row * stride * 4) as isize),
                );
            }
            let runs = &[Run {
                start: 0,
                len: DEPTH,
            }];
            let stages = &[Stage::Scale(2.0)];
            let panel = Panel {
                dot: Dot::Floats,
                runs,
                right: right.as_ptr(),
                width: 64,
                columns,
                resumes: false,
                stages,
                fetched: &[],
                fetched_len: 0,
            };
            // SAFETY: the vectors above have these rows, columns and depth.
            unsafe {
                multiply(
                    Portable::<16, 4>,
                    table.rows(&origin, rows),
                    &panel,
                    Stream::IDLE,
                )
            };
            let sum = |at: usize| {
                (0..DEPTH)
                    .map(|k| 2.0 * left[at / columns * DEPTH + k] * right[k * 64 + at % columns])
                    .sum()
            };
            assert_eq!(output, (0..rows * columns).map(sum).collect::<Vec<f32>>());
        }
    }
}
