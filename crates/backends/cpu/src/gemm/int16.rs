//! Quantized weights that are dequantized to `int16`, two to a word, for integer dot products.
//!
//! An *entry* is the 32 bits of codes that one column of a panel has for a few words of K.
//! [`WeightEncoding::Pairs`](super::WeightEncoding::Pairs) says what the codes stand for.

use std::ops::Range;

use super::RIGHT;
use super::dequantizer::{GEMV_LOOKAHEAD, GemvLeft, MAX_TILE_VECTORS, Scales, Strip};
use super::microkernel::{OUTPUT, Rows};
use crate::loop_nest::Pointers;
use crate::simd::{CACHE_LINE, Dot, Simd, prefetch_l1};

/// The most words of K in an entry.
pub(super) const MAX_WORDS: usize = 4;

/// A panel whose codes have `BITS` bits.
pub(super) struct Int16Panel<'a, const BITS: usize, const HAS_OFFSETS: bool> {
    pub at: &'a Pointers,
    pub scales: Scales,
    /// The words of K that share a scale.
    pub block: usize,
}

/// One entry for each column of a [`Strip`], with the scales and offsets of its block.
struct Entries<S: Simd> {
    codes: [S::F32; MAX_TILE_VECTORS],
    scales: [S::F32; MAX_TILE_VECTORS],
    offsets: [S::F32; MAX_TILE_VECTORS],
}

