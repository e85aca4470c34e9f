//! The microkernel for block-quantized weights and activations: 8-bit dot products within a block,
//! and a sum of floats over the blocks.
//!
//! [`ByteBlocks`] describes both operands. `codes` turns the stored codes into bytes, and `dots`
//! multiplies those. The sums within a block are exact, and the blocks are added in order, so every
//! path gives the same bits.

mod codes;
mod dots;

use std::ops::Range;

use codes::{LevelTable, entries_in_group, expand, pairs_in_group, two_words};
use schwann_ir::ops::Dequantize;
use schwann_plan::ByteBlocks;

use super::RIGHT;
use super::blocking::KC;
use super::dequantizer::{GEMV_LOOKAHEAD, MAX_TILE_VECTORS};
use super::microkernel::{LEFT, MR, OUTPUT, Rows};
use crate::loop_nest::Pointers;
use crate::simd::{CACHE_LINE, Dot, Simd, Vector, has_dot, prefetch_l1, prefetch_l2};
use crate::{F32, Layout, Split, Target};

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
    codes: Dequantize,
    has_offsets: bool,
    dot: Dot,
    table: LevelTable,
    /// The most rows in a tile.
    pub mr: usize,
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
    pub fn new(
        format: ByteBlocks,
        codes: Dequantize,
        has_offsets: bool,
        operands: &[Layout],
        m: usize,
        target: Target,
    ) -> Self {
        let [left, right] = [LEFT, RIGHT].map(|operand| &operands[operand]);
        let nr = right.size_from_end(1);
        let blocks = left.size_from_end(1) / format.left_words();
        left.assert_word_rows();
        right.assert_word_rows();
        assert!(format.len.is_multiple_of(codes.group_len().max(16)));
        assert!(codes.bits >= 4 && format.is_interleaved == (codes.bits < 8));
        assert_eq!(right.stride_from_end(2), nr as isize * F32);
        assert!(right.size_from_end(2) * 32 >= blocks * format.len * codes.bits);
        for operand in &operands[SCALES..=SCALES + usize::from(has_offsets)] {
            assert!(operand.dtype.size() == 2 && operand.stride_from_end(1) == 2);
            assert!(operand.size_from_end(1) == nr && operand.size_from_end(2) >= blocks);
            assert!(blocks <= 1 || operand.stride_from_end(2) == 2 * nr as isize);
        }
        let dot = target
            .block_dot()
            .expect("the plan was made for this target");
        Self {
            format,
            codes,
            has_offsets,
            dot,
            table: LevelTable::new(codes, dot),
            // Two words of codes and of a row leave AVX2 the registers for eight sums.
            mr: if target == Target::Avx2 { 4 } else { MR },
            nr,
            m,
            blocks,
        }
    }

    /// Whether one tile has all rows and columns, so that each code is read once.
    fn is_gemv(&self) -> bool {
        self.m <= WIDE_ROWS
    }

    /// Whether the codes are first expanded to bytes, for many rows to share.
    fn expands(&self) -> bool {
        match self.codes.bits {
            4 => self.m > 3 * MR,
            5 | 6 => !self.is_gemv(),
            _ => false,
        }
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
        at.0[RIGHT].wrapping_add(block * self.nr * self.format.len * self.codes.bits / 8)
    }

    /// Adds the products of the blocks `span` to `columns` outputs of each of `rows`, or writes
    /// them if these are the first blocks. Meanwhile it prefetches as many codes at `next`.
    ///
    /// # Safety
    /// `at` must be the start of a panel of the operands that [`Self::new`] checked, `rows` be rows
    /// of theirs, and `buffer` have [`Self::buffer_bytes`].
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
        let tiles = Split::at_most(rows.count, self.mr);
        let strips = |height: usize| (0..columns).step_by(vectors::<S>(height) * S::LANES);
        let passes = tiles.parts * strips(tiles.short).len();
        let mut prefetch = Prefetch {
            next,
            step: (self.nr * self.codes.bits).div_ceil(passes),
        };
        if self.is_gemv() {
            prefetch.next = whole.codes.wrapping_add(GEMV_LOOKAHEAD);
        }
        let mut bits = self.codes.bits;
        let table = self.table.load(simd);
        if self.expands() {
            let groups = span.len() * self.format.len / self.codes.group_len().max(8);
            let from = whole.codes.cast();
            // SAFETY: the panel has these blocks, and the buffer room for them.
            unsafe {
                match bits {
                    4 => expand::<S, 4>(simd, self.dot, table, buffer.cast(), from, groups),
                    5 => expand::<S, 5>(simd, self.dot, table, buffer.cast(), from, groups),
                    _ => expand::<S, 6>(simd, self.dot, table, buffer.cast(), from, groups),
                }
            }
            (whole.codes, bits) = (buffer, 8);
        }

        for tile in tiles.ranges() {
            for first_column in strips(tile.len()) {
                let strip = whole.skip_columns(first_column);
                macro_rules! with_dot {
                    ($dot:ident: $($bits:literal $rows:literal),*) => {
                        match (bits, tile.len()) {
                            $(($bits, $rows) if const { has_dot::<S>(Dot::$dot) } => simd.vectorize(
                                // SAFETY: the caller vouches for the rows and the panel.
                                #[inline(always)]
                                || unsafe {
                                    self.tile::<S, $bits, $rows>(
                                        simd, Dot::$dot, rows, tile.start, &strip, &mut prefetch,
                                    )
                                },
                            ),)*
                            _ => unreachable!("there is no such tile"),
                        }
                    };
                }
                macro_rules! with_any_of {
                    ($($dot:ident),*) => {
                        match self.dot {
                            $(Dot::$dot => with_dot!(
                                $dot: 4 1, 4 2, 4 3, 4 4, 4 5, 4 6, 5 1, 5 2, 5 3, 6 1, 6 2, 6 3,
                                8 1, 8 2, 8 3, 8 4, 8 5, 8 6
                            ),)*
                            _ => unreachable!("it multiplies no bytes"),
                        }
                    };
                }
                with_any_of!(U8I8, U6I8, I8, I8mm);
            }
        }
    }

    /// Multiplies the `ROWS` rows from `first_row` on by `strip`, whose codes have `BITS` bits.
    /// `dot` should be a constant.
    #[inline(always)]
    unsafe fn tile<S: Simd, const BITS: usize, const ROWS: usize>(
        &self,
        simd: S,
        dot: Dot,
        rows: Rows,
        first_row: usize,
        strip: &Strip,
        stream: &mut Prefetch,
    ) {
        let width = const { vectors::<S>(ROWS) };
        let table = self.table.load(simd);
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
                let mut sums = dots::initial_sums(simd, dot, &left, trailer + 1);
                loop {
                    for pair in 0..pairs_in_group(BITS) {
                        prefetch.advance::<S, BITS>(width);
                        let words = two_words::<S, BITS>(simd, dot, table, codes, pair, width);
                        dots::add_two_words(simd, dot, &mut sums, &left, k, &words, width);
                        k += 2;
                    }
                    codes = codes.add(entries_in_group(BITS) * S::TILE_VECTORS * S::LANES);
                    if k == trailer {
                        break;
                    }
                }
                dots::finish_sums(simd, dot, &mut sums, width);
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
