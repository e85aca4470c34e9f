//! The types of KV cache, and the dot product that each is multiplied with.
//!
//! As in GEMM, a product takes two 32-bit *words*, which hold one `f32` or two 16-bit terms.

use schwann_ir::DType;

use crate::simd::{Dot, Simd, Vector};

pub(super) trait Format {
    const STORED: DType;
    const DOT: Dot;

    /// Whether rows are integer codes, followed by their scale.
    const IS_QUANTIZED: bool = matches!(Self::STORED, DType::I8);
    /// The bytes of a stored element.
    const BYTES: usize = match Self::STORED {
        DType::I8 => 1,
        DType::BF16 => 2,
        _ => 4,
    };
    /// The terms in a word.
    const TERMS: usize = if matches!(Self::DOT, Dot::F32) { 1 } else { 2 };
    /// The words that four stored bytes become.
    const WIDENING: usize = 4 / Self::BYTES / Self::TERMS;

    /// Word `index` of those that four `stored` bytes of a key become.
    #[inline(always)]
    fn key_word<S: Simd>(simd: S, stored: S::F32, index: usize) -> S::F32 {
        if Self::IS_QUANTIZED {
            simd.widen_bytes(stored)[index]
        } else if Self::WIDENING == 2 {
            simd.widen_bf16_pairs(stored)[index]
        } else {
            stored
        }
    }

    /// The words for a vector of columns of the values. With two terms, each word pairs the token
    /// at `first` with that at `second`.
    ///
    /// # Safety
    /// An element for each lane must be readable at both.
    #[inline(always)]
    unsafe fn value_word<S: Simd>(simd: S, first: *const u8, second: *const u8) -> S::F32 {
        // SAFETY: each branch reads one element for each lane.
        unsafe {
            match (Self::STORED, Self::TERMS) {
                (DType::I8, _) => simd.load_i8_pairs(first, second),
                (DType::BF16, 2) => simd
                    .load_i16_duplicated(first)
                    .join_halves(simd.load_i16_duplicated(second)),
                (DType::BF16, _) => simd.load_bf16(first),
                _ => simd.load(first.cast()),
            }
        }
    }

    /// Turns a row of `len` floats, which is whole vectors, into words in place. Returns the scale
    /// that their products have to be multiplied by.
    ///
    /// # Safety
    /// The row must be writable.
    #[inline(always)]
    unsafe fn narrow<S: Simd>(simd: S, row: *mut f32, len: usize) -> f32 {
        // SAFETY: each vector is read before the narrower one is written, no further on.
        unsafe {
            if Self::IS_QUANTIZED {
                return quantize(simd, row, len);
            }
            if Self::TERMS == 2 {
                for at in (0..len).step_by(S::LANES) {
                    simd.store_bf16(row.cast::<u8>().add(2 * at), simd.load(row.add(at)));
                }
            }
        }
        1.0
    }

    /// Turns a row of queries into words that match those of the keys, as [`Format::narrow`] does.
    ///
    /// # Safety
    /// The row must be writable.
    #[inline(always)]
    unsafe fn narrow_query<S: Simd>(simd: S, row: *mut f32, len: usize) -> f32 {
        // SAFETY: the caller vouches for the row, in which there are then `len` terms.
        unsafe {
            let scale = Self::narrow(simd, row, len);
            if Self::IS_QUANTIZED {
                // Four bytes of a key are widened to the even ones and the odd ones.
                for four in std::slice::from_raw_parts_mut(row.cast::<[i16; 4]>(), len / 4) {
                    *four = [four[0], four[2], four[1], four[3]];
                }
            }
            scale
        }
    }
}

/// Rounds a row to `i16` in place, and returns its scale, which is NaN unless all of it is finite.
///
/// # Safety
/// `len` floats, which are whole vectors, must be writable at `row`.
#[inline(always)]
unsafe fn quantize<S: Simd>(simd: S, row: *mut f32, len: usize) -> f32 {
    const LIMIT: f32 = i16::MAX as f32;
    /// The reciprocal of a smaller scale could overflow.
    const LEAST: f32 = 1e-30;
    let zero = simd.splat(0.0);
    let mut largest = simd.splat(LEAST);
    let mut zero_or_nan = zero;
    // SAFETY: each vector is read before the narrower one is written, no further on.
    unsafe {
        for at in (0..len).step_by(S::LANES) {
            let vector = simd.load(row.add(at));
            largest = largest.at_least(vector.abs());
            zero_or_nan = zero_or_nan + vector * zero;
        }
        let largest = simd.max_lane(largest);
        let factor = simd.splat(LIMIT / largest);
        for at in (0..len).step_by(S::LANES) {
            let integers = (simd.load(row.add(at)) * factor).round_to_integers();
            simd.store_narrow(row.cast::<u8>().add(2 * at), 2, integers);
        }
        largest / LIMIT + simd.sum_lanes(zero_or_nan)
    }
}

macro_rules! formats {
    ($($(#[$doc:meta])* $name:ident: $stored:ident, $dot:ident;)*) => {$(
        $(#[$doc])*
        pub(super) struct $name;

        impl Format for $name {
            const STORED: DType = DType::$stored;
            const DOT: Dot = Dot::$dot;
        }
    )*};
}

formats! {
    Float: F32, F32;
    /// `bfloat16` keys and values in `f32` arithmetic.
    WidenedBf16: BF16, F32;
    /// Queries and weights are rounded to `bfloat16` too.
    Bf16: BF16, Bf16;
    /// Queries and weights are rounded to `i16`, and the sums are exact.
    Int8: I8, I16;
    /// As [`Int8`], in one instruction.
    Int8Vnni: I8, I16Vnni;
}
