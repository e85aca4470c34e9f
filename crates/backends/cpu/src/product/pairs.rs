//! Codes that become pairs of `int16`. See [`Compression::Pairs`](super::Compression::Pairs).

use std::ops::Range;

use super::RIGHT;
use super::compression::{LOOKAHEAD, MAX_TILE_VECTORS, Prepared, Scales};
use super::tile::{OUTPUT, Rows};
use crate::simd::{Dot, LINE, Simd, prefetch_near};
use crate::space::Pointers;

/// The most words in an entry of a panel.
pub(super) const MAX_WORDS: usize = 4;

/// A panel whose codes have `BITS`.
pub(super) struct Panel<'a, const BITS: usize, const HAS_OFFSETS: bool> {
    pub at: &'a Pointers,
    pub scales: Scales,
    /// The words that share a scale.
    pub block: usize,
}

impl<const BITS: usize, const HAS_OFFSETS: bool> Panel<'_, BITS, HAS_OFFSETS> {
    /// In an entry; also the codes in each of its halves.
    const WORDS: usize = 16 / BITS;

    /// Writes the entries that hold the rows `span` to `to`, as words. Gives the place of the
    /// span's first row.
    ///
    /// # Safety
    /// The panel must have these rows, and `to` room for them and for twice [`MAX_WORDS`] more.
    #[inline(always)]
    pub unsafe fn expand<S: Simd>(&self, simd: S, span: Range<usize>, to: *mut f32) -> *mut f32 {
        let entries = span.start / Self::WORDS..span.end.div_ceil(Self::WORDS);
        let width = S::TILE_VECTORS * S::LANES;
        let origin = to.wrapping_sub(entries.start * Self::WORDS * width);
        // SAFETY: the caller vouches for the rows on both sides.
        unsafe {
            self.visit(
                simd,
                entries,
                [0, S::TILE_VECTORS],
                false,
                #[inline(always)]
                |entry,
                 Entry {
                     codes,
                     scales,
                     offsets,
                 }| {
                    for vector in 0..S::TILE_VECTORS {
                        for word in 0..Self::WORDS {
                            let raised = simd.raise_pair(codes[vector], BITS, word);
                            let offsets = HAS_OFFSETS.then_some(offsets[vector]);
                            let to = origin.wrapping_add(
                                (entry * Self::WORDS + word) * width + vector * S::LANES,
                            );
                            simd.store(
                                to,
                                simd.scale_codes(raised, BITS, 0, scales[vector], offsets),
                            );
                        }
                    }
                },
            );
        }
        origin.wrapping_add(span.start * width)
    }

    /// Writes the first `columns` sums of `rows` times the panel. `left` has their words, after
    /// [`cross`].
    ///
    /// # Safety
    /// The panel must be as deep as the rows, the output have these columns, and the CPU have that
    /// [`Dot`].
    #[inline(always)]
    pub unsafe fn multiply<S: Simd, const IS_FUSED: bool>(
        &self,
        simd: S,
        left: Prepared,
        rows: Rows,
        columns: usize,
    ) {
        let mut done = 0;
        macro_rules! in_groups_of {
            ($($count:literal)*) => {$(
                while rows.count - done >= $count {
                    simd.vectorize(
                        // SAFETY: these rows exist, and the caller vouches for the rest.
                        #[inline(always)] || unsafe { self.group::<S, IS_FUSED, $count>(simd, left, rows, done, columns) },
                    );
                    done += $count;
                }
            )*};
        }
        in_groups_of!(8 4 2 1);
    }

    /// [`Self::multiply`] for the `ROWS` from `first`, in strips whose sums take half of the
    /// registers.
    #[inline(always)]
    unsafe fn group<S: Simd, const IS_FUSED: bool, const ROWS: usize>(
        &self,
        simd: S,
        left: Prepared,
        rows: Rows,
        first: usize,
        columns: usize,
    ) {
        let dot = if IS_FUSED {
            Dot::FusedPairs
        } else {
            Dot::Pairs
        };
        let vectors = const {
            if ROWS > 4 && S::TILE_VECTORS % 2 == 0 {
                S::TILE_VECTORS / 2
            } else {
                S::TILE_VECTORS
            }
        };
        // The lightest loop reads as fast as memory delivers, and prefetches would only compete
        // with it.
        let fetches = !(IS_FUSED && BITS == 8 && ROWS == 1);
        for strip in (0..columns.div_ceil(S::LANES)).step_by(vectors) {
            let mut sums = [[simd.splat(0.0); MAX_TILE_VECTORS]; ROWS];
            // SAFETY: the rows have words for whole entries, and only `columns` sums are written.
            unsafe {
                self.visit(
                    simd,
                    0..left.depth.div_ceil(Self::WORDS),
                    [strip, vectors],
                    fetches,
                    #[inline(always)]
                    |entry, Entry { codes, scales, offsets }| {
                        let words = left.words.add((entry * rows.count + first) * Self::WORDS);
                        // Spelled out, since the compiler would keep this loop and shift by a
                        // variable.
                        macro_rules! each_place {
                            ($($place:literal)*) => {$(
                                if let Some(above) = (Self::WORDS - 1).checked_sub($place) {
                                    let mut right = codes;
                                    for vector in 0..vectors {
                                        let offsets = HAS_OFFSETS.then_some(offsets[vector]);
                                        right[vector] =
                                            simd.scale_codes(codes[vector], BITS, above, scales[vector], offsets);
                                    }
                                    for (row, sums) in sums.iter_mut().enumerate() {
                                        let word = simd.splat(*words.add(row * Self::WORDS + $place));
                                        for vector in 0..vectors {
                                            sums[vector] = simd.dot(dot, sums[vector], word, right[vector]);
                                        }
                                    }
                                }
                            )*};
                        }
                        each_place!(0 1 2 3);
                    },
                );
                for (row, sums) in sums.iter().enumerate() {
                    for (vector, &sum) in sums[..vectors].iter().enumerate() {
                        let column = (strip + vector) * S::LANES;
                        if column < columns {
                            simd.store_upto(
                                rows.start(OUTPUT, first + row).add(column),
                                columns - column,
                                sum,
                            );
                        }
                    }
                }
            }
        }
    }

    /// Gives `take` each of the `entries` after its index, with `count` vectors from `first`.
    /// `count` should be a constant.
    #[inline(always)]
    unsafe fn visit<S: Simd>(
        &self,
        simd: S,
        entries: Range<usize>,
        [first, count]: [usize; 2],
        fetches: bool,
        mut take: impl FnMut(usize, Entry<S>),
    ) {
        let panel = self.at.0[RIGHT].cast::<f32>();
        let block = self.block / Self::WORDS;
        for index in entries.start / block..entries.end.div_ceil(block) {
            // SAFETY: the block and its entries exist, and the panel has the full width.
            unsafe {
                let operands = 1 + usize::from(HAS_OFFSETS);
                let [scales, offsets] =
                    self.scales
                        .load(simd, self.at, index, [first, count], operands, 2);
                for entry in entries.start.max(index * block)..entries.end.min((index + 1) * block)
                {
                    let mut codes = [simd.splat(0.0); MAX_TILE_VECTORS];
                    for (vector, codes) in codes[..count].iter_mut().enumerate() {
                        let from = panel.add((entry * S::TILE_VECTORS + first + vector) * S::LANES);
                        if fetches && (vector * size_of::<S::F32>()).is_multiple_of(LINE) {
                            prefetch_near(from.cast::<u8>().wrapping_add(LOOKAHEAD));
                        }
                        *codes = simd.load(from);
                    }
                    take(
                        entry,
                        Entry {
                            codes,
                            scales,
                            offsets,
                        },
                    );
                }
            }
        }
    }
}

