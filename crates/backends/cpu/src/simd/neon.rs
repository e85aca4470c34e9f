//! NEON, with the dotprod and i8mm extensions of newer Arm cores.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::intrinsics::{methods, proven, sign_bits};
use super::{Dot, Simd, Vector, operators};

/// A token that proves that the CPU has NEON.
#[derive(Clone, Copy)]
pub(crate) struct Neon(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct F32x4(float32x4_t);

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

impl F32x4 {
    methods!(
        fn words(self) -> int32x4_t {
            vreinterpretq_s32_f32(self.0)
        }
        fn halves(self) -> int16x8_t {
            vreinterpretq_s16_f32(self.0)
        }
    );

    #[inline(always)]
    fn of_words(words: int32x4_t) -> Self {
        Self(proven!(vreinterpretq_f32_s32(words)))
    }
}

operators!([] F32x4, |a, b| {
    add: proven!(Self(vaddq_f32(a.0, b.0))),
    sub: proven!(Self(vsubq_f32(a.0, b.0))),
    mul: proven!(Self(vmulq_f32(a.0, b.0))),
    div: proven!(Self(vdivq_f32(a.0, b.0)))
});

impl Vector for F32x4 {
    methods!(
        fn splat(self, value: f32) -> Self {
            Self(vdupq_n_f32(value))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(vfmaq_f32(addend.0, self.0, factor.0))
        }
        fn at_least(self, floor: Self) -> Self {
            Self(vbslq_f32(vcgtq_f32(floor.0, self.0), floor.0, self.0))
        }
        fn at_most(self, ceiling: Self) -> Self {
            Self(vbslq_f32(vcltq_f32(ceiling.0, self.0), ceiling.0, self.0))
        }
        fn or_nan_of(self, other: Self) -> Self {
            Self(vbslq_f32(vceqq_f32(other.0, other.0), self.0, other.0))
        }
        fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
            Self(vbslq_f32(vcltq_f32(self.0, limit.0), then.0, otherwise.0))
        }
        fn abs(self) -> Self {
            Self(vabsq_f32(self.0))
        }
        fn sqrt(self) -> Self {
            Self(vsqrtq_f32(self.0))
        }
        fn floor(self) -> Self {
            Self(vrndmq_f32(self.0))
        }
        fn round(self) -> Self {
            Self(vrndnq_f32(self.0))
        }
        fn round_to_integers(self) -> Self {
            Self::of_words(vcvtnq_s32_f32(self.0))
        }
        fn integers_as_floats(self) -> Self {
            Self(vcvtq_f32_s32(self.words()))
        }
        fn add_integers(self, other: Self) -> Self {
            Self::of_words(vaddq_s32(self.words(), other.words()))
        }
        fn join_halves(self, upper: Self) -> Self {
            Self::of_words(vsliq_n_s32::<16>(self.words(), upper.words()))
        }
        fn scale(self, exponent: Self) -> Self {
            self * Self::of_words(vshlq_n_s32::<23>(vaddq_s32(
                vcvtnq_s32_f32(exponent.0),
                vdupq_n_s32(127),
            )))
        }
    );
}

/// `$sum` after an instruction of an `$extension`, for which there is no stable intrinsic.
macro_rules! accumulated {
    ($extension:literal, $instruction:literal, $sum:expr, $left:expr, $right:expr) => {{
        let mut sum = $sum.0;
        asm!(
            concat!(".arch_extension ", $extension),
            concat!($instruction, " {sum:v}.4s, {left:v}.16b, {right:v}.16b"),
            sum = inout(vreg) sum, left = in(vreg) $left.0, right = in(vreg) $right.0,
            options(pure, nomem, nostack, preserves_flags),
        );
        F32x4(sum)
    }};
}

impl Simd for Neon {
    type F32 = F32x4;
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;
    const DOTS: &[Dot] = &[Dot::F32, Dot::I16, Dot::I8, Dot::I8mm];

