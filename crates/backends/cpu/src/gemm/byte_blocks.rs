//! The microkernel for block-quantized weights and activations: 8-bit dot products within a block,
//! and a sum of floats over the blocks.
//!
//! An *entry* is the 32 bits of codes that one column of a panel has for one or two words of K.
//! [`ByteBlocks`] describes both operands. The sums within a block are exact, and the blocks are
//! added in order, so every path gives the same bits.

use std::ops::Range;

use schwann_plan::ByteBlocks;

use super::RIGHT;
use super::blocking::KC;
use super::dequantizer::{GEMV_LOOKAHEAD, MAX_TILE_VECTORS};
use super::microkernel::{LEFT, MR, OUTPUT, Rows};
use crate::loop_nest::Pointers;
use crate::simd::{CACHE_LINE, Dot, Simd, Vector, has_dot, prefetch_l1, prefetch_l2};
use crate::{F32, Layout, Split};

/// The index of the operand with the scales. Any offsets are the next one.
const SCALES: usize = RIGHT + 1;
/// A tile keeps integer sums and float totals in registers. Up to this many rows it spans a panel,
/// and with more only [`NARROW`] vectors.
const WIDE_ROWS: usize = 3;
const NARROW: usize = 2;

type Tile<S, const ROWS: usize> = [[<S as Simd>::F32; MAX_TILE_VECTORS]; ROWS];

/// A right operand of [`ByteBlocks`], bound to the size of its GEMM.
pub(super) struct BlockPanels {
    format: ByteBlocks,
    has_offsets: bool,
    nr: usize,
    m: usize,
    /// The blocks along K.
    pub blocks: usize,
}

/// Some blocks of some columns of a panel.
#[derive(Clone, Copy)]
struct Strip {
    codes: *const u8,
    scales: *const u8,
    offsets: Option<*const u8>,
    first_block: usize,
    blocks: usize,
    first_column: usize,
    /// The columns from the first to the end of the output.
    columns: usize,
}

/// Codes that are prefetched, a little for each two words of K that a tile reads.
#[derive(Clone, Copy)]
struct Prefetch {
    next: *const u8,
    step: usize,
}

impl BlockPanels {
    /// Checks the layouts of the `operands` of a GEMM with `m` rows.
    pub fn new(format: ByteBlocks, has_offsets: bool, operands: &[Layout], m: usize) -> Self {
        let [left, right] = [LEFT, RIGHT].map(|operand| &operands[operand]);
        let nr = right.size_from_end(1);
        let blocks = left.size_from_end(1) / format.left_words();
        left.assert_word_rows();
        right.assert_word_rows();
        assert!(format.len.is_multiple_of(16) && matches!(format.bits, 4 | 8));
        assert_eq!(right.stride_from_end(2), nr as isize * F32);
        assert!(right.size_from_end(2) * 32 >= blocks * format.len * format.bits);
        for operand in &operands[SCALES..=SCALES + usize::from(has_offsets)] {
            assert!(operand.dtype.size() == 2 && operand.stride_from_end(1) == 2);
            assert!(operand.size_from_end(1) == nr && operand.size_from_end(2) >= blocks);
            assert!(blocks <= 1 || operand.stride_from_end(2) == 2 * nr as isize);
        }
        Self {
            format,
            has_offsets,
            nr,
            m,
            blocks,
        }
    }

    /// Whether one tile has all rows and columns, so that each code is read once.
    fn is_gemv(&self) -> bool {
        self.m <= WIDE_ROWS
    }

    /// Whether 4-bit codes are first expanded to bytes, for many rows to share.
    fn expands(&self) -> bool {
        self.format.bits == 4 && self.m > 3 * MR
    }

    /// The most blocks in a K-block.
    pub fn kc(&self) -> usize {
        /// Up to this many rows, a K-block is reused too little to be worth a trip through L2.
        const FEW_ROWS: usize = 8 * MR;
        /// The words of the widest panel that stay in L1, beside those that are prefetched.
        const L1_KC: usize = 64;
        let words = match self.m {
            _ if self.is_gemv() => usize::MAX,
            ..=FEW_ROWS => L1_KC,
            _ => KC,
        };
        words / (self.format.len / 4)
    }

