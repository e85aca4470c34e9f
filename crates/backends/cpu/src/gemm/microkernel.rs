//! The GEMM microkernel: the innermost loop of every matmul, convolution and attention. It keeps a
//! tile of up to MR x NR sums in registers.
//!
//! The left operand is read in place, one word at a time, through a pointer for each row. The right
//! operand is a packed panel. A word is an `f32`, or several narrower elements
//! ([`DotType`](crate::DotType)). Each sum runs through K in order, so blocking never changes a
//! result.

use std::ops::Range;

use crate::epilogue::{PostOp, apply_post_op};
use crate::loop_nest::{Pointers, Space};
use crate::simd::{CACHE_LINE, Dot, Simd, prefetch_l1, prefetch_l2};
use crate::{MAX_OPERANDS, Split};

/// The rows of a tile. With four vectors across, six rows take 24 of the 32 registers of AVX-512
/// and NEON; with two, 12 of AVX2's 16.
pub(crate) const MR: usize = 6;

/// Indices of operands.
pub(crate) const OUTPUT: usize = 0;
pub(crate) const LEFT: usize = 1;

/// A range of K that is contiguous in the left operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KRun {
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
                    offset += rows.inner.strides[operand];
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
    /// `row` must be below `count`, and the table must list `operand`.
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

/// One K-block of a panel of the right operand, with what to do to the sums.
pub(crate) struct Panel<'a> {
    pub dot: Dot,
    pub runs: &'a [KRun],
    /// The right operand. Its rows may be read to the end of their last vector.
    pub right: *const f32,
    /// Floats between the rows of `right`.
    pub right_stride: usize,
    pub columns: usize,
    /// Whether the sums start from the output rather than from zero.
    pub accumulates: bool,
    pub post_ops: &'a [PostOp],
    /// Operands whose part of the tile is prefetched: one as each run begins, since a core drops
    /// the prefetches of a longer burst.
    pub prefetched: &'a [usize],
    /// The floats to prefetch in each row of those operands.
    pub prefetched_len: usize,
}

/// Memory that is prefetched into L2, a little in each iteration of the K loop.
#[derive(Clone, Copy)]
pub(crate) struct PrefetchStream {
    pub next: *const u8,
    /// At most half a row of the widest panel.
    pub bytes_per_k: usize,
}

impl PrefetchStream {
    /// Prefetches nothing new: it stays on one valid cache line.
    pub const IDLE: Self = Self {
        next: &0,
        bytes_per_k: 0,
    };
}

/// Multiplies rows by a panel, a tile at a time.
///
/// # Safety
/// For each row, the left operand must hold the runs, and the output and the post-ops' operands
/// `panel.columns` floats. The panel must hold a row for each element of the runs, and be no wider
/// than the tile. The CPU must have its `dot`.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd>(
    simd: S,
    rows: Rows,
    panel: &Panel,
    mut stream: PrefetchStream,
) {
    // Tiles of nearly equal height, since a very low one would be bound by the latency of its sums.
    let Split { parts, short, long } = Split::at_most(rows.count, MR);
    let taller_end = long * (short + 1);
    for (height, span) in [
        (short + 1, 0..taller_end),
        (short, taller_end..long + parts * short),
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
                        #[inline(always)]
                        || unsafe {
                            tiles::<S, $rows, $vectors>(simd, rows, span, panel, &mut stream)
                        },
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

/// Computes the rows `span` in tiles of `ROWS` by `VECTORS`.
#[inline(always)]
unsafe fn tiles<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    rows: Rows,
    span: Range<usize>,
    panel: &Panel,
    stream: &mut PrefetchStream,
) {
    let last_lanes = panel.columns - (VECTORS - 1) * S::LANES;
    let mut prefetch = *stream;
    for first in span.step_by(ROWS) {
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];

        /// Visits each sum of the tile, in the two forms that [`apply_post_op`] asks for.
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
            if panel.accumulates {
                for_each_sum!(OUTPUT, |sum, at, lanes| *sum = simd.load_upto(at, lanes));
            }

            macro_rules! k_loop_for {
                ($($dot:ident),*) => {
                    match panel.dot {
                        $(Dot::$dot if S::DOTS.contains(&Dot::$dot) => {
                            k_loop(simd, Dot::$dot, &mut sums, rows, first, panel, &mut prefetch)
                        })*
                        _ => unreachable!("the instruction set lacks this dot product"),
                    }
                };
            }
            k_loop_for!(F32, I16, I16Vnni, U8I8, I8, I8mm, Bf16);

            for post_op in panel.post_ops {
                apply_post_op!(simd, *post_op, for_each_sum);
            }
            for_each_sum!(OUTPUT, |sum, at, lanes| simd.store_upto(at, lanes, *sum));
        }
    }
    *stream = prefetch;
}

