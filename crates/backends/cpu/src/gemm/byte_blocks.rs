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
/// The rows of a tile that expands 4-bit codes itself, which takes registers.
const NIBBLE_MR: usize = 4;

type Tile<S, const ROWS: usize> = [[<S as Simd>::F32; MAX_TILE_VECTORS]; ROWS];

/// A right operand of [`ByteBlocks`], bound to the size of its GEMM.
pub(super) struct BlockPanels {
    format: ByteBlocks,
    has_offsets: bool,
    nr: usize,
    /// The blocks along K.
    pub blocks: usize,
    /// Whether 4-bit codes are first expanded to bytes, for many rows to share.
    expands: bool,
    /// Whether one tile has all rows, so that each code is read once.
    is_gemv: bool,
    has_few_rows: bool,
}

/// Some blocks of a panel.
#[derive(Clone, Copy)]
struct Strip {
    codes: *const u8,
    scales: *const u8,
    offsets: Option<*const u8>,
    /// The index of the first block.
    first: usize,
    blocks: usize,
    columns: usize,
}

/// Codes that are prefetched, a little for each row of entries that a tile reads.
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
        let tile_rows = if format.bits == 4 { NIBBLE_MR } else { MR };
        Self {
            format,
            has_offsets,
            nr,
            blocks,
            expands: format.bits == 4 && m > 2 * NIBBLE_MR,
            is_gemv: m <= tile_rows,
            has_few_rows: m <= 8 * MR,
        }
    }

    /// The most blocks in a K-block.
    pub fn kc(&self) -> usize {
        /// The words of the widest panel that stay in L1.
        const L1_KC: usize = 96;
        let words = match self {
            Self { is_gemv: true, .. } => usize::MAX,
            Self {
                has_few_rows: true, ..
            } => L1_KC,
            _ => KC,
        };
        words / (self.format.len / 4)
    }

    /// The bytes of the buffer for expanded codes.
    pub fn buffer_bytes(&self) -> usize {
        if self.expands {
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
        let mut strip = Strip {
            codes: self.codes(at, span.start),
            scales: per_block(SCALES),
            offsets: self.has_offsets.then(|| per_block(SCALES + 1).cast_const()),
            first: span.start,
            blocks: span.len(),
            columns,
        };
        let reads_nibbles = self.format.bits == 4 && !self.expands;
        let tiles = Split::at_most(rows.count, if reads_nibbles { NIBBLE_MR } else { MR });
        let stored_bytes = self.nr * F32 as usize / if self.expands { 2 } else { 1 };
        let mut prefetch = Prefetch {
            next,
            step: stored_bytes.div_ceil(tiles.parts),
        };
        if self.is_gemv {
            prefetch.next = strip.codes.wrapping_add(GEMV_LOOKAHEAD);
        }
        if self.expands {
            let vectors = span.len() * self.format.len / 8;
            // SAFETY: the panel has these blocks, and the buffer room for them.
            unsafe { expand(simd, buffer.cast(), strip.codes.cast(), vectors) };
            strip.codes = buffer;
        }

        for tile in tiles.ranges() {
            macro_rules! choose {
                ($($bits:literal $rows:literal),*) => {
                    match (if reads_nibbles { 4 } else { 8 }, tile.len()) {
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
            choose!(4 1, 4 2, 4 3, 4 4, 8 1, 8 2, 8 3, 8 4, 8 5, 8 6);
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
        let nr = S::TILE_VECTORS * S::LANES;
        let block_words = self.format.len / 4;
        let left_words = self.format.left_words();
        let mut totals: Tile<S, ROWS> = [[simd.splat(0.0); MAX_TILE_VECTORS]; ROWS];
        let outputs = || (0..strip.columns).step_by(S::LANES);
        let mut prefetch = *stream;
        let mut codes = strip.codes.cast::<f32>();

        // SAFETY: all accesses are to the rows and the blocks that the caller vouches for.
        unsafe {
            let mut left = [std::ptr::null::<f32>(); ROWS];
            for (row, left) in left.iter_mut().enumerate() {
                *left = rows.start(LEFT, first_row + row);
                if strip.first > 0 {
                    let output = rows.start(OUTPUT, first_row + row);
                    for (total, column) in totals[row].iter_mut().zip(outputs()) {
                        *total = simd.load_upto(output.add(column), strip.columns - column);
                    }
                }
            }

            for block in 0..strip.blocks {
                let start = (strip.first + block) * left_words;
                let trailer = start + block_words;
                let mut sums: Tile<S, ROWS> = [[simd.splat(0.0); MAX_TILE_VECTORS]; ROWS];
                if byte_dot::<S>() == Dot::U8I8 {
                    for (sums, left) in sums.iter_mut().zip(left) {
                        sums.fill(simd.splat(*left.add(trailer + 1)));
                    }
                }

                let mut k = start;
                loop {
                    prefetch.advance::<S>(BITS / 4);
                    let words = two_words::<S, BITS>(simd, codes);
                    add_word(simd, &mut sums, &left, k, &words[0]);
                    add_word(simd, &mut sums, &left, k + 1, &words[1]);
                    codes = codes.add(BITS / 4 * nr);
                    k += 2;
                    if k == trailer {
                        break;
                    }
                }

                let scales = load_per_block(simd, strip.scales, block);
                let scaled = |row: usize, vector: usize, total: S::F32| {
                    let own_scale = simd.splat(*left[row].add(trailer));
                    let sum = sums[row][vector].integers_as_floats() * own_scale;
                    sum.mul_add(scales[vector], total)
                };
                match strip.offsets {
                    None => update::<S, ROWS>(&mut totals, scaled),
                    Some(offsets) => {
                        let offsets = load_per_block(simd, offsets, block);
                        update::<S, ROWS>(
                            &mut totals,
                            #[inline(always)]
                            |row, vector, total| {
                                let sum = simd.splat(*left[row].add(trailer + 2));
                                sum.mul_add(offsets[vector], scaled(row, vector, total))
                            },
                        );
                    }
                }
            }

            for (row, totals) in totals.iter().enumerate() {
                let output = rows.start(OUTPUT, first_row + row);
                for (&total, column) in totals.iter().zip(outputs()) {
                    simd.store_upto(output.add(column), strip.columns - column, total);
                }
            }
        }
        *stream = prefetch;
    }
}

/// Replaces each total by `change(row, vector, total)`.
#[inline(always)]
fn update<S: Simd, const ROWS: usize>(
    totals: &mut Tile<S, ROWS>,
    change: impl Fn(usize, usize, S::F32) -> S::F32,
) {
    for (row, totals) in totals.iter_mut().enumerate() {
        for (vector, total) in totals[..S::TILE_VECTORS].iter_mut().enumerate() {
            let total = std::ptr::from_mut(total);
            // SAFETY: the pointer comes from a reference. Being volatile keeps the totals in
            // memory, since the integer sums need the registers.
            unsafe { total.write_volatile(change(row, vector, total.read_volatile())) };
        }
    }
}

impl Prefetch {
    /// Prefetches the share of so many rows of `entries`.
    #[inline(always)]
    fn advance<S: Simd>(&mut self, entries: usize) {
        let bytes = entries * self.step;
        let most_lines = (entries * S::TILE_VECTORS * size_of::<S::F32>()).div_ceil(CACHE_LINE);
        if bytes <= CACHE_LINE {
            prefetch_l2(self.next);
        } else {
            for line in 0..most_lines {
                prefetch_l1(self.next.wrapping_add(line * bytes / most_lines));
            }
        }
        self.next = self.next.wrapping_add(bytes);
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
            let words = two_words::<S, 4>(simd, from.add(entry * nr));
            for (word, vectors) in words.iter().enumerate() {
                for (vector, &bytes) in vectors[..S::TILE_VECTORS].iter().enumerate() {
                    simd.store(to.add((2 * entry + word) * nr + vector * S::LANES), bytes);
                }
            }
        }
    }
}

/// The bytes of all columns for the two words of K whose codes are at `codes`.
#[inline(always)]
unsafe fn two_words<S: Simd, const BITS: usize>(simd: S, codes: *const f32) -> Tile<S, 2> {
    let mut words = [[simd.splat(0.0); MAX_TILE_VECTORS]; 2];
    for vector in 0..S::TILE_VECTORS {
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
    codes: &[S::F32; MAX_TILE_VECTORS],
) {
    for (sums, left) in sums.iter_mut().zip(left) {
        // SAFETY: the row has this word, and the CPU the dot product.
        unsafe {
            let word = simd.splat(*left.add(k));
            for vector in 0..S::TILE_VECTORS {
                sums[vector] = simd.dot(byte_dot::<S>(), sums[vector], codes[vector], word);
            }
        }
    }
}

/// The scales or the offsets of `block`, of those that start at `first`.
#[inline(always)]
unsafe fn load_per_block<S: Simd>(
    simd: S,
    first: *const u8,
    block: usize,
) -> [S::F32; MAX_TILE_VECTORS] {
    const BLOCKS_AHEAD: usize = 16;
    let row_bytes = S::TILE_VECTORS * S::LANES * 2;
    let mut values = [simd.splat(0.0); MAX_TILE_VECTORS];
    for (vector, values) in values[..S::TILE_VECTORS].iter_mut().enumerate() {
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