impl<const BITS: usize, const HAS_OFFSETS: bool> Int16Panel<'_, BITS, HAS_OFFSETS> {
    /// The words of K in an entry, which is also the number of codes in each half of it.
    const WORDS: usize = 16 / BITS;

    /// Dequantizes the entries that hold the rows `span` into `to`. Returns where the span's first
    /// row is.
    ///
    /// # Safety
    /// The panel must have these rows, and `to` room for them and for twice [`MAX_WORDS`] more.
    #[inline(always)]
    pub unsafe fn dequantize<S: Simd>(
        &self,
        simd: S,
        span: Range<usize>,
        to: *mut f32,
    ) -> *mut f32 {
        let indices = span.start / Self::WORDS..span.end.div_ceil(Self::WORDS);
        let nr = S::TILE_VECTORS * S::LANES;
        let origin = to.wrapping_sub(indices.start * Self::WORDS * nr);
        // SAFETY: the caller vouches for the rows on both sides.
        unsafe {
            self.visit(
                simd,
                indices,
                Strip::whole::<S>(),
                false,
                #[inline(always)]
                |index, entries| {
                    for vector in 0..S::TILE_VECTORS {
                        let scales = entries.scales[vector];
                        for word in 0..Self::WORDS {
                            let codes = simd.align_code_pair(entries.codes[vector], BITS, word);
                            let offsets = HAS_OFFSETS.then_some(entries.offsets[vector]);
                            let k = index * Self::WORDS + word;
                            let to = origin.wrapping_add(k * nr + vector * S::LANES);
                            simd.store(to, simd.scale_codes(codes, BITS, 0, scales, offsets));
                        }
                    }
                },
            );
        }
        origin.wrapping_add(span.start * nr)
    }

    /// Multiplies `left`, as [`rearrange_row`] has laid it out, by the panel. Writes `columns` sums
    /// to each of `rows`.
    ///
    /// # Safety
    /// The panel must have the K of `left`, the output have these columns, and the CPU have VNNI if
    /// `HAS_VNNI` says so.
    #[inline(always)]
    pub unsafe fn gemv<S: Simd, const HAS_VNNI: bool>(
        &self,
        simd: S,
        left: GemvLeft,
        rows: Rows,
        columns: usize,
    ) {
        let mut done = 0;
        macro_rules! in_groups_of {
            ($($count:literal)*) => {$(
                while rows.count - done >= $count {
                    simd.vectorize(
                        // SAFETY: these rows exist, and the caller vouches for the rest.
                        #[inline(always)]
                        || unsafe {
                            self.gemv_rows::<S, HAS_VNNI, $count>(simd, left, rows, done, columns)
                        },
                    );
                    done += $count;
                }
            )*};
        }
        in_groups_of!(8 4 2 1);
    }

    /// The GEMV of `ROWS` rows from `first_row` on, a strip of columns at a time.
    #[inline(always)]
    unsafe fn gemv_rows<S: Simd, const HAS_VNNI: bool, const ROWS: usize>(
        &self,
        simd: S,
        left: GemvLeft,
        rows: Rows,
        first_row: usize,
        columns: usize,
    ) {
        // The sums of a strip take at most half of the registers.
        let len = const {
            if ROWS > 4 && S::TILE_VECTORS % 2 == 0 {
                S::TILE_VECTORS / 2
            } else {
                S::TILE_VECTORS
            }
        };
        // The lightest loop reads as fast as memory delivers, and prefetches would only compete
        // with it.
        let prefetches = !(HAS_VNNI && BITS == 8 && ROWS == 1);
        let dot = if HAS_VNNI { Dot::I16Vnni } else { Dot::I16 };
        for first in (0..columns.div_ceil(S::LANES)).step_by(len) {
            let strip = Strip { first, len };
            let mut sums = [[simd.splat(0.0); MAX_TILE_VECTORS]; ROWS];
            // SAFETY: the rows have words for whole entries, and only `columns` sums are written.
            unsafe {
                self.visit(
                    simd,
                    0..left.k.div_ceil(Self::WORDS),
                    strip,
                    prefetches,
                    #[inline(always)]
                    |index, entries| {
                        let words = left
                            .words
                            .add((index * rows.count + first_row) * Self::WORDS);
                        // Unrolled by hand, since the compiler would keep a loop and shift by a
                        // variable.
                        Self::add_word::<S, ROWS, 0>(simd, dot, &mut sums, words, &entries, len);
                        Self::add_word::<S, ROWS, 1>(simd, dot, &mut sums, words, &entries, len);
                        Self::add_word::<S, ROWS, 2>(simd, dot, &mut sums, words, &entries, len);
                        Self::add_word::<S, ROWS, 3>(simd, dot, &mut sums, words, &entries, len);
                    },
                );
                for (row, sums) in sums.iter().enumerate() {
                    for (vector, &sum) in sums[..len].iter().enumerate() {
                        let column = (first + vector) * S::LANES;
                        if column < columns {
                            let to = rows.start(OUTPUT, first_row + row).add(column);
                            simd.store_upto(to, columns - column, sum);
                        }
                    }
                }
            }
        }
    }

    /// Dequantizes word `WORD` of the first `vectors` of `entries`, if they have such a word, and
    /// adds its products to the sums of each row. `words` has the rows' words for those entries.
    #[inline(always)]
    unsafe fn add_word<S: Simd, const ROWS: usize, const WORD: usize>(
        simd: S,
        dot: Dot,
        sums: &mut [[S::F32; MAX_TILE_VECTORS]; ROWS],
        words: *const f32,
        entries: &Entries<S>,
        vectors: usize,
    ) {
        let Some(above) = (const { (Self::WORDS - 1).checked_sub(WORD) }) else {
            return;
        };
        let Entries {
            codes,
            scales,
            offsets,
        } = *entries;
        let mut right = codes;
        for vector in 0..vectors {
            let offsets = HAS_OFFSETS.then_some(offsets[vector]);
            right[vector] = simd.scale_codes(codes[vector], BITS, above, scales[vector], offsets);
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the words, and that the CPU has `dot`.
            unsafe {
                let word = simd.splat(*words.add(row * Self::WORDS + WORD));
                for vector in 0..vectors {
                    sums[vector] = simd.dot(dot, sums[vector], word, right[vector]);
                }
            }
        }
    }

    /// Calls `visit(index, entries)` for each of `indices` along K, with the entries of `strip`.
    #[inline(always)]
    unsafe fn visit<S: Simd>(
        &self,
        simd: S,
        indices: Range<usize>,
        strip: Strip,
        prefetches: bool,
        mut visit: impl FnMut(usize, Entries<S>),
    ) {
        let panel = self.at.0[RIGHT].cast::<f32>();
        let operands = 1 + usize::from(HAS_OFFSETS);
        let block_len = self.block / Self::WORDS;
        for block in indices.start / block_len..indices.end.div_ceil(block_len) {
            // SAFETY: the block and its entries exist, and the panel has the full width.
            unsafe {
                let [scales, offsets] = self.scales.load(simd, self.at, block, strip, operands, 2);
                let start = indices.start.max(block * block_len);
                let end = indices.end.min((block + 1) * block_len);
                for index in start..end {
                    let mut codes = [simd.splat(0.0); MAX_TILE_VECTORS];
                    for (vector, codes) in codes[..strip.len].iter_mut().enumerate() {
                        let from =
                            panel.add((index * S::TILE_VECTORS + strip.first + vector) * S::LANES);
                        if prefetches && (vector * size_of::<S::F32>()).is_multiple_of(CACHE_LINE) {
                            prefetch_l1(from.cast::<u8>().wrapping_add(GEMV_LOOKAHEAD));
                        }
                        *codes = simd.load(from);
                    }
                    let entries = Entries {
                        codes,
                        scales,
                        offsets,
                    };
                    visit(index, entries);
                }
            }
        }
    }
}

/// Lays out row number `index` of `rows` for the GEMV, for entries of `CODES` codes.
///
/// Each `int16` is paired with the one half an entry later, and the last entry is padded with
/// zeros. The two matching codes have the same place in the two halves of their entry, so one shift
/// finds both; and integer sums are the same in any order. In `to` the rows are interleaved entry
/// by entry, so that one pointer serves them all.
#[inline(always)]
pub(super) fn rearrange_row<const CODES: usize>(
    row: &[[u8; 2]],
    index: usize,
    rows: usize,
    to: &mut [[u8; 2]],
) {
    let paired = |entry: &[[u8; 2]; CODES]| {
        std::array::from_fn(|place| entry[place / 2 + place % 2 * CODES / 2])
    };
    let (entries, rest) = row.as_chunks();
    let to = to.as_chunks_mut::<CODES>().0;
    if rows == 1 {
        for (to, entry) in to.iter_mut().zip(entries) {
            *to = paired(entry);
        }
    } else {
        for (of_all_rows, entry) in to.chunks_exact_mut(rows).zip(entries) {
            of_all_rows[index] = paired(entry);
        }
    }
    if !rest.is_empty() {
        let padded = std::array::from_fn(|place| rest.get(place).copied().unwrap_or_default());
        to[entries.len() * rows + index] = paired(&padded);
    }
}
