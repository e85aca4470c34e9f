//! The SIMD layer. Holding a [`Simd`] token or a [`Vector`] proves that the CPU has the
//! instructions, so arithmetic is safe; only memory access is not.
//!
//! Generic code gets the instructions by being inlined into [`Simd::vectorize`], so it is all
//! `#[inline(always)]`.

mod group;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod intrinsics;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod target;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, Div, Mul, Sub};

pub(crate) use group::Group;
pub use isa::Isa;
pub(crate) use isa::{Token, dispatch};
#[cfg(test)]
pub(crate) use portable::Portable;
pub(crate) use schwann_runtime::float_mode::{unless_subnormal, with_subnormals_flushed};
pub(crate) use target::Dot;
pub use target::Target;

/// The most lanes of any vector.
pub(crate) const MAX_LANES: usize = 16;

/// The bytes in a cache line.
pub(crate) const CACHE_LINE: usize = 64;

/// A vector of `f32`, with lane-wise arithmetic. For the methods on integers, a lane holds the
/// bits of an `i32`.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// A vector like this one with `value` in every lane.
    fn splat(self, value: f32) -> Self;
    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger of this and `floor`; this where either is NaN.
    fn at_least(self, floor: Self) -> Self;
    /// The smaller of this and `ceiling`; this where either is NaN.
    fn at_most(self, ceiling: Self) -> Self;
    /// NaN where `other` is, else this.
    fn or_nan_of(self, other: Self) -> Self;
    /// `then` where this is less than `limit`, else `otherwise`.
    fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    /// The nearest whole number, ties to even.
    fn round(self) -> Self;
    /// `self * 2^exponent`, for whole exponents from -127, which gives 0, to 128, which gives
    /// infinity.
    fn scale(self, exponent: Self) -> Self;
    /// The nearest integers, ties to even; any value where there is none.
    fn round_to_integers(self) -> Self;
    fn integers_as_floats(self) -> Self;
    /// Adds the lanes as `i32`, wrapping.
    fn add_integers(self, other: Self) -> Self;
    /// The lower 16 bits of each lane, with those of `upper` above them.
    fn join_halves(self, upper: Self) -> Self;
}

