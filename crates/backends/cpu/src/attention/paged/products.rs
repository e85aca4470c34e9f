//! The two matmuls of attention for one block: queries by keys, and weights by values.
//!
//! Keys and values are read as a stream of words, with a key or a column of values in each lane.
//! Few rows multiply that stream as it comes from the cache. For more rows it is packed first, and
//! read again for each tile. Either way every sum is made by [`Tile`], term by term from the first,
//! so it does not depend on the number of rows.

use std::marker::PhantomData;

use super::KEY_BLOCK;
use super::block::{Block, Prefetcher, RUN, Rows};
use super::format::Format;
use crate::simd::{CACHE_LINE, Simd, prefetch_l2};

/// The most rows that multiply the cache in place. Their sums fit the registers beside the keys
/// that are being transposed.
pub(super) const MAX_IN_PLACE_ROWS: usize = 4;
/// The rows of a tile on packed words. The last tile is padded to an even number.
pub(super) const TILE_ROWS: usize = 6;

/// A matrix of words with contiguous rows.
#[derive(Clone, Copy)]
pub(super) struct Words {
    pub start: *mut f32,
    /// Words between rows.
    pub stride: usize,
}

impl Words {
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start
            .wrapping_add(row.wrapping_mul(self.stride))
            .wrapping_add(column)
    }

    #[inline(always)]
    pub fn starting_at(self, row: usize, column: usize) -> Self {
        Self {
            start: self.at(row, column),
            ..self
        }
    }
}

/// Takes the right operand of a matmul, `N` vectors of words for each step along the sums.
trait Sink<S: Simd, const N: usize> {
    /// Whether the stream should prefetch. Packing is over too soon to hide the wait for memory.
    const PREFETCHES: bool;

    /// # Safety
    /// The sink's memory must have a place for `step`.
    unsafe fn take(&mut self, simd: S, step: usize, words: [S::F32; N]);

    #[inline(always)]
    fn prefetch(&self, start: *const u8, bytes: usize) {
        if Self::PREFETCHES {
            for line in 0..bytes.div_ceil(CACHE_LINE) {
                prefetch_l2(start.wrapping_add(line * CACHE_LINE));
            }
        }
    }
}

/// The sums of `ROWS` rows with `N` vectors of columns, in registers.
struct Tile<S: Simd, F, const ROWS: usize, const N: usize> {
    left: Words,
    sums: [[S::F32; N]; ROWS],
    format: PhantomData<F>,
}

impl<S: Simd, F: Format, const ROWS: usize, const N: usize> Tile<S, F, ROWS, N> {
    #[inline(always)]
    fn new(simd: S, left: Words) -> Self {
        Self {
            left,
            sums: [[simd.splat(0.0); N]; ROWS],
            format: PhantomData,
        }
    }

    /// # Safety
    /// `output` must have room for the tile.
    #[inline(always)]
    unsafe fn store(self, simd: S, output: Words) {
        for row in 0..ROWS {
            for vector in 0..N {
                // SAFETY: the vector is within the tile.
                unsafe { simd.store(output.at(row, vector * S::LANES), self.sums[row][vector]) };
            }
        }
    }
}

impl<S: Simd, F: Format, const ROWS: usize, const N: usize> Sink<S, N> for Tile<S, F, ROWS, N> {
    const PREFETCHES: bool = true;

    #[inline(always)]
    unsafe fn take(&mut self, simd: S, step: usize, words: [S::F32; N]) {
        for (row, sums) in self.sums.iter_mut().enumerate() {
            // SAFETY: the left operand has this step, and the job chose a format that the CPU has.
            unsafe {
                let left = simd.splat(self.left.at(row, step).read());
                for vector in 0..N {
                    sums[vector] = simd.dot(F::DOT, sums[vector], left, words[vector]);
                }
            }
        }
    }
}

/// A packed panel has a row for each step.
impl<S: Simd, const N: usize> Sink<S, N> for Words {
    const PREFETCHES: bool = false;