/// The K loop of the tile whose first row is `first`. `dot` should be a constant.
#[inline(always)]
unsafe fn k_loop<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    dot: Dot,
    sums: &mut [[S::F32; VECTORS]; ROWS],
    rows: Rows,
    first: usize,
    panel: &Panel,
    prefetch: &mut PrefetchStream,
) {
    // SAFETY: all accesses are to the runs and the panel that the caller of `multiply` vouches for.
    unsafe {
        // The rows of the next tile are prefetched round-robin, at the current K.
        let mut left = [std::ptr::null::<f32>(); ROWS];
        let mut next_rows = [rows.start(LEFT, first).cast_const(); 8];
        for (row, (left, next_rows)) in left.iter_mut().zip(&mut next_rows).enumerate() {
            *left = rows.start(LEFT, first + row);
            *next_rows = rows.start(LEFT, (first + ROWS + row).min(rows.count - 1));
        }
        // Unrolled, since a core has few issue slots to spare beside the arithmetic, and fewer
        // still with SMT.
        const UNROLL: usize = 2;
        let mut right = panel.right;
        swap_i8mm_order(simd, dot, sums);
        for (index, run) in panel.runs.iter().enumerate() {
            if let Some(&operand) = panel.prefetched.get(index) {
                for column in (0..panel.prefetched_len).step_by(CACHE_LINE / 4) {
                    for row in first..first + ROWS {
                        prefetch_l1(rows.start(operand, row).wrapping_add(column).cast());
                    }
                }
            }
            let mut k = run.start;
            let end = k + (run.len - run.len % UNROLL) as isize;
            while k != end {
                // A single row reads weights as fast as they come; prefetches would only compete
                // with it.
                if ROWS > 1 {
                    let next_row = next_rows[k as usize / UNROLL % next_rows.len()];
                    prefetch_l2(next_row.wrapping_offset(k).cast());
                    prefetch_l2(prefetch.next);
                    if VECTORS > 2 && prefetch.bytes_per_k * UNROLL > CACHE_LINE {
                        for part in 1..4 {
                            let offset = part * (prefetch.bytes_per_k / 2);
                            prefetch_l2(prefetch.next.wrapping_add(offset));
                        }
                    }
                    prefetch.next = prefetch.next.wrapping_add(prefetch.bytes_per_k * UNROLL);
                }
                if dot == Dot::I8mm {
                    accumulate_i8mm(
                        simd,
                        sums,
                        &left,
                        k,
                        &[right, right.wrapping_add(panel.right_stride)],
                    );
                    k += UNROLL as isize;
                    right = right.wrapping_add(UNROLL * panel.right_stride);
                    continue;
                }
                for _ in 0..UNROLL {
                    accumulate(simd, dot, sums, &left, k, right);
                    k += 1;
                    right = right.wrapping_add(panel.right_stride);
                }
            }
            if !run.len.is_multiple_of(UNROLL) {
                match dot {
                    Dot::I8mm => accumulate_i8mm(simd, sums, &left, k, &[right]),
                    _ => accumulate(simd, dot, sums, &left, k, right),
                }
                right = right.wrapping_add(panel.right_stride);
            }
        }
        swap_i8mm_order(simd, dot, sums);
    }
}

/// Converts each pair of rows of sums to the 2x2 layout of [`Dot::I8mm`], or back.
#[inline(always)]
fn swap_i8mm_order<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    dot: Dot,
    sums: &mut [[S::F32; VECTORS]; ROWS],
) {
    if dot != Dot::I8mm {
        return;
    }
    for [upper, lower] in sums.as_chunks_mut().0 {
        for vector in 0..VECTORS {
            [upper[vector], lower[vector]] = simd.interleave_pairs(upper[vector], lower[vector]);
        }
    }
}