/// An instruction set.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    type F32: Vector;
    const LANES: usize;
    /// The vectors in one row of the GEMM microkernel's tile.
    const TILE_VECTORS: usize;
    /// The dot products that some CPUs with this instruction set have.
    const DOTS: &[Dot];

    /// Runs `work` in a function of its own that may use the instructions.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;
    fn splat(self, value: f32) -> Self::F32;
    fn sum_lanes(self, vector: Self::F32) -> f32;
    /// The largest lane; any value if one is NaN.
    fn max_lane(self, vector: Self::F32) -> f32;
    /// Interleaves the lanes of `a` and `b`: first their lower halves, then their upper halves.
    fn interleave(self, a: Self::F32, b: Self::F32) -> [Self::F32; 2];
    /// Interleaves `a` and `b` two lanes at a time.
    #[inline(always)]
    fn interleave_pairs(self, a: Self::F32, b: Self::F32) -> [Self::F32; 2] {
        let mut lanes = [[0.0; MAX_LANES]; 2];
        let mut result = [[0.0; MAX_LANES]; 2];
        // SAFETY: each array holds a vector.
        unsafe {
            self.store(lanes[0].as_mut_ptr(), a);
            self.store(lanes[1].as_mut_ptr(), b);
            for place in 0..2 * Self::LANES {
                result[place / Self::LANES][place % Self::LANES] =
                    lanes[place / 2 % 2][place / 4 * 2 + place % 2];
            }
            [self.load(result[0].as_ptr()), self.load(result[1].as_ptr())]
        }
    }

    /// Exchanges each lane with the one whose index differs in the bit `distance`.
    fn swap_lanes(self, vector: Self::F32, distance: usize) -> Self::F32;

    /// Each lane holds codes of `bits` bits. Moves code `2 * pair` to the top of the lane's lower
    /// half, and the next code to the top of its upper half. The bits below them may be anything.
    /// `bits` and `pair` should be constants.
    fn align_code_pair(self, codes: Self::F32, bits: usize, pair: usize) -> Self::F32;

    /// Dequantizes one code of `bits` bits, 4 or 8, in each half of each lane: the code that has
    /// `above` others above it. The result is the `i16` nearest to
    /// `(code / 2^(bits - 1) - 1) * scale + offset`, where `scales` and `offsets` hold an `i16` in
    /// the same place.
    fn scale_codes(
        self,
        codes: Self::F32,
        bits: usize,
        above: usize,
        scales: Self::F32,
        offsets: Option<Self::F32>,
    ) -> Self::F32;

    /// Looks up the lower and the upper four bits of each byte in `table`, which repeats its 16
    /// bytes.
    fn look_up_nibbles(self, table: Self::F32, codes: Self::F32) -> [Self::F32; 2];

    /// `into | from << shift & mask` in each lane. A negative shift goes right. `shift` and `mask`
    /// should be constants.
    fn insert_bits(self, into: Self::F32, from: Self::F32, shift: i32, mask: u32) -> Self::F32;

    /// [`Dot::U6I8`], for an instruction set that has it: in each lane, `sum` plus four times the
    /// products of two words of `levels` with two words of `bytes`.
    fn dot_six_bits(
        self,
        _sum: Self::F32,
        _levels: [Self::F32; 2],
        _bytes: [Self::F32; 2],
    ) -> Self::F32 {
        unreachable!("no target with this instruction set has it")
    }

    /// In each lane, `sum` plus the products of the words `left` and `right`. `how` should be a
    /// constant. For [`Dot::I16`], `left` has one word in all lanes.
    ///
    /// # Safety
    /// `how` must come from the target of an [`Isa`] with this token.
    unsafe fn dot(self, how: Dot, sum: Self::F32, left: Self::F32, right: Self::F32) -> Self::F32;

    /// Writes the lowest `size` bytes, 1 or 2, of each integer.
    ///
    /// # Safety
    /// That many bytes for each lane must be writable at `to`.
    unsafe fn store_narrow(self, to: *mut u8, size: usize, integers: Self::F32);

    /// Reads a `bfloat16` for each lane.
    ///
    /// # Safety
    /// That many elements must be readable at `from`.
    unsafe fn load_bf16(self, from: *const u8) -> Self::F32;

    /// Reads a `float16` for each lane.
    ///
    /// # Safety
    /// That many elements must be readable at `from`.
    unsafe fn load_f16(self, from: *const u8) -> Self::F32;

    /// Reads four 32-bit words for each lane, from rows that are `stride` bytes apart. Vector `i`
    /// holds word `i` of every row.
    ///
    /// # Safety
    /// 16 bytes of that many rows must be readable.
    unsafe fn load_transposed(self, from: *const u8, stride: isize) -> [Self::F32; 4];

    /// Reads an `i8` for each lane from both places, as the `i16` in its lower and its upper half.
    ///
    /// # Safety
    /// That many elements must be readable at both.
    unsafe fn load_i8_pairs(self, lower: *const u8, upper: *const u8) -> Self::F32;

    /// Each lane holds four `i8`. Gives the even ones as two `i16`, and then the odd ones.
    fn widen_bytes(self, bytes: Self::F32) -> [Self::F32; 2];

    /// Each lane holds two `bfloat16`. Gives the lower ones as `f32`, and then the upper ones.
    fn widen_bf16_pairs(self, pairs: Self::F32) -> [Self::F32; 2];

    /// Writes the nearest `bfloat16` of each lane, ties away from zero.
    ///
    /// # Safety
    /// That many elements must be writable at `to`.
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u8, vector: Self::F32) {
        let half = self.splat(f32::from_bits(0x8000));
        let rounded = vector.add_integers(half).or_nan_of(vector);
        // SAFETY: two bytes are written for each lane.
        unsafe { self.store_narrow(to, 2, self.upper_halves(rounded)) }
    }

    /// Moves the upper 16 bits of each lane down.
    fn upper_halves(self, words: Self::F32) -> Self::F32;

    /// Reads a byte for each lane, and gives `byte >> shift & mask` as a float.
    ///
    /// # Safety
    /// That many elements must be readable at `from`.
    unsafe fn load_codes(self, from: *const u8, shift: u32, mask: u32) -> Self::F32;

    /// Reads an `i16` for each lane, as a float.
    ///
    /// # Safety
    /// That many elements must be readable at `from`.
    unsafe fn load_i16(self, from: *const u8) -> Self::F32;

    /// Reads an `i16` for each lane, into both its halves.
    ///
    /// # Safety
    /// That many elements must be readable at `from`.
    unsafe fn load_i16_duplicated(self, from: *const u8) -> Self::F32;

    /// Reads `count` lanes, at most all, and takes the rest from `fill`.
    ///
    /// # Safety
    /// `count` floats at `from` must be readable.
    unsafe fn load_first(self, from: *const f32, count: usize, fill: Self::F32) -> Self::F32;

    /// Writes `count` lanes, at most all.
    ///
    /// # Safety
    /// `count` floats at `to` must be writable.
    unsafe fn store_first(self, to: *mut f32, count: usize, vector: Self::F32);

    /// # Safety
    /// A whole vector at `from` must be readable.
    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Self::F32 {
        // SAFETY: a vector is nothing but its lanes, and `self` proves that it may exist.
        unsafe { from.cast::<Self::F32>().read_unaligned() }
    }

    /// # Safety
    /// A whole vector at `to` must be writable.
    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: Self::F32) {
        // SAFETY: a vector is nothing but its lanes.
        unsafe { to.cast::<Self::F32>().write_unaligned(vector) }
    }

    /// Reads a vector of which only the first `count` lanes need exist; the others become zero.
    ///
    /// # Safety
    /// `count` floats at `from`, or a whole vector if that is less, must be readable.
    #[inline(always)]
    unsafe fn load_upto(self, from: *const f32, count: usize) -> Self::F32 {
        // SAFETY: neither reads more than the caller vouches for.
        unsafe {
            if count >= Self::LANES {
                self.load(from)
            } else {
                self.load_first(from, count, self.splat(0.0))
            }
        }
    }

    /// Writes at most `count` lanes.
    ///
    /// # Safety
    /// `count` floats at `to`, or a whole vector if that is less, must be writable.
    #[inline(always)]
    unsafe fn store_upto(self, to: *mut f32, count: usize, vector: Self::F32) {
        // SAFETY: neither writes more than the caller vouches for.
        unsafe {
            if count >= Self::LANES {
                self.store(to, vector)
            } else {
                self.store_first(to, count, vector)
            }
        }
    }
}