    /// The bytes of the buffer for expanded codes.
    pub fn buffer_bytes(&self) -> usize {
        if self.expands() {
            self.kc() * self.format.len * self.nr
        } else {
            0
        }
    }

    /// The elements along K.
    pub fn k_len(&self) -> usize {
        self.blocks * self.format.len
    }

    /// Where the codes of `block` are, in the panel at `at`.
    pub fn codes(&self, at: &Pointers, block: usize) -> *mut u8 {
        at.0[RIGHT].wrapping_add(block * self.nr * self.format.len * self.format.bits / 8)
    }

    /// Adds the products of the blocks `span` to `columns` outputs of each of `rows`, or writes
    /// them if these are the first blocks. Meanwhile it prefetches as many codes at `next`.
    ///
    /// # Safety
    /// `at` must be the start of a panel of the operands that [`Self::new`] checked, `rows` be rows
    /// of theirs, and `buffer` have [`Self::buffer_bytes`]. The CPU must have 8-bit dot products.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        rows: Rows,
        at: &Pointers,
        (span, columns): (Range<usize>, usize),
        buffer: *mut u8,
        next: *const u8,
    ) {
        let per_block = |operand: usize| at.0[operand].wrapping_add(span.start * self.nr * 2);
        let mut whole = Strip {
            codes: self.codes(at, span.start),
            scales: per_block(SCALES),
            offsets: self.has_offsets.then(|| per_block(SCALES + 1).cast_const()),
            first_block: span.start,
            blocks: span.len(),
            first_column: 0,
            columns,
        };
        let tiles = Split::at_most(rows.count, MR);
        let strips = |height: usize| (0..columns).step_by(vectors::<S>(height) * S::LANES);
        let passes = tiles.parts * strips(tiles.short).len();
        let mut prefetch = Prefetch {
            next,
            step: (self.nr * self.format.bits).div_ceil(passes),
        };
        if self.is_gemv() {
            prefetch.next = whole.codes.wrapping_add(GEMV_LOOKAHEAD);
        }
        let mut bits = self.format.bits;
        if self.expands() {
            let entries = span.len() * self.format.len / 8;
            // SAFETY: the panel has these blocks, and the buffer room for them.
            unsafe { expand(simd, buffer.cast(), whole.codes.cast(), entries) };
            (whole.codes, bits) = (buffer, 8);
        }

        for tile in tiles.ranges() {
            for first_column in strips(tile.len()) {
                let strip = whole.skip_columns(first_column);
                macro_rules! choose {
                    ($($bits:literal $rows:literal),*) => {
                        match (bits, tile.len()) {
                            $(($bits, $rows) if const { has_byte_dots::<S>() } => simd.vectorize(
                                // SAFETY: the caller vouches for the rows and the panel.
                                #[inline(always)]
                                || unsafe {
                                    self.tile::<S, $bits, $rows>(
                                        simd, rows, tile.start, &strip, &mut prefetch,
                                    )
                                },
                            ),)*
                            _ => unreachable!("there is no such tile"),
                        }
                    };
                }
                choose!(4 1, 4 2, 4 3, 4 4, 4 5, 4 6, 8 1, 8 2, 8 3, 8 4, 8 5, 8 6);
            }
        }
    }

    /// Multiplies the `ROWS` rows from `first_row` on by `strip`, whose codes have `BITS` bits.
    #[inline(always)]
    unsafe fn tile<S: Simd, const BITS: usize, const ROWS: usize>(
        &self,
        simd: S,
        rows: Rows,
        first_row: usize,
        strip: &Strip,
        stream: &mut Prefetch,
    ) {
        let width = const { vectors::<S>(ROWS) };
        let block_words = self.format.len / 4;
        let mut totals: Tile<S, ROWS> = [[simd.splat(0.0); MAX_TILE_VECTORS]; ROWS];
        let mut prefetch = *stream;
        let mut codes = strip.codes.cast::<f32>();
        let mut k = strip.first_block * self.format.left_words();

        // SAFETY: all accesses are to the rows and the blocks that the caller vouches for.
        unsafe {
            let mut left = [std::ptr::null::<f32>(); ROWS];
            for (row, left) in left.iter_mut().enumerate() {
                *left = rows.start(LEFT, first_row + row);
                if strip.first_block > 0 {
                    let output = rows.start(OUTPUT, first_row + row);
                    for (vector, total) in totals[row][..width].iter_mut().enumerate() {
                        let (at, lanes) = strip.part_of::<S>(output, vector);
                        *total = simd.load_upto(at, lanes);
                    }
                }
            }

            for block in 0..strip.blocks {
                let trailer = k + block_words;
                let mut sums: Tile<S, ROWS> = [[simd.splat(0.0); MAX_TILE_VECTORS]; ROWS];
                if byte_dot::<S>() == Dot::U8I8 {
                    for (sums, left) in sums.iter_mut().zip(left) {
                        sums.fill(simd.splat(*left.add(trailer + 1)));
                    }
                }
                loop {
                    prefetch.advance::<S, BITS>(width);
                    let words = two_words::<S, BITS>(simd, codes, width);
                    add_word(simd, &mut sums, &left, k, &words[0][..width]);
                    add_word(simd, &mut sums, &left, k + 1, &words[1][..width]);
                    codes = codes.add(BITS / 4 * S::TILE_VECTORS * S::LANES);
                    k += 2;
                    if k == trailer {
                        break;
                    }
                }
                k += ByteBlocks::TRAILER_WORDS;

                let scales = load_per_block(simd, strip.scales, block, width);
                for row in 0..ROWS {
                    let own_scale = simd.splat(*left[row].add(trailer));
                    for vector in 0..width {
                        let sum = sums[row][vector].integers_as_floats() * own_scale;
                        totals[row][vector] = sum.mul_add(scales[vector], totals[row][vector]);
                    }
                }
                if let Some(offsets) = strip.offsets {
                    let offsets = load_per_block(simd, offsets, block, width);
                    for row in 0..ROWS {
                        let sum = simd.splat(*left[row].add(trailer + 2));
                        for vector in 0..width {
                            totals[row][vector] = sum.mul_add(offsets[vector], totals[row][vector]);
                        }
                    }
                }
            }

            for (row, totals) in totals.iter().enumerate() {
                let output = rows.start(OUTPUT, first_row + row);
                for (vector, &total) in totals[..width].iter().enumerate() {
                    let (at, lanes) = strip.part_of::<S>(output, vector);
                    simd.store_upto(at, lanes, total);
                }
            }
        }
        *stream = prefetch;
    }
}

