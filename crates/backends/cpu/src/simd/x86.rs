//! AVX2 and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use super::intrinsics::{methods, proven, sign_bits};
use super::{Dot, Simd, Vector, operators};

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

/// `$sum` after an instruction that accumulates into it. As intrinsics these would need functions
/// of their own, and the compiler would reorder the two-step form until its products no longer fit
/// the registers.
macro_rules! accumulated {
    (
        $class:ident, $sum:expr, $left:expr, $right:expr,
        $($instruction:literal),+ $(; $product:ident)?
    ) => {{
        let mut sum = $sum;
        asm!(
            $($instruction),+,
            sum = inout($class) sum,
            left = in($class) $left,
            right = in($class) $right,
            $($product = out($class) _,)?
            options(pure, nomem, nostack, preserves_flags),
        );
        sum
    }};
}

/// A token that proves that the CPU has AVX2 and FMA.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct F32x8(__m256);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let has_floats = is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (has_floats && is_x86_feature_detected!("avx2")).then_some(Self(()))
    }

    methods!(
        fn mask(self, count: usize) -> __m256i {
            _mm256_cmpgt_epi32(
                _mm256_set1_epi32(count as i32),
                _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
            )
        }
    );
}

operators!([] F32x8, |a, b| {
    add: proven!(Self(_mm256_add_ps(a.0, b.0))),
    sub: proven!(Self(_mm256_sub_ps(a.0, b.0))),
    mul: proven!(Self(_mm256_mul_ps(a.0, b.0))),
    div: proven!(Self(_mm256_div_ps(a.0, b.0)))
});

impl Vector for F32x8 {
    methods!(
        fn splat(self, value: f32) -> Self {
            Self(_mm256_set1_ps(value))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(_mm256_fmadd_ps(self.0, factor.0, addend.0))
        }
        fn at_least(self, floor: Self) -> Self {
            Self(_mm256_max_ps(floor.0, self.0))
        }
        fn at_most(self, ceiling: Self) -> Self {
            Self(_mm256_min_ps(ceiling.0, self.0))
        }
        fn or_nan_of(self, other: Self) -> Self {
            Self(_mm256_blendv_ps(
                self.0,
                other.0,
                _mm256_cmp_ps::<_CMP_UNORD_Q>(other.0, other.0),
            ))
        }
        fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm256_blendv_ps(
                otherwise.0,
                then.0,
                _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, limit.0),
            ))
        }
        fn abs(self) -> Self {
            Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0))
        }
        fn sqrt(self) -> Self {
            Self(_mm256_sqrt_ps(self.0))
        }
        fn floor(self) -> Self {
            Self(_mm256_floor_ps(self.0))
        }
        fn round(self) -> Self {
            Self(_mm256_round_ps::<NEAREST>(self.0))
        }
        fn round_to_integers(self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_cvtps_epi32(self.0)))
        }
        fn join_halves(self, upper: Self) -> Self {
            let raised = _mm256_slli_epi32::<16>(_mm256_castps_si256(upper.0));
            Self(_mm256_castsi256_ps(_mm256_blend_epi16::<0xaa>(
                _mm256_castps_si256(self.0),
                raised,
            )))
        }
        fn integers_as_floats(self) -> Self {
            Self(_mm256_cvtepi32_ps(_mm256_castps_si256(self.0)))
        }
        fn add_integers(self, other: Self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_add_epi32(
                _mm256_castps_si256(self.0),
                _mm256_castps_si256(other.0),
            )))
        }
        fn scale(self, exponent: Self) -> Self {
            let biased = _mm256_add_epi32(_mm256_cvtps_epi32(exponent.0), _mm256_set1_epi32(127));
            self * Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(biased)))
        }
    );
}