    #[inline(always)]
    unsafe fn take(&mut self, simd: S, step: usize, words: [S::F32; N]) {
        for (vector, &words) in words.iter().enumerate() {
            // SAFETY: the panel has this step.
            unsafe { simd.store(self.at(step, vector * S::LANES), words) };
        }
    }
}

/// The keys or the values of a block, and those of the next one. Pages lie anywhere, so no hardware
/// prefetcher finds them: reading a part of this block prefetches as much of the next.
#[derive(Clone, Copy)]
pub(super) struct Stream<'a> {
    pub rows: &'a Rows,
    pub ahead: &'a Rows,
    /// The number of tokens.
    pub count: usize,
}

impl Stream<'_> {
    /// Gives `sink` the `N` vectors of keys from `first` on, transposed.
    ///
    /// # Safety
    /// The block must not be empty, and the sink have a step for each word of a key.
    #[inline(always)]
    unsafe fn keys<S: Simd, F: Format, const N: usize>(
        self,
        simd: S,
        first: usize,
        sink: &mut impl Sink<S, N>,
    ) {
        /// The bytes of each key that are transposed at once.
        const PIECE: usize = 16;
        let row_bytes = self.rows.len * F::BYTES;
        let mut from = [std::ptr::null(); N];
        let mut ahead = [std::ptr::null(); N];
        for vector in 0..N {
            from[vector] = self.rows.row(first + vector * S::LANES);
            ahead[vector] = self.ahead.row(first + vector * S::LANES);
        }
        let zero = simd.splat(0.0);
        for piece in 0..row_bytes / PIECE {
            let mut stored = [[zero; 4]; N];
            for vector in 0..N {
                sink.prefetch(ahead[vector], PIECE * S::LANES);
                // SAFETY: a vector of keys is within one run, and the piece within their rows.
                stored[vector] = unsafe { simd.load_transposed(from[vector], self.rows.stride) };
                from[vector] = from[vector].wrapping_add(PIECE);
                ahead[vector] = ahead[vector].wrapping_add(PIECE * S::LANES);
            }
            // Spelled out, since the compiler would keep a loop and `stored` in memory.
            macro_rules! take {
                ($($quarter:literal)*) => {$(
                    for index in 0..F::WIDENING {
                        let mut words = [zero; N];
                        for vector in 0..N {
                            words[vector] = F::key_word(simd, stored[vector][$quarter], index);
                        }
                        let step = (4 * piece + $quarter) * F::WIDENING + index;
                        // SAFETY: the step is a word of the keys.
                        unsafe { sink.take(simd, step, words) };
                    }
                )*};
            }
            take!(0 1 2 3);
        }
        if F::IS_QUANTIZED {
            // The scales make the rows longer by this much.
            for ahead in ahead {
                sink.prefetch(ahead, CACHE_LINE);
            }
        }
    }

    /// Gives `sink` the `N` vectors of columns of the values from `column` on.
    ///
    /// # Safety
    /// The rows must have these columns, and the sink a step for each word of tokens.
    #[inline(always)]
    unsafe fn values<S: Simd, F: Format, const N: usize>(
        self,
        simd: S,
        column: usize,
        sink: &mut impl Sink<S, N>,
    ) {
        let vector_bytes = S::LANES * F::BYTES;
        let step_bytes = F::TERMS * N * vector_bytes;
        let stride = self.rows.stride;
        for first in (0..self.count).step_by(RUN) {
            let count = RUN.min(self.count - first);
            let mut from = self.rows.row(first).wrapping_add(column * F::BYTES);
            // Each range of columns prefetches its share of the run, from front to back.
            let mut ahead = self.ahead.row(first).wrapping_add(RUN * column * F::BYTES);
            for step in 0..count.div_ceil(F::TERMS) {
                sink.prefetch(ahead, step_bytes);
                // An odd token is paired with itself, since what follows it may be NaN.
                let is_paired = 2 * step + 1 < count;
                let second = from.wrapping_offset(if is_paired { stride } else { 0 });
                let mut words = [simd.splat(0.0); N];
                // SAFETY: both tokens are in the block, and have these columns.
                unsafe {
                    for (vector, words) in words.iter_mut().enumerate() {
                        let at = vector * vector_bytes;
                        *words =
                            F::value_word(simd, from.wrapping_add(at), second.wrapping_add(at));
                    }
                    sink.take(simd, first / F::TERMS + step, words);
                }
                from = from.wrapping_offset(stride.wrapping_mul(F::TERMS as isize));
                ahead = ahead.wrapping_add(step_bytes);
            }
            if F::IS_QUANTIZED {
                sink.prefetch(ahead, CACHE_LINE);
            }
        }
    }
}