impl Strip {
    /// The strip without its first `count` columns.
    #[inline(always)]
    fn skip_columns(self, count: usize) -> Self {
        Self {
            codes: self.codes.wrapping_add(count * F32 as usize),
            scales: self.scales.wrapping_add(count * 2),
            offsets: self.offsets.map(|offsets| offsets.wrapping_add(count * 2)),
            first_column: self.first_column + count,
            columns: self.columns - count,
            ..self
        }
    }

    /// Where a `vector` of the strip is in a row of the `output`, and how many lanes exist from
    /// there on.
    #[inline(always)]
    fn part_of<S: Simd>(&self, output: *mut f32, vector: usize) -> (*mut f32, usize) {
        let column = vector * S::LANES;
        let at = output.wrapping_add(self.first_column + column);
        (at, self.columns.saturating_sub(column))
    }
}

impl Prefetch {
    /// Prefetches the share of two words of K, in a tile of `width` vectors.
    #[inline(always)]
    fn advance<S: Simd, const BITS: usize>(&mut self, width: usize) {
        if self.step <= CACHE_LINE {
            prefetch_l2(self.next);
        } else {
            let lines = (width * S::LANES * BITS).div_ceil(CACHE_LINE);
            for line in 0..lines {
                prefetch_l1(self.next.wrapping_add(line * self.step / lines));
            }
        }
        self.next = self.next.wrapping_add(self.step);
    }
}