/// Whether `dot` is among [`Simd::DOTS`].
pub(crate) const fn has_dot<S: Simd>(dot: Dot) -> bool {
    let mut index = 0;
    while index < S::DOTS.len() && S::DOTS[index] as u8 != dot as u8 {
        index += 1;
    }
    index < S::DOTS.len()
}

/// Prefetches the cache line at `address`, which need not be valid, into L1.
#[inline(always)]
pub(crate) fn prefetch_l1(address: *const u8) {
    prefetch::<3>(address);
}

/// Prefetches the cache line at `address`, which need not be valid, into L2.
#[inline(always)]
pub(crate) fn prefetch_l2(address: *const u8) {
    prefetch::<2>(address);
}

#[inline(always)]
fn prefetch<const LOCALITY: i32>(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<LOCALITY>(_address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        match LOCALITY {
            3 => {
                std::arch::asm!(
                    "prfm pldl1keep, [{}]",
                    in(reg) _address,
                    options(readonly, nostack, preserves_flags),
                )
            }
            _ => {
                std::arch::asm!(
                    "prfm pldl2keep, [{}]",
                    in(reg) _address,
                    options(readonly, nostack, preserves_flags),
                )
            }
        }
    }
}

/// Implements the four operators for `$vector`, given how to apply one to `$a` and `$b`.
macro_rules! operators {
    (
        [$($generics:tt)*] $vector:ty,
        |$a:ident, $b:ident| { add: $add:expr, sub: $sub:expr, mul: $mul:expr, div: $div:expr }
    ) => {
        $crate::simd::operators!(@one [$($generics)*] $vector, Add add |$a, $b| $add);
        $crate::simd::operators!(@one [$($generics)*] $vector, Sub sub |$a, $b| $sub);
        $crate::simd::operators!(@one [$($generics)*] $vector, Mul mul |$a, $b| $mul);
        $crate::simd::operators!(@one [$($generics)*] $vector, Div div |$a, $b| $div);
    };
    (
        @one [$($generics:tt)*] $vector:ty,
        $trait:ident $method:ident |$a:ident, $b:ident| $body:expr
    ) => {
        impl<$($generics)*> std::ops::$trait for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, $b: Self) -> Self {
                let $a = self;
                $body
            }
        }
    };
}
pub(crate) use operators;