impl Simd for Avx2 {
    type F32 = F32x8;
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    const DOTS: &[Dot] = &[Dot::F32, Dot::I16, Dot::I16Vnni, Dot::U6I8, Dot::U8I8];

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        proven!(enabled(work))
    }

    methods!(
        fn splat(self, value: f32) -> F32x8 {
            F32x8(_mm256_set1_ps(value))
        }
        fn sum_lanes(self, vector: F32x8) -> f32 {
            let four = _mm_add_ps(
                _mm256_castps256_ps128(vector.0),
                _mm256_extractf128_ps::<1>(vector.0),
            );
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn max_lane(self, vector: F32x8) -> f32 {
            let four = _mm_max_ps(
                _mm256_castps256_ps128(vector.0),
                _mm256_extractf128_ps::<1>(vector.0),
            );
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn interleave(self, a: F32x8, b: F32x8) -> [F32x8; 2] {
            let (low, high) = (_mm256_unpacklo_ps(a.0, b.0), _mm256_unpackhi_ps(a.0, b.0));
            [
                F32x8(_mm256_permute2f128_ps::<0x20>(low, high)),
                F32x8(_mm256_permute2f128_ps::<0x31>(low, high)),
            ]
        }
        fn swap_lanes(self, vector: F32x8, distance: usize) -> F32x8 {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            F32x8(_mm256_permutevar8x32_ps(
                vector.0,
                _mm256_xor_si256(lanes, _mm256_set1_epi32(distance as i32)),
            ))
        }
    );

    #[inline(always)]
    unsafe fn dot(self, how: Dot, sum: F32x8, left: F32x8, right: F32x8) -> F32x8 {
        #[inline]
        #[target_feature(enable = "avx2,fma,f16c")]
        unsafe fn enabled(how: Dot, s: __m256, l: __m256, r: __m256) -> __m256 {
            // SAFETY: these touch only their registers, and the caller vouches that the CPU has
            // them.
            unsafe {
                match how {
                    Dot::F32 => _mm256_fmadd_ps(l, r, s),
                    Dot::I16 => accumulated!(
                        ymm_reg, s, l, r,
                        "vpmaddwd {product}, {left}, {right}",
                        "vpaddd {sum}, {sum}, {product}"; product
                    ),
                    Dot::I16Vnni => {
                        accumulated!(ymm_reg, s, l, r, "{{vex}} vpdpwssd {sum}, {left}, {right}")
                    }
                    Dot::U8I8 => {
                        accumulated!(ymm_reg, s, l, r, "{{vex}} vpdpbusd {sum}, {left}, {right}")
                    }
                    Dot::Bf16 | Dot::I8 | Dot::I8mm | Dot::U6I8 => {
                        unreachable!("no target with AVX2 has it for one word")
                    }
                }
            }
        }
        // SAFETY: `self` proves AVX2, and the caller the rest.
        F32x8(unsafe { enabled(how, sum.0, left.0, right.0) })
    }

    #[inline(always)]
    unsafe fn store_narrow(self, to: *mut u8, size: usize, integers: F32x8) {
        // SAFETY: `self` proves AVX2, and each branch writes `size` bytes for each lane.
        unsafe {
            let integers = _mm256_and_si256(
                _mm256_castps_si256(integers.0),
                _mm256_set1_epi32((1 << (8 * size)) - 1),
            );
            let halves = _mm_packus_epi32(
                _mm256_castsi256_si128(integers),
                _mm256_extracti128_si256::<1>(integers),
            );
            match size {
                2 => _mm_storeu_si128(to.cast(), halves),
                _ => _mm_storeu_si64(to, _mm_packus_epi16(halves, halves)),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u8) -> F32x8 {
        // SAFETY: `self` proves AVX2, and two bytes are read for each lane.
        unsafe {
            F32x8(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(
                _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())),
            )))
        }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> F32x8 {
        // SAFETY: `self` proves F16C, and two bytes are read for each lane.
        unsafe { F32x8(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_transposed(self, from: *const u8, stride: isize) -> [F32x8; 4] {
        // SAFETY: `self` proves AVX2, and 16 bytes are read of each row.
        unsafe {
            // The loads place whole rows, so what is left is a 4x4 transpose in each 128 bits.
            let mut rows = [_mm256_setzero_ps(); 4];
            let apart = stride.wrapping_mul(4);
            let mut first = from;
            for vector in &mut rows {
                *vector = _mm256_loadu2_m128(first.wrapping_offset(apart).cast(), first.cast());
                first = first.wrapping_offset(stride);
            }
            let low = [
                _mm256_unpacklo_ps(rows[0], rows[1]),
                _mm256_unpacklo_ps(rows[2], rows[3]),
            ];
            let high = [
                _mm256_unpackhi_ps(rows[0], rows[1]),
                _mm256_unpackhi_ps(rows[2], rows[3]),
            ];
            [
                F32x8(_mm256_shuffle_ps::<0x44>(low[0], low[1])),
                F32x8(_mm256_shuffle_ps::<0xee>(low[0], low[1])),
                F32x8(_mm256_shuffle_ps::<0x44>(high[0], high[1])),
                F32x8(_mm256_shuffle_ps::<0xee>(high[0], high[1])),
            ]
        }
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(self, lower: *const u8, upper: *const u8) -> F32x8 {
        // SAFETY: `self` proves AVX2, and one byte of each is read for each lane.
        unsafe {
            let pairs = _mm_unpacklo_epi8(_mm_loadu_si64(lower), _mm_loadu_si64(upper));
            F32x8(_mm256_castsi256_ps(_mm256_cvtepi8_epi16(pairs)))
        }
    }

    methods!(
        fn widen_bytes(self, bytes: F32x8) -> [F32x8; 2] {
            let bytes = _mm256_castps_si256(bytes.0);
            let even = _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(bytes));
            let odd = _mm256_srai_epi16::<8>(bytes);
            [
                F32x8(_mm256_castsi256_ps(even)),
                F32x8(_mm256_castsi256_ps(odd)),
            ]
        }
        fn widen_bf16_pairs(self, pairs: F32x8) -> [F32x8; 2] {
            let pairs = _mm256_castps_si256(pairs.0);
            let lower = _mm256_slli_epi32::<16>(pairs);
            let upper = _mm256_and_si256(pairs, _mm256_set1_epi32(-1 << 16));
            [
                F32x8(_mm256_castsi256_ps(lower)),
                F32x8(_mm256_castsi256_ps(upper)),
            ]
        }
        fn upper_halves(self, words: F32x8) -> F32x8 {
            let words = _mm256_castps_si256(words.0);
            F32x8(_mm256_castsi256_ps(_mm256_srli_epi32::<16>(words)))
        }
    );

    #[inline(always)]
    unsafe fn load_codes(self, from: *const u8, shift: u32, mask: u32) -> F32x8 {
        // SAFETY: `self` proves AVX2, and one byte is read for each lane.
        unsafe {
            let shifted = _mm256_srl_epi32(
                _mm256_cvtepu8_epi32(_mm_loadu_si64(from)),
                _mm_cvtsi32_si128(shift as i32),
            );
            F32x8(_mm256_cvtepi32_ps(_mm256_and_si256(
                shifted,
                _mm256_set1_epi32(mask as i32),
            )))
        }
    }

    methods!(
        fn look_up_nibbles(self, table: F32x8, codes: F32x8) -> [F32x8; 2] {
            let table = _mm256_castps_si256(table.0);
            let codes = _mm256_castps_si256(codes.0);
            let mask = _mm256_set1_epi8(0x0f);
            let lower = _mm256_and_si256(codes, mask);
            let upper = _mm256_and_si256(_mm256_srli_epi32::<4>(codes), mask);
            [
                F32x8(_mm256_castsi256_ps(_mm256_shuffle_epi8(table, lower))),
                F32x8(_mm256_castsi256_ps(_mm256_shuffle_epi8(table, upper))),
            ]
        }
        fn insert_bits(self, into: F32x8, from: F32x8, shift: i32, mask: u32) -> F32x8 {
            let from = _mm256_castps_si256(from.0);
            let shifted = if shift < 0 {
                _mm256_srl_epi32(from, _mm_cvtsi32_si128(-shift))
            } else {
                _mm256_sll_epi32(from, _mm_cvtsi32_si128(shift))
            };
            let bits = _mm256_and_si256(shifted, _mm256_set1_epi32(mask.cast_signed()));
            F32x8(_mm256_or_ps(into.0, _mm256_castsi256_ps(bits)))
        }
        fn dot_six_bits(self, sum: F32x8, levels: [F32x8; 2], bytes: [F32x8; 2]) -> F32x8 {
            let first = _mm256_maddubs_epi16(
                _mm256_castps_si256(levels[0].0),
                _mm256_castps_si256(bytes[0].0),
            );
            let second = _mm256_maddubs_epi16(
                _mm256_castps_si256(levels[1].0),
                _mm256_castps_si256(bytes[1].0),
            );
            let products = _mm256_madd_epi16(_mm256_add_epi16(first, second), _mm256_set1_epi16(4));
            sum.add_integers(F32x8(_mm256_castsi256_ps(products)))
        }
    );

    #[inline(always)]
    unsafe fn load_i16(self, from: *const u8) -> F32x8 {
        // SAFETY: `self` proves AVX2, and two bytes are read for each lane.
        unsafe {
            let integers = _mm256_cvtepi16_epi32(_mm_loadu_si128(from.cast()));
            F32x8(_mm256_cvtepi32_ps(integers))
        }
    }

    #[inline(always)]
    unsafe fn load_i16_duplicated(self, from: *const u8) -> F32x8 {
        // SAFETY: `self` proves AVX2, and two bytes are read for each lane.
        unsafe {
            let low = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            F32x8(_mm256_castsi256_ps(_mm256_or_si256(
                low,
                _mm256_slli_epi32::<16>(low),
            )))
        }
    }

    #[inline(always)]
    fn align_code_pair(self, codes: F32x8, bits: usize, pair: usize) -> F32x8 {
        proven!({
            let count = (32 - 2 * bits * (pair + 1)) as i32;
            let upper = _mm256_sll_epi32(_mm256_castps_si256(codes.0), _mm_cvtsi32_si128(count));
            let lower = _mm256_srl_epi32(upper, _mm_cvtsi32_si128(16 - bits as i32));
            F32x8(_mm256_castsi256_ps(_mm256_blend_epi16::<0xaa>(
                lower, upper,
            )))
        })
    }

    #[inline(always)]
    fn scale_codes(
        self,
        codes: F32x8,
        bits: usize,
        above: usize,
        scales: F32x8,
        offsets: Option<F32x8>,
    ) -> F32x8 {
        proven!({
            // Flips the sign bits of all codes at once, so that the calls for the other codes share
            // this.
            let signed = _mm256_xor_si256(
                _mm256_castps_si256(codes.0),
                _mm256_set1_epi16(sign_bits(bits)),
            );
            let on_top = _mm256_sll_epi16(signed, _mm_cvtsi32_si128((bits * above) as i32));
            let alone = _mm256_and_si256(on_top, _mm256_set1_epi16(-1 << (16 - bits)));
            let scaled = _mm256_mulhrs_epi16(alone, _mm256_castps_si256(scales.0));
            F32x8(_mm256_castsi256_ps(match offsets {
                Some(offsets) => _mm256_add_epi16(scaled, _mm256_castps_si256(offsets.0)),
                None => scaled,
            }))
        })
    }

    #[inline(always)]
    unsafe fn load_first(self, from: *const f32, count: usize, fill: F32x8) -> F32x8 {
        let mask = self.mask(count);
        // SAFETY: `self` proves AVX2, and masked lanes are not read.
        unsafe {
            F32x8(_mm256_blendv_ps(
                fill.0,
                _mm256_maskload_ps(from, mask),
                _mm256_castsi256_ps(mask),
            ))
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize, vector: F32x8) {
        // SAFETY: `self` proves AVX2, and masked lanes are not written.
        unsafe { _mm256_maskstore_ps(to, self.mask(count), vector.0) }
    }
}

/// A token that proves that the CPU has AVX-512 F, DQ and BW.
#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct F32x16(__m512);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let has_floats =
            is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq");
        (has_floats && is_x86_feature_detected!("avx512bw")).then_some(Self(()))
    }

    #[inline(always)]
    fn mask(count: usize) -> __mmask16 {
        ((1_u32 << count) - 1) as __mmask16
    }
}

operators!([] F32x16, |a, b| {
    add: proven!(Self(_mm512_add_ps(a.0, b.0))),
    sub: proven!(Self(_mm512_sub_ps(a.0, b.0))),
    mul: proven!(Self(_mm512_mul_ps(a.0, b.0))),
    div: proven!(Self(_mm512_div_ps(a.0, b.0)))
});

impl Vector for F32x16 {
    methods!(
        fn splat(self, value: f32) -> Self {
            Self(_mm512_set1_ps(value))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(_mm512_fmadd_ps(self.0, factor.0, addend.0))
        }
        fn at_least(self, floor: Self) -> Self {
            Self(_mm512_max_ps(floor.0, self.0))
        }
        fn at_most(self, ceiling: Self) -> Self {
            Self(_mm512_min_ps(ceiling.0, self.0))
        }
        fn or_nan_of(self, other: Self) -> Self {
            Self(_mm512_mask_blend_ps(
                _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(other.0, other.0),
                self.0,
                other.0,
            ))
        }
        fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm512_mask_blend_ps(
                _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, limit.0),
                otherwise.0,
                then.0,
            ))
        }
        fn abs(self) -> Self {
            Self(_mm512_abs_ps(self.0))
        }
        fn sqrt(self) -> Self {
            Self(_mm512_sqrt_ps(self.0))
        }
        fn floor(self) -> Self {
            Self(_mm512_roundscale_ps::<
                { _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC },
            >(self.0))
        }
        fn scale(self, exponent: Self) -> Self {
            let is_normal = _mm512_cmp_ps_mask::<_CMP_NLE_UQ>(exponent.0, _mm512_set1_ps(-127.0));
            Self(_mm512_maskz_scalef_ps(is_normal, self.0, exponent.0))
        }
        fn round(self) -> Self {
            Self(_mm512_roundscale_ps::<NEAREST>(self.0))
        }
        fn round_to_integers(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_cvtps_epi32(self.0)))
        }
        fn join_halves(self, upper: Self) -> Self {
            let lower = _mm512_and_si512(_mm512_castps_si512(self.0), _mm512_set1_epi32(0xffff));
            Self(_mm512_castsi512_ps(_mm512_or_si512(
                lower,
                _mm512_slli_epi32::<16>(_mm512_castps_si512(upper.0)),
            )))
        }
        fn integers_as_floats(self) -> Self {
            Self(_mm512_cvtepi32_ps(_mm512_castps_si512(self.0)))
        }
        fn add_integers(self, other: Self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_add_epi32(
                _mm512_castps_si512(self.0),
                _mm512_castps_si512(other.0),
            )))
        }
    );
}

