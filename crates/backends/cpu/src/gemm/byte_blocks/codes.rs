//! Turns the stored codes of a panel into the bytes that a dot product takes.
//!
//! An *entry* is 32 bits of one column's codes, and a *group* is the fewest entries that hold the
//! codes of whole pairs of words.

use schwann_ir::ops::Dequantize;

use super::{MAX_TILE_VECTORS, Tile};
use crate::simd::{Dot, MAX_LANES, Simd};

/// The byte for each value of a code's upper four bits, repeated to fill a vector.
pub(super) struct LevelTable([u8; 4 * MAX_LANES]);

impl LevelTable {
    pub fn new(codes: Dequantize, dot: Dot) -> Self {
        let flipped = if dot == Dot::I8 { 0x80 } else { 0 };
        assert!(codes.level_bits() <= byte_bits(dot));
        Self(std::array::from_fn(|index| {
            let index = index % 16;
            let level = match codes.levels {
                Some(levels) => levels.table()[index] << (byte_bits(dot) - codes.level_bits()),
                None => (index as u8) << (byte_bits(dot) - 4),
            };
            level ^ flipped
        }))
    }

    #[inline(always)]
    pub fn load<S: Simd>(&self, simd: S) -> S::F32 {
        // SAFETY: the table fills the widest vector.
        unsafe { simd.load(self.0.as_ptr().cast()) }
    }
}

/// The bits of a byte that `dot` can take. A level is at their top.
#[inline(always)]
fn byte_bits(dot: Dot) -> usize {
    if dot == Dot::U6I8 { 6 } else { 8 }
}

/// The pairs of words of K in a group of codes with so many `bits`.
pub(super) const fn pairs_in_group(bits: usize) -> usize {
    match bits {
        5 => 4,
        6 => 2,
        _ => 1,
    }
}

pub(super) const fn entries_in_group(bits: usize) -> usize {
    pairs_in_group(bits) * bits / 4
}

/// Expands so many `groups` of a whole panel to a byte for each code.
///
/// # Safety
/// The panel must have these groups, and `to` room for their bytes.
#[inline(always)]
pub(super) unsafe fn expand<S: Simd, const BITS: usize>(
    simd: S,
    dot: Dot,
    table: S::F32,
    mut to: *mut f32,
    from: *const f32,
    groups: usize,
) {
    let nr = S::TILE_VECTORS * S::LANES;
    for group in 0..groups {
        for pair in 0..pairs_in_group(BITS) {
            // SAFETY: the caller vouches for both sides.
            unsafe {
                let codes = from.add(group * entries_in_group(BITS) * nr);
                for word in two_words::<S, BITS>(simd, dot, table, codes, pair, S::TILE_VECTORS) {
                    for &bytes in &word[..S::TILE_VECTORS] {
                        simd.store(to, bytes);
                        to = to.add(S::LANES);
                    }
                }
            }
        }
    }
}

/// The bytes of `width` vectors of columns, for a `pair` of words of the group at `group`.
///
/// # Safety
/// The panel must have that group and those columns.
#[inline(always)]
pub(super) unsafe fn two_words<S: Simd, const BITS: usize>(
    simd: S,
    dot: Dot,
    table: S::F32,
    group: *const f32,
    pair: usize,
    width: usize,
) -> Tile<S, 2> {
    let nr = S::TILE_VECTORS * S::LANES;
    let mut words = [[simd.splat(0.0); MAX_TILE_VECTORS]; 2];
    #[expect(clippy::needless_range_loop, reason = "it indexes both words")]
    for vector in 0..width {
        // SAFETY: the caller vouches for the entries.
        let (first, last) = unsafe {
            let entries = group.add(vector * S::LANES);
            let last = entries.add((entries_in_group(BITS) - 1) * nr);
            (simd.load(entries.add(pair * nr)), simd.load(last))
        };
        let mut bytes = match BITS {
            8 => [first, last],
            _ => simd.look_up_nibbles(table, first),
        };
        if matches!(BITS, 5 | 6) {
            let lower_bits = BITS - 4;
            let place = byte_bits(dot) - BITS;
            let mask = (0x0101_0101 * ((1 << lower_bits) - 1)) << place;
            for (word, bytes) in bytes.iter_mut().enumerate() {
                let shift = place as i32 - ((2 * pair + word) * lower_bits) as i32;
                *bytes = simd.insert_bits(*bytes, last, shift, mask);
            }
        }
        [words[0][vector], words[1][vector]] = bytes;
    }
    words
}