/// Adds one or two words of K with [`Dot::I8mm`]; `right` has a row of the panel for each. An odd
/// last row of the tile uses [`Dot::U8I8`].
#[inline(always)]
unsafe fn accumulate_i8mm<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::F32; VECTORS]; ROWS],
    left: &[*const f32; ROWS],
    k: isize,
    right: &[*const f32],
) {
    let zero = simd.splat(0.0);
    let (pairs, odd) = sums.as_chunks_mut::<2>();
    // SAFETY: these are rows of the panel, the run has a word for each from `k` on, and the CPU
    // has both instructions.
    unsafe {
        let mut blocks = [zero; MR / 2];
        for (block, [upper, lower]) in blocks.iter_mut().zip(left.as_chunks().0) {
            let upper = simd.load_first(upper.offset(k), right.len(), zero);
            let lower = simd.load_first(lower.offset(k), right.len(), zero);
            *block = simd.interleave_pairs(upper, lower)[0];
        }
        for vector in 0..VECTORS {
            let mut right_vectors = [zero; 2];
            for (step, row) in right.iter().enumerate() {
                right_vectors[step] = simd.load(row.add(vector * S::LANES));
                for sums in odd.iter_mut() {
                    let word = simd.splat(left[ROWS - 1].offset(k).add(step).read_unaligned());
                    sums[vector] = simd.dot(Dot::U8I8, sums[vector], word, right_vectors[step]);
                }
            }
            let columns = simd.interleave(right_vectors[0], right_vectors[1]);
            for (halves, block) in pairs.iter_mut().zip(blocks) {
                for (sums, columns) in halves.iter_mut().zip(columns) {
                    sums[vector] = simd.dot(Dot::I8mm, sums[vector], block, columns);
                }
            }
        }
    }
}

/// Adds one word of K: a rank-1 update of the tile.
#[inline(always)]
unsafe fn accumulate<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    dot: Dot,
    sums: &mut [[S::F32; VECTORS]; ROWS],
    left: &[*const f32; ROWS],
    k: isize,
    right: *const f32,
) {
    // SAFETY: `right` is a row of the panel, `k` lies within the run, and the CPU has `dot`.
    unsafe {
        let mut right_vectors = [simd.splat(0.0); VECTORS];
        for (vector, right_vector) in right_vectors.iter_mut().enumerate() {
            *right_vector = simd.load(right.add(vector * S::LANES));
        }
        for (left, sums) in left.iter().zip(sums) {
            let word = simd.splat(left.offset(k).read_unaligned());
            for (sum, right_vector) in sums.iter_mut().zip(right_vectors) {
                *sum = simd.dot(dot, *sum, word, right_vector);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Portable;

    /// AVX-512's tile, on any CPU. The integration tests cover only this CPU's instruction sets.
    #[test]
    fn wide_tiles_multiply_every_height_and_width() {
        const K: usize = 3;
        let mut left: Vec<f32> = (0..13 * K).map(|at| at as f32).collect();
        let right: Vec<f32> = (0..K * 64).map(|at| (at % 7) as f32).collect();
        for (rows, columns) in
            (0..=13).flat_map(|rows| [1, 16, 17, 40, 63, 64].map(|columns| (rows, columns)))
        {
            let mut output = vec![0.0_f32; rows * columns];
            let mut origin = Pointers::NULL;
            let mut table = RowTable([[0; 13]; 2]);
            for (operand, start, stride) in [
                (OUTPUT, output.as_mut_ptr(), columns),
                (LEFT, left.as_mut_ptr(), K),
            ] {
                origin.0[operand] = start.cast();
                table.0[operand] = std::array::from_fn(|row| (row * stride * 4) as isize);
            }
            let runs = &[KRun { start: 0, len: K }];
            let post_ops = &[PostOp::Scale(2.0)];
            let panel = Panel {
                dot: Dot::F32,
                runs,
                right: right.as_ptr(),
                right_stride: 64,
                columns,
                accumulates: false,
                post_ops,
                prefetched: &[],
                prefetched_len: 0,
            };
            // SAFETY: the vectors above have these rows, columns and K.
            unsafe {
                multiply(
                    Portable::<16, 4>,
                    table.rows(&origin, rows),
                    &panel,
                    PrefetchStream::IDLE,
                )
            };
            let sum = |at: usize| {
                (0..K)
                    .map(|k| 2.0 * left[at / columns * K + k] * right[k * 64 + at % columns])
                    .sum()
            };
            assert_eq!(output, (0..rows * columns).map(sum).collect::<Vec<f32>>());
        }
    }
}