impl Simd for Avx512 {
    type F32 = F32x16;
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const DOTS: &[Dot] = &[
        Dot::F32,
        Dot::I16,
        Dot::I16Vnni,
        Dot::U6I8,
        Dot::U8I8,
        Dot::Bf16,
    ];

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512dq,avx512bw")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        proven!(enabled(work))
    }

    methods!(
        fn splat(self, value: f32) -> F32x16 {
            F32x16(_mm512_set1_ps(value))
        }
        fn sum_lanes(self, vector: F32x16) -> f32 {
            _mm512_reduce_add_ps(vector.0)
        }
        fn max_lane(self, vector: F32x16) -> f32 {
            let eight = _mm256_max_ps(
                _mm512_castps512_ps256(vector.0),
                _mm512_extractf32x8_ps::<1>(vector.0),
            );
            Avx2(()).max_lane(F32x8(eight))
        }
        fn interleave(self, a: F32x16, b: F32x16) -> [F32x16; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [
                F32x16(_mm512_permutex2var_ps(a.0, low, b.0)),
                F32x16(_mm512_permutex2var_ps(a.0, high, b.0)),
            ]
        }
        fn swap_lanes(self, vector: F32x16, distance: usize) -> F32x16 {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            F32x16(_mm512_permutexvar_ps(
                _mm512_xor_si512(lanes, _mm512_set1_epi32(distance as i32)),
                vector.0,
            ))
        }
    );

    #[inline(always)]
    unsafe fn dot(self, how: Dot, sum: F32x16, left: F32x16, right: F32x16) -> F32x16 {
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn enabled(how: Dot, s: __m512, l: __m512, r: __m512) -> __m512 {
            // SAFETY: these touch only their registers, and the caller vouches that the CPU has
            // them.
            unsafe {
                match how {
                    Dot::F32 => _mm512_fmadd_ps(l, r, s),
                    Dot::I16 => accumulated!(
                        zmm_reg, s, l, r,
                        "vpmaddwd {product}, {left}, {right}",
                        "vpaddd {sum}, {sum}, {product}"; product
                    ),
                    Dot::I16Vnni => {
                        accumulated!(zmm_reg, s, l, r, "vpdpwssd {sum}, {left}, {right}")
                    }
                    Dot::U8I8 => accumulated!(zmm_reg, s, l, r, "vpdpbusd {sum}, {left}, {right}"),
                    Dot::Bf16 => {
                        accumulated!(zmm_reg, s, l, r, "vdpbf16ps {sum}, {left}, {right}")
                    }
                    Dot::I8 | Dot::I8mm | Dot::U6I8 => {
                        unreachable!("no target with AVX-512 has it for one word")
                    }
                }
            }
        }
        // SAFETY: `self` proves AVX-512, and the caller the rest.
        F32x16(unsafe { enabled(how, sum.0, left.0, right.0) })
    }

    #[inline(always)]
    unsafe fn store_narrow(self, to: *mut u8, size: usize, integers: F32x16) {
        // SAFETY: `self` proves AVX-512, and each branch writes `size` bytes for each lane.
        unsafe {
            match size {
                2 => _mm256_storeu_si256(
                    to.cast(),
                    _mm512_cvtepi32_epi16(_mm512_castps_si512(integers.0)),
                ),
                _ => _mm_storeu_si128(
                    to.cast(),
                    _mm512_cvtepi32_epi8(_mm512_castps_si512(integers.0)),
                ),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u8) -> F32x16 {
        // SAFETY: `self` proves AVX-512, and two bytes are read for each lane.
        unsafe {
            F32x16(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(
                _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())),
            )))
        }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> F32x16 {
        // SAFETY: `self` proves AVX-512, and two bytes are read for each lane.
        unsafe { F32x16(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_transposed(self, from: *const u8, stride: isize) -> [F32x16; 4] {
        // SAFETY: `self` proves AVX-512, and 16 bytes are read of each row.
        unsafe {
            // The loads place whole rows, so what is left is a 4x4 transpose in each 128 bits.
            let mut rows = [_mm512_setzero_ps(); 4];
            let apart = stride.wrapping_mul(4);
            let mut first = from;
            for vector in &mut rows {
                let second = first.wrapping_offset(apart);
                let third = second.wrapping_offset(apart);
                let fourth = third.wrapping_offset(apart);
                *vector = _mm512_castps128_ps512(_mm_loadu_ps(first.cast()));
                *vector = _mm512_insertf32x4::<1>(*vector, _mm_loadu_ps(second.cast()));
                *vector = _mm512_insertf32x4::<2>(*vector, _mm_loadu_ps(third.cast()));
                *vector = _mm512_insertf32x4::<3>(*vector, _mm_loadu_ps(fourth.cast()));
                first = first.wrapping_offset(stride);
            }
            let low = [
                _mm512_unpacklo_ps(rows[0], rows[1]),
                _mm512_unpacklo_ps(rows[2], rows[3]),
            ];
            let high = [
                _mm512_unpackhi_ps(rows[0], rows[1]),
                _mm512_unpackhi_ps(rows[2], rows[3]),
            ];
            [
                F32x16(_mm512_shuffle_ps::<0x44>(low[0], low[1])),
                F32x16(_mm512_shuffle_ps::<0xee>(low[0], low[1])),
                F32x16(_mm512_shuffle_ps::<0x44>(high[0], high[1])),
                F32x16(_mm512_shuffle_ps::<0xee>(high[0], high[1])),
            ]
        }
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(self, lower: *const u8, upper: *const u8) -> F32x16 {
        // SAFETY: `self` proves AVX-512, and one byte of each is read for each lane.
        unsafe {
            let lower = _mm_loadu_si128(lower.cast());
            let upper = _mm_loadu_si128(upper.cast());
            let pairs = _mm256_set_m128i(
                _mm_unpackhi_epi8(lower, upper),
                _mm_unpacklo_epi8(lower, upper),
            );
            F32x16(_mm512_castsi512_ps(_mm512_cvtepi8_epi16(pairs)))
        }
    }

    methods!(
        fn widen_bytes(self, bytes: F32x16) -> [F32x16; 2] {
            let bytes = _mm512_castps_si512(bytes.0);
            let even = _mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(bytes));
            let odd = _mm512_srai_epi16::<8>(bytes);
            [
                F32x16(_mm512_castsi512_ps(even)),
                F32x16(_mm512_castsi512_ps(odd)),
            ]
        }
        fn widen_bf16_pairs(self, pairs: F32x16) -> [F32x16; 2] {
            let pairs = _mm512_castps_si512(pairs.0);
            let lower = _mm512_slli_epi32::<16>(pairs);
            let upper = _mm512_and_si512(pairs, _mm512_set1_epi32(-1 << 16));
            [
                F32x16(_mm512_castsi512_ps(lower)),
                F32x16(_mm512_castsi512_ps(upper)),
            ]
        }
        fn upper_halves(self, words: F32x16) -> F32x16 {
            let words = _mm512_castps_si512(words.0);
            F32x16(_mm512_castsi512_ps(_mm512_srli_epi32::<16>(words)))
        }
    );

    #[inline(always)]
    unsafe fn load_codes(self, from: *const u8, shift: u32, mask: u32) -> F32x16 {
        // SAFETY: `self` proves AVX-512, and one byte is read for each lane.
        unsafe {
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
            let shifted = _mm512_srlv_epi32(bytes, _mm512_set1_epi32(shift as i32));
            F32x16(_mm512_cvtepi32_ps(_mm512_and_si512(
                shifted,
                _mm512_set1_epi32(mask as i32),
            )))
        }
    }

    methods!(
        fn look_up_nibbles(self, table: F32x16, codes: F32x16) -> [F32x16; 2] {
            let table = _mm512_castps_si512(table.0);
            let codes = _mm512_castps_si512(codes.0);
            let mask = _mm512_set1_epi8(0x0f);
            let lower = _mm512_and_si512(codes, mask);
            let upper = _mm512_and_si512(_mm512_srli_epi32::<4>(codes), mask);
            [
                F32x16(_mm512_castsi512_ps(_mm512_shuffle_epi8(table, lower))),
                F32x16(_mm512_castsi512_ps(_mm512_shuffle_epi8(table, upper))),
            ]
        }
        fn insert_bits(self, into: F32x16, from: F32x16, shift: i32, mask: u32) -> F32x16 {
            let from = _mm512_castps_si512(from.0);
            let shifted = if shift < 0 {
                _mm512_srl_epi32(from, _mm_cvtsi32_si128(-shift))
            } else {
                _mm512_sll_epi32(from, _mm_cvtsi32_si128(shift))
            };
            let bits = _mm512_and_si512(shifted, _mm512_set1_epi32(mask.cast_signed()));
            F32x16(_mm512_or_ps(into.0, _mm512_castsi512_ps(bits)))
        }
        fn dot_six_bits(self, sum: F32x16, levels: [F32x16; 2], bytes: [F32x16; 2]) -> F32x16 {
            let first = _mm512_maddubs_epi16(
                _mm512_castps_si512(levels[0].0),
                _mm512_castps_si512(bytes[0].0),
            );
            let second = _mm512_maddubs_epi16(
                _mm512_castps_si512(levels[1].0),
                _mm512_castps_si512(bytes[1].0),
            );
            let products = _mm512_madd_epi16(_mm512_add_epi16(first, second), _mm512_set1_epi16(4));
            sum.add_integers(F32x16(_mm512_castsi512_ps(products)))
        }
    );

    #[inline(always)]
    unsafe fn load_i16(self, from: *const u8) -> F32x16 {
        // SAFETY: `self` proves AVX-512, and two bytes are read for each lane.
        unsafe {
            let integers = _mm512_cvtepi16_epi32(_mm256_loadu_si256(from.cast()));
            F32x16(_mm512_cvtepi32_ps(integers))
        }
    }

    #[inline(always)]
    unsafe fn load_i16_duplicated(self, from: *const u8) -> F32x16 {
        // SAFETY: `self` proves AVX-512, and two bytes are read for each lane.
        unsafe {
            let low = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            F32x16(_mm512_castsi512_ps(_mm512_or_si512(
                low,
                _mm512_slli_epi32::<16>(low),
            )))
        }
    }

    #[inline(always)]
    fn align_code_pair(self, codes: F32x16, bits: usize, pair: usize) -> F32x16 {
        proven!({
            let count = (32 - 2 * bits * (pair + 1)) as i32;
            let upper = _mm512_sll_epi32(_mm512_castps_si512(codes.0), _mm_cvtsi32_si128(count));
            let lower = _mm512_srl_epi32(upper, _mm_cvtsi32_si128(16 - bits as i32));
            F32x16(_mm512_castsi512_ps(_mm512_mask_blend_epi16(
                0xaaaa_aaaa,
                lower,
                upper,
            )))
        })
    }

    #[inline(always)]
    fn scale_codes(
        self,
        codes: F32x16,
        bits: usize,
        above: usize,
        scales: F32x16,
        offsets: Option<F32x16>,
    ) -> F32x16 {
        proven!({
            // Flips the sign bits of all codes at once, so that the calls for the other codes share
            // this.
            let signed = _mm512_xor_si512(
                _mm512_castps_si512(codes.0),
                _mm512_set1_epi16(sign_bits(bits)),
            );
            let on_top = _mm512_sll_epi16(signed, _mm_cvtsi32_si128((bits * above) as i32));
            let alone = _mm512_and_si512(on_top, _mm512_set1_epi16(-1 << (16 - bits)));
            let scaled = _mm512_mulhrs_epi16(alone, _mm512_castps_si512(scales.0));
            F32x16(_mm512_castsi512_ps(match offsets {
                Some(offsets) => _mm512_add_epi16(scaled, _mm512_castps_si512(offsets.0)),
                None => scaled,
            }))
        })
    }

    #[inline(always)]
    unsafe fn load_first(self, from: *const f32, count: usize, fill: F32x16) -> F32x16 {
        // SAFETY: `self` proves AVX-512, and masked lanes are not read.
        unsafe { F32x16(_mm512_mask_loadu_ps(fill.0, Self::mask(count), from)) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize, vector: F32x16) {
        // SAFETY: `self` proves AVX-512, and masked lanes are not written.
        unsafe { _mm512_mask_storeu_ps(to, Self::mask(count), vector.0) }
    }
}