/// Evaluates `$body` with `$N` as the vectors of keys that are transposed at once.
macro_rules! with_key_vectors {
    ($S:ty, |$N:ident| $body:expr) => {
        if const { <$S>::TILE_VECTORS == 4 } {
            const $N: usize = 2;
            $body
        } else {
            const $N: usize = 1;
            $body
        }
    };
}

/// Covers `$columns` with panels: as wide as the registers allow, and then single vectors.
/// Evaluates `$body` with the first `$column` of each, and `$N` as its vectors.
macro_rules! for_each_panel {
    ($S:ty, $columns:expr, |$column:ident, $N:ident| $body:expr) => {{
        let width = <$S>::LANES * <$S>::TILE_VECTORS;
        let whole = $columns - $columns % width;
        for $column in (0..whole).step_by(width) {
            if const { <$S>::TILE_VECTORS == 4 } {
                const $N: usize = 4;
                $body
            } else {
                const $N: usize = 2;
                $body
            }
        }
        for $column in (whole..$columns).step_by(<$S>::LANES) {
            const $N: usize = 1;
            $body
        }
    }};
}

/// Evaluates `$body` in a function of its own, with `$ROWS` as the least of the `$choices` that is
/// at least `$rows`.
macro_rules! with_rows {
    ($simd:expr, $rows:expr, [$($choice:literal),*], |$ROWS:ident| $body:expr) => {
        match $rows {
            $(rows if rows <= $choice => $simd.vectorize(
                #[inline(always)]
                || {
                    const $ROWS: usize = $choice;
                    $body
                },
            ),)*
            _ => unreachable!("no tile has so many rows"),
        }
    };
}

/// Multiplies a few `rows` of `queries` by `keys`. The scores past the last key may be anything.
///
/// # Safety
/// The rows must hold the words of a query, and those of `scores` have room for a block.
#[inline(always)]
pub(super) unsafe fn multiply_keys<S: Simd, F: Format>(
    simd: S,
    scores: Words,
    queries: Words,
    rows: usize,
    keys: Stream,
) {
    with_rows!(simd, rows, [1, 2, 3, 4], |ROWS| {
        with_key_vectors!(S, |N| {
            for first in (0..keys.count).step_by(N * S::LANES) {
                let mut tile = Tile::<S, F, ROWS, N>::new(simd, queries);
                // SAFETY: a block is whole tiles.
                unsafe {
                    keys.keys::<S, F, N>(simd, first, &mut tile);
                    tile.store(simd, scores.starting_at(0, first));
                }
            }
        })
    });
}

/// Multiplies a few `rows` of `weights` by `values`.
///
/// # Safety
/// The rows must hold a weight for each token, and those of `output` have room for a value.
#[inline(always)]
pub(super) unsafe fn multiply_values<S: Simd, F: Format>(
    simd: S,
    output: Words,
    weights: Words,
    rows: usize,
    values: Stream,
) {
    with_rows!(simd, rows, [1, 2, 3, 4], |ROWS| {
        for_each_panel!(S, values.rows.len, |column, N| {
            let mut tile = Tile::<S, F, ROWS, N>::new(simd, weights);
            // SAFETY: the panel is within the values.
            unsafe {
                values.values::<S, F, N>(simd, column, &mut tile);
                tile.store(simd, output.starting_at(0, column));
            }
        })
    });
}

/// The right operand of a matmul, in the panels of [`for_each_panel`].
#[derive(Clone, Copy)]
pub(super) struct Packed {
    start: *mut f32,
    /// The steps that each panel has room for.
    capacity: usize,
}