    #[inline(never)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    methods!(
        fn splat(self, value: f32) -> F32x4 {
            F32x4(vdupq_n_f32(value))
        }
        fn sum_lanes(self, vector: F32x4) -> f32 {
            vaddvq_f32(vector.0)
        }
        fn max_lane(self, vector: F32x4) -> f32 {
            vmaxvq_f32(vector.0)
        }
        fn interleave(self, a: F32x4, b: F32x4) -> [F32x4; 2] {
            [F32x4(vzip1q_f32(a.0, b.0)), F32x4(vzip2q_f32(a.0, b.0))]
        }
        fn interleave_pairs(self, a: F32x4, b: F32x4) -> [F32x4; 2] {
            let (a, b) = (vreinterpretq_f64_f32(a.0), vreinterpretq_f64_f32(b.0));
            [
                F32x4(vreinterpretq_f32_f64(vzip1q_f64(a, b))),
                F32x4(vreinterpretq_f32_f64(vzip2q_f64(a, b))),
            ]
        }
        fn swap_lanes(self, vector: F32x4, distance: usize) -> F32x4 {
            F32x4(if distance == 1 {
                vrev64q_f32(vector.0)
            } else {
                vextq_f32::<2>(vector.0, vector.0)
            })
        }
        fn align_code_pair(self, codes: F32x4, bits: usize, pair: usize) -> F32x4 {
            let upper = vshlq_s32(
                codes.words(),
                vdupq_n_s32((32 - 2 * bits * (pair + 1)) as i32),
            );
            let lower = vshlq_s32(upper, vdupq_n_s32(bits as i32 - 16));
            F32x4::of_words(vbslq_s32(vdupq_n_u32(0xffff), lower, upper))
        }
        fn scale_codes(
            self,
            codes: F32x4,
            bits: usize,
            above: usize,
            scales: F32x4,
            offsets: Option<F32x4>,
        ) -> F32x4 {
            // Flips the sign bits of all codes at once, so that the calls for the other codes share
            // this.
            let signed = veorq_s16(codes.halves(), vdupq_n_s16(sign_bits(bits)));
            let on_top = vshlq_s16(signed, vdupq_n_s16((bits * above) as i16));
            let scaled = vqrdmulhq_s16(
                vandq_s16(on_top, vdupq_n_s16(-1 << (16 - bits))),
                scales.halves(),
            );
            F32x4(vreinterpretq_f32_s16(match offsets {
                Some(offsets) => vaddq_s16(scaled, offsets.halves()),
                None => scaled,
            }))
        }
    );

    #[inline(always)]
    unsafe fn dot(self, how: Dot, sum: F32x4, left: F32x4, right: F32x4) -> F32x4 {
        // SAFETY: these touch only their registers, and the caller vouches that the CPU has them.
        unsafe {
            match how {
                Dot::F32 => left.mul_add(right, sum),
                Dot::I16 => {
                    // The lower halves of the words, then the upper ones. All rows of a tile share
                    // this shuffle.
                    let sorted =
                        vcombine_s16(vmovn_s32(right.words()), vshrn_n_s32::<16>(right.words()));
                    let first =
                        vmlal_laneq_s16::<0>(sum.words(), vget_low_s16(sorted), left.halves());
                    F32x4::of_words(vmlal_high_laneq_s16::<1>(first, sorted, left.halves()))
                }
                Dot::I8 => accumulated!("dotprod", "sdot", sum, left, right),
                Dot::U8I8 => accumulated!("i8mm", "usdot", sum, left, right),
                Dot::I8mm => accumulated!("i8mm", "usmmla", sum, left, right),
                Dot::I16Vnni | Dot::U6I8 | Dot::Bf16 => unreachable!("no target with NEON has it"),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_narrow(self, to: *mut u8, size: usize, integers: F32x4) {
        // SAFETY: `self` proves NEON, and each branch writes `size` bytes for each lane.
        unsafe {
            let halves = vmovn_s32(integers.words());
            match size {
                2 => vst1_u8(to, vreinterpret_u8_s16(halves)),
                _ => to
                    .cast::<u32>()
                    .write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_s8(vmovn_s16(
                        vcombine_s16(halves, halves),
                    )))),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u8) -> F32x4 {
        // SAFETY: `self` proves NEON, and two bytes are read for each lane.
        unsafe { F32x4::of_words(vshll_n_s16::<16>(vreinterpret_s16_u8(vld1_u8(from)))) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> F32x4 {
        let floats;
        // SAFETY: `self` proves NEON, which has this conversion, and two bytes are read for each
        // lane.
        unsafe {
            asm!(
                "fcvtl {floats:v}.4s, {halves:v}.4h",
                floats = out(vreg) floats, halves = in(vreg) vld1_u8(from),
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        F32x4(floats)
    }

    #[inline(always)]
    unsafe fn load_transposed(self, from: *const u8, stride: isize) -> [F32x4; 4] {
        // SAFETY: `self` proves NEON, and 16 bytes are read of each row.
        let row = |row: isize| unsafe { self.load(from.wrapping_offset(row * stride).cast()) };
        let upper = self.interleave(row(0), row(1));
        let lower = self.interleave(row(2), row(3));
        let [first, second] = self.interleave_pairs(upper[0], lower[0]);
        let [third, fourth] = self.interleave_pairs(upper[1], lower[1]);
        [first, second, third, fourth]
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(self, lower: *const u8, upper: *const u8) -> F32x4 {
        // SAFETY: `self` proves NEON, and one byte of each is read for each lane.
        unsafe {
            let lower = vreinterpret_s8_u32(vdup_n_u32(lower.cast::<u32>().read_unaligned()));
            let upper = vreinterpret_s8_u32(vdup_n_u32(upper.cast::<u32>().read_unaligned()));
            F32x4(vreinterpretq_f32_s16(vmovl_s8(vzip1_s8(lower, upper))))
        }
    }

    methods!(
        fn widen_bytes(self, bytes: F32x4) -> [F32x4; 2] {
            let even = vshrq_n_s16::<8>(vshlq_n_s16::<8>(bytes.halves()));
            let odd = vshrq_n_s16::<8>(bytes.halves());
            [
                F32x4(vreinterpretq_f32_s16(even)),
                F32x4(vreinterpretq_f32_s16(odd)),
            ]
        }
        fn widen_bf16_pairs(self, pairs: F32x4) -> [F32x4; 2] {
            let lower = vshlq_n_s32::<16>(pairs.words());
            let upper = vandq_s32(pairs.words(), vdupq_n_s32(-1 << 16));
            [F32x4::of_words(lower), F32x4::of_words(upper)]
        }
        fn upper_halves(self, words: F32x4) -> F32x4 {
            F32x4(vreinterpretq_f32_u32(vshrq_n_u32::<16>(
                vreinterpretq_u32_f32(words.0),
            )))
        }
    );

    #[inline(always)]
    unsafe fn load_codes(self, from: *const u8, shift: u32, mask: u32) -> F32x4 {
        // SAFETY: `self` proves NEON, and one byte is read for each lane.
        unsafe {
            let shifts = vsubq_s32(
                vld1q_s32([0, -8, -16, -24].as_ptr()),
                vdupq_n_s32(shift as i32),
            );
            let codes = vshlq_u32(vdupq_n_u32(from.cast::<u32>().read_unaligned()), shifts);
            F32x4(vcvtq_f32_u32(vandq_u32(
                codes,
                vdupq_n_u32(mask & 0xff >> shift),
            )))
        }
    }

    methods!(
        fn look_up_nibbles(self, table: F32x4, codes: F32x4) -> [F32x4; 2] {
            let table = vreinterpretq_u8_f32(table.0);
            let codes = vreinterpretq_u8_f32(codes.0);
            let lower = vqtbl1q_u8(table, vandq_u8(codes, vdupq_n_u8(0x0f)));
            let upper = vqtbl1q_u8(table, vshrq_n_u8::<4>(codes));
            [
                F32x4(vreinterpretq_f32_u8(lower)),
                F32x4(vreinterpretq_f32_u8(upper)),
            ]
        }
        fn insert_bits(self, into: F32x4, from: F32x4, shift: i32, mask: u32) -> F32x4 {
            let shifted = vshlq_u32(vreinterpretq_u32_f32(from.0), vdupq_n_s32(shift));
            let bits = vreinterpretq_s32_u32(vandq_u32(shifted, vdupq_n_u32(mask)));
            F32x4::of_words(vorrq_s32(into.words(), bits))
        }
    );

    #[inline(always)]
    unsafe fn load_i16(self, from: *const u8) -> F32x4 {
        // SAFETY: `self` proves NEON, and two bytes are read for each lane.
        unsafe { F32x4(vcvtq_f32_s32(vmovl_s16(vreinterpret_s16_u8(vld1_u8(from))))) }
    }

    #[inline(always)]
    unsafe fn load_i16_duplicated(self, from: *const u8) -> F32x4 {
        // SAFETY: `self` proves NEON, and two bytes are read for each lane.
        unsafe {
            let halves = vreinterpret_s16_u8(vld1_u8(from));
            let both = vcombine_s16(halves, halves);
            F32x4(vreinterpretq_f32_s16(vzip1q_s16(both, both)))
        }
    }

    #[inline(always)]
    unsafe fn load_first(self, from: *const f32, count: usize, fill: F32x4) -> F32x4 {
        // SAFETY: `self` proves NEON, and each branch reads `count` floats.
        unsafe {
            let pair = || {
                vcombine_f32(
                    vreinterpret_f32_u8(vld1_u8(from.cast())),
                    vget_high_f32(fill.0),
                )
            };
            match count {
                0 => fill,
                1 => F32x4(vsetq_lane_f32::<0>(from.read_unaligned(), fill.0)),
                2 => F32x4(pair()),
                3 => F32x4(vsetq_lane_f32::<2>(from.add(2).read_unaligned(), pair())),
                _ => self.load(from),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize, vector: F32x4) {
        // SAFETY: `self` proves NEON, and each branch writes `count` floats.
        unsafe {
            let pair = || vst1_u8(to.cast(), vreinterpret_u8_f32(vget_low_f32(vector.0)));
            match count {
                0 => {}
                1 => to.write_unaligned(vgetq_lane_f32::<0>(vector.0)),
                2 => pair(),
                3 => {
                    pair();
                    to.add(2).write_unaligned(vgetq_lane_f32::<2>(vector.0));
                }
                _ => self.store(to, vector),
            }
        }
    }
}
