//! Codes that become pairs of `int16`. See [`Compression::Pairs`](super::Compression::Pairs).

use std::ops::Range;

use super::RIGHT;
use super::compression::{LOOKAHEAD, MAX_TILE_VECTORS, Scales};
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

    /// Writes the entries that hold the rows `span` to `to`, as words. Gives the place of the span's first row.
    ///
    /// # Safety
    /// The panel must have these rows, and `to` room for them and for twice [`MAX_WORDS`] more.
    #[inline(always)]
    pub unsafe fn expand<S: Simd>(&self, simd: S, span: Range<usize>, to: *mut f32) -> *mut f32 {
        let (entries, width) = (span.start / Self::WORDS..span.end.div_ceil(Self::WORDS), S::TILE_VECTORS * S::LANES);
        let origin = to.wrapping_sub(entries.start * Self::WORDS * width);
        // SAFETY: the caller vouches for the rows on both sides.
        unsafe {
            self.visit(
                simd,
                entries,
                false,
                #[inline(always)]
                |entry, vector, codes, scales, offsets| {
                    for word in 0..Self::WORDS {
                        let pair = simd.scale_codes(simd.raise_pair(codes, BITS, word), BITS, 0, scales, offsets);
                        simd.store(origin.wrapping_add((entry * Self::WORDS + word) * width + vector * S::LANES), pair);
                    }
                },
            );
        }
        origin.wrapping_add(span.start * width)
    }

    /// The sums of a row of `depth` words that has been through [`cross`], times the panel.
    ///
    /// # Safety
    /// The panel must be that deep, and the CPU must have `dot`.
    #[inline(always)]
    pub unsafe fn sums<S: Simd>(&self, simd: S, dot: Dot, row: *const f32, depth: usize) -> [S::F32; MAX_TILE_VECTORS] {
        let mut sums = [simd.splat(0.0); MAX_TILE_VECTORS];
        // SAFETY: the row has words for whole entries.
        unsafe {
            self.visit(
                simd,
                0..depth.div_ceil(Self::WORDS),
                true,
                #[inline(always)]
                |entry, vector, codes, scales, offsets| {
                    for place in 0..Self::WORDS {
                        let left = simd.splat(*row.add(entry * Self::WORDS + place));
                        let right = simd.scale_codes(codes, BITS, Self::WORDS - 1 - place, scales, offsets);
                        sums[vector] = simd.dot(dot, sums[vector], left, right);
                    }
                },
            );
        }
        sums
    }

    /// Gives `take` each vector of the `entries`: both indices, its codes, their scales and any offsets.
    #[inline(always)]
    unsafe fn visit<S: Simd>(
        &self,
        simd: S,
        entries: Range<usize>,
        fetches: bool,
        mut take: impl FnMut(usize, usize, S::F32, S::F32, Option<S::F32>),
    ) {
        let (panel, block) = (self.at.0[RIGHT].cast::<f32>(), self.block / Self::WORDS);
        for index in entries.start / block..entries.end.div_ceil(block) {
            // SAFETY: the block and its entries exist, and the panel has the full width.
            unsafe {
                let [scales, offsets] = self.scales.load(simd, self.at, index, 1 + usize::from(HAS_OFFSETS), 2);
                for entry in entries.start.max(index * block)..entries.end.min((index + 1) * block) {
                    for vector in 0..S::TILE_VECTORS {
                        let from = panel.add((entry * S::TILE_VECTORS + vector) * S::LANES);
                        if fetches && (vector * size_of::<S::F32>()).is_multiple_of(LINE) {
                            prefetch_near(from.cast::<u8>().wrapping_add(LOOKAHEAD));
                        }
                        take(entry, vector, simd.load(from), scales[vector], HAS_OFFSETS.then_some(offsets[vector]));
                    }
                }
            }
        }
    }
}

/// Pairs each value of `row` with the one half an entry later, and fills the last entry with zeros. Those two codes
/// have the same place in the halves of their entry, so one shift finds both. Integer sums are the same in any order.
#[inline(always)]
pub(super) fn cross<const CODES: usize>(row: &[[u8; 2]], to: &mut [[u8; 2]]) {
    let crossed = |entry: &[[u8; 2]; CODES]| std::array::from_fn(|place| entry[place / 2 + place % 2 * CODES / 2]);
    let ((entries, rest), to) = (row.as_chunks(), to.as_chunks_mut::<CODES>().0);
    to.iter_mut().zip(entries).for_each(|(to, entry)| *to = crossed(entry));
    if !rest.is_empty() {
        to[entries.len()] = crossed(&std::array::from_fn(|place| rest.get(place).copied().unwrap_or_default()));
    }
}
