//! The integer sums of one block, by each of the dot products for bytes. `dot` should always be a
//! constant.
//!
//! With [`Dot::I8mm`], the first vector of a pair of rows sums two columns for both rows, and the
//! second the other two columns. An odd last row uses [`Dot::U8I8`].

use super::{MAX_TILE_VECTORS, Tile};
use crate::simd::{Dot, Simd};

/// The sums before the first product. Unsigned codes start from the word `correction` of each row.
///
/// # Safety
/// The rows must have that word.
#[inline(always)]
pub(super) unsafe fn initial_sums<S: Simd, const ROWS: usize>(
    simd: S,
    dot: Dot,
    left: &[*const f32; ROWS],
    correction: usize,
) -> Tile<S, ROWS> {
    let mut sums = [[simd.splat(0.0); MAX_TILE_VECTORS]; ROWS];
    if dot != Dot::I8 {
        for (sums, left) in sums.iter_mut().zip(left) {
            // SAFETY: the caller vouches for the word.
            sums.fill(simd.splat(unsafe { *left.add(correction) }));
        }
    }
    if dot == Dot::I8mm {
        for pair in sums.as_chunks_mut::<2>().0 {
            *pair = [[simd.interleave(pair[0][0], pair[1][0])[0]; MAX_TILE_VECTORS]; 2];
        }
    }
    sums
}

/// Adds the products of the words `k` and `k + 1` of each row with `width` vectors of `codes`.
///
/// # Safety
/// The rows must have these words, and the CPU `dot`.
#[inline(always)]
pub(super) unsafe fn add_two_words<S: Simd, const ROWS: usize>(
    simd: S,
    dot: Dot,
    sums: &mut Tile<S, ROWS>,
    left: &[*const f32; ROWS],
    k: usize,
    codes: &Tile<S, 2>,
    width: usize,
) {
    // SAFETY: the caller vouches for the words and the instructions.
    unsafe {
        match dot {
            Dot::U6I8 => {
                for (sums, left) in sums.iter_mut().zip(left) {
                    let words = [simd.splat(*left.add(k)), simd.splat(*left.add(k + 1))];
                    for (vector, sum) in sums[..width].iter_mut().enumerate() {
                        *sum = simd.dot_six_bits(*sum, [codes[0][vector], codes[1][vector]], words);
                    }
                }
            }
            Dot::I8mm => {
                let zero = simd.splat(0.0);
                let (pairs, odd) = sums.as_chunks_mut::<2>();
                for (pair, [upper, lower]) in pairs.iter_mut().zip(left.as_chunks().0) {
                    let upper = simd.load_first(upper.add(k), 2, zero);
                    let lower = simd.load_first(lower.add(k), 2, zero);
                    let [rows, _] = simd.interleave_pairs(upper, lower);
                    for vector in 0..width {
                        let columns = simd.interleave(codes[0][vector], codes[1][vector]);
                        for (sums, columns) in pair.iter_mut().zip(columns) {
                            sums[vector] = simd.dot(dot, sums[vector], columns, rows);
                        }
                    }
                }
                let last = &left[ROWS - 1..];
                add_word(simd, Dot::U8I8, odd, last, k, &codes[0][..width]);
                add_word(simd, Dot::U8I8, odd, last, k + 1, &codes[1][..width]);
            }
            _ => {
                add_word(simd, dot, sums, left, k, &codes[0][..width]);
                add_word(simd, dot, sums, left, k + 1, &codes[1][..width]);
            }
        }
    }
}

/// Gives each row its own sums again.
#[inline(always)]
pub(super) fn finish_sums<S: Simd, const ROWS: usize>(
    simd: S,
    dot: Dot,
    sums: &mut Tile<S, ROWS>,
    width: usize,
) {
    if dot != Dot::I8mm {
        return;
    }
    for [upper, lower] in sums.as_chunks_mut().0 {
        for vector in 0..width {
            let [first, second] = simd.interleave(upper[vector], lower[vector]);
            [upper[vector], lower[vector]] = simd.interleave(first, second);
        }
    }
}

#[inline(always)]
unsafe fn add_word<S: Simd>(
    simd: S,
    dot: Dot,
    sums: &mut [[S::F32; MAX_TILE_VECTORS]],
    left: &[*const f32],
    k: usize,
    codes: &[S::F32],
) {
    for (sums, left) in sums.iter_mut().zip(left) {
        // SAFETY: the row has this word, and the CPU the dot product.
        unsafe {
            let word = simd.splat(*left.add(k));
            for (sum, &codes) in sums.iter_mut().zip(codes) {
                *sum = simd.dot(dot, *sum, codes, word);
            }
        }
    }
}