/// The vectors across a tile of so many `rows`.
const fn vectors<S: Simd>(rows: usize) -> usize {
    if rows <= WIDE_ROWS {
        S::TILE_VECTORS
    } else {
        NARROW
    }
}

/// Whether some CPU with the instruction set has 8-bit dot products.
const fn has_byte_dots<S: Simd>() -> bool {
    has_dot::<S>(Dot::U8I8) || has_dot::<S>(Dot::I8)
}

/// The dot product of codes and activations.
const fn byte_dot<S: Simd>() -> Dot {
    if has_dot::<S>(Dot::I8) {
        Dot::I8
    } else {
        Dot::U8I8
    }
}

/// Expands so many rows of `entries` with 4-bit codes, each to two rows of bytes.
#[inline(always)]
unsafe fn expand<S: Simd>(simd: S, to: *mut f32, from: *const f32, entries: usize) {
    let nr = S::TILE_VECTORS * S::LANES;
    for entry in 0..entries {
        // SAFETY: the caller vouches for the rows on both sides.
        unsafe {
            let words = two_words::<S, 4>(simd, from.add(entry * nr), S::TILE_VECTORS);
            for (word, vectors) in words.iter().enumerate() {
                for (vector, &bytes) in vectors[..S::TILE_VECTORS].iter().enumerate() {
                    simd.store(to.add((2 * entry + word) * nr + vector * S::LANES), bytes);
                }
            }
        }
    }
}

/// The bytes of `width` vectors of columns, for the two words of K whose codes are at `codes`.
#[inline(always)]
unsafe fn two_words<S: Simd, const BITS: usize>(
    simd: S,
    codes: *const f32,
    width: usize,
) -> Tile<S, 2> {
    let mut words = [[simd.splat(0.0); MAX_TILE_VECTORS]; 2];
    #[expect(clippy::needless_range_loop, reason = "it indexes both words")]
    for vector in 0..width {
        // SAFETY: the caller vouches for the entries.
        unsafe {
            let from = codes.add(vector * S::LANES);
            [words[0][vector], words[1][vector]] = if BITS == 4 {
                simd.expand_nibbles(simd.load(from))
            } else {
                let second = from.add(S::TILE_VECTORS * S::LANES);
                [simd.load(from), simd.load(second)]
            };
        }
    }
    words
}

/// Adds the products of word `k` of each row with the `codes` of each column.
#[inline(always)]
unsafe fn add_word<S: Simd, const ROWS: usize>(
    simd: S,
    sums: &mut Tile<S, ROWS>,
    left: &[*const f32; ROWS],
    k: usize,
    codes: &[S::F32],
) {
    for (sums, left) in sums.iter_mut().zip(left) {
        // SAFETY: the row has this word, and the CPU the dot product.
        unsafe {
            let word = simd.splat(*left.add(k));
            for (sum, &codes) in sums.iter_mut().zip(codes) {
                *sum = simd.dot(byte_dot::<S>(), *sum, codes, word);
            }
        }
    }
}

/// `width` vectors of the scales or the offsets of `block`, of those that start at `first`.
#[inline(always)]
unsafe fn load_per_block<S: Simd>(
    simd: S,
    first: *const u8,
    block: usize,
    width: usize,
) -> [S::F32; MAX_TILE_VECTORS] {
    const BLOCKS_AHEAD: usize = 16;
    let row_bytes = S::TILE_VECTORS * S::LANES * 2;
    let mut values = [simd.splat(0.0); MAX_TILE_VECTORS];
    for (vector, values) in values[..width].iter_mut().enumerate() {
        let offset = vector * S::LANES * 2;
        let from = first.wrapping_add(block * row_bytes + offset);
        if offset.is_multiple_of(CACHE_LINE) {
            prefetch_l1(from.wrapping_add(BLOCKS_AHEAD * row_bytes));
        }
        // SAFETY: the caller vouches for the block, which has the full width.
        *values = unsafe { simd.load_i16(from) };
    }
    values
}