/// Some vectors of an entry of a panel.
struct Entry<S: Simd> {
    codes: [S::F32; MAX_TILE_VECTORS],
    scales: [S::F32; MAX_TILE_VECTORS],
    offsets: [S::F32; MAX_TILE_VECTORS],
}

/// Pairs each value of `row` with the one half an entry later, and fills the last entry with zeros.
/// Those two codes have the same place in the halves of their entry, so one shift finds both.
/// Integer sums are the same in any order.
///
/// In `to` the entries of all rows take turns, so that one pointer serves a group. This row is
/// number `index` of `count`.
#[inline(always)]
pub(super) fn cross<const CODES: usize>(
    row: &[[u8; 2]],
    [index, count]: [usize; 2],
    to: &mut [[u8; 2]],
) {
    let crossed = |entry: &[[u8; 2]; CODES]| {
        std::array::from_fn(|place| entry[place / 2 + place % 2 * CODES / 2])
    };
    let (entries, rest) = row.as_chunks();
    let to = to.as_chunks_mut::<CODES>().0;
    if count == 1 {
        to.iter_mut()
            .zip(entries)
            .for_each(|(to, entry)| *to = crossed(entry));
    } else {
        to.chunks_exact_mut(count)
            .zip(entries)
            .for_each(|(turn, entry)| turn[index] = crossed(entry));
    }
    if !rest.is_empty() {
        let filled = std::array::from_fn(|place| rest.get(place).copied().unwrap_or_default());
        to[entries.len() * count + index] = crossed(&filled);
    }
}