impl Packed {
    /// The panel of `width` that starts at `column`.
    #[inline(always)]
    fn panel(self, column: usize, width: usize) -> Words {
        Words {
            start: self.start.wrapping_add(column * self.capacity),
            stride: width,
        }
    }

    /// Packs `keys` in whole panels.
    ///
    /// # Safety
    /// `start` must have room for a block of keys as `f32`.
    #[inline(always)]
    pub unsafe fn keys<S: Simd, F: Format>(simd: S, start: *mut f32, keys: Stream) -> Self {
        let capacity = keys.rows.len / F::TERMS;
        let packed = Self { start, capacity };
        let width = S::LANES * S::TILE_VECTORS;
        with_key_vectors!(S, |N| {
            for first in (0..keys.count).step_by(N * S::LANES) {
                let within = first % width;
                let mut panel = packed.panel(first - within, width).starting_at(0, within);
                // SAFETY: a block is whole panels.
                unsafe { keys.keys::<S, F, N>(simd, first, &mut panel) };
            }
        });
        packed
    }

    /// Packs `values`.
    ///
    /// # Safety
    /// `start` must have room for a block of values as `f32`.
    #[inline(always)]
    pub unsafe fn values<S: Simd, F: Format>(simd: S, start: *mut f32, values: Stream) -> Self {
        let capacity = KEY_BLOCK / F::TERMS;
        let packed = Self { start, capacity };
        for_each_panel!(S, values.rows.len, |column, N| {
            let mut panel = packed.panel(column, N * S::LANES);
            // SAFETY: the panel is within the values.
            unsafe { values.values::<S, F, N>(simd, column, &mut panel) };
        });
        packed
    }

    /// About how many steps of tiles it takes so many `rows` to go through `block`.
    #[inline(always)]
    pub fn tile_steps<S: Simd, F: Format>(rows: usize, block: &Block) -> usize {
        let words = block.len * (block.keys.len + block.values.len) / F::TERMS;
        rows.div_ceil(TILE_ROWS) * words / (S::LANES * S::TILE_VECTORS)
    }

    /// Multiplies `rows` of `left`, with so many `steps`, by the first `columns` of this.
    ///
    /// # Safety
    /// `left` and `output` must have room for those, and for an even number of rows. Unless
    /// `columns` is all that were packed, it must be whole panels.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd, F: Format>(
        self,
        simd: S,
        output: Words,
        left: Words,
        [rows, columns, steps]: [usize; 3],
        ahead: &mut Prefetcher,
    ) {
        for_each_panel!(S, columns, |column, N| {
            let panel = self.panel(column, N * S::LANES);
            for first in (0..rows).step_by(TILE_ROWS) {
                let output = output.starting_at(first, column);
                let left = left.starting_at(first, 0);
                with_rows!(simd, TILE_ROWS.min(rows - first), [2, 4, 6], |ROWS| {
                    // SAFETY: the tile is within the operands.
                    unsafe {
                        multiply_panel::<S, F, ROWS, N>(simd, output, left, panel, steps, ahead)
                    }
                });
            }
        });
    }
}

/// # Safety
/// The operands must have room for one tile of so many `steps`.
#[inline(always)]
unsafe fn multiply_panel<S: Simd, F: Format, const ROWS: usize, const N: usize>(
    simd: S,
    output: Words,
    left: Words,
    panel: Words,
    steps: usize,
    ahead: &mut Prefetcher,
) {
    let mut tile = Tile::<S, F, ROWS, N>::new(simd, left);
    // SAFETY: the caller vouches for the steps.
    unsafe {
        let mut end = 0;
        while end < steps {
            ahead.prefetch_share();
            let first = end;
            end = steps.min(first + ahead.interval);
            for step in first..end {
                let mut words = [simd.splat(0.0); N];
                for (vector, words) in words.iter_mut().enumerate() {
                    *words = simd.load(panel.at(step, vector * S::LANES));
                }
                tile.take(simd, step, words);
            }
        }
        tile.store(simd, output);
    }
}
