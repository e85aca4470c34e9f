//! Vectors in plain Rust, of any lane count, which the compiler maps to whatever the baseline CPU
//! has.

use super::{Dot, Group, Simd, Vector};

/// `LANES` lanes, and register tiles `TILE_VECTORS` vectors wide.
#[derive(Clone, Copy)]
pub(crate) struct Portable<const LANES: usize, const TILE_VECTORS: usize>;

impl Vector for f32 {
    #[inline(always)]
    fn splat(self, value: f32) -> f32 {
        value
    }

    #[inline(always)]
    fn mul_add(self, factor: f32, addend: f32) -> f32 {
        // Without the instruction, the fused form is a slow library call.
        if cfg!(target_arch = "aarch64") {
            f32::mul_add(self, factor, addend)
        } else {
            self * factor + addend
        }
    }

    #[inline(always)]
    fn at_least(self, floor: f32) -> f32 {
        if floor > self { floor } else { self }
    }

    #[inline(always)]
    fn at_most(self, ceiling: f32) -> f32 {
        if ceiling < self { ceiling } else { self }
    }

    #[inline(always)]
    fn or_nan_of(self, other: f32) -> f32 {
        if other.is_nan() { other } else { self }
    }

    #[inline(always)]
    fn if_less(self, limit: f32, then: f32, otherwise: f32) -> f32 {
        if self < limit { then } else { otherwise }
    }

    #[inline(always)]
    fn abs(self) -> f32 {
        f32::abs(self)
    }

    #[inline(always)]
    fn sqrt(self) -> f32 {
        f32::sqrt(self)
    }

    #[inline(always)]
    fn floor(self) -> f32 {
        f32::floor(self)
    }

    #[inline(always)]
    fn round(self) -> f32 {
        // From this power of two on, floats have no fraction, so adding it rounds.
        const WHOLE: f32 = 8_388_608.0;
        if self.abs() < WHOLE {
            ((self.abs() + WHOLE) - WHOLE).copysign(self)
        } else {
            self
        }
    }

    #[inline(always)]
    fn scale(self, exponent: f32) -> f32 {
        self * f32::from_bits(((exponent as i32 + 127) as u32) << 23)
    }

    #[inline(always)]
    fn round_to_integers(self) -> f32 {
        f32::from_bits(Vector::round(self) as i32 as u32)
    }

    #[inline(always)]
    fn integers_as_floats(self) -> f32 {
        self.to_bits() as i32 as f32
    }

    #[inline(always)]
    fn add_integers(self, other: f32) -> f32 {
        f32::from_bits(self.to_bits().wrapping_add(other.to_bits()))
    }

    #[inline(always)]
    fn join_halves(self, upper: f32) -> f32 {
        f32::from_bits(self.to_bits() & 0xffff | upper.to_bits() << 16)
    }
}

impl<const LANES: usize, const TILE_VECTORS: usize> Simd for Portable<LANES, TILE_VECTORS> {
    type F32 = Group<f32, LANES>;
    const LANES: usize = LANES;
    const TILE_VECTORS: usize = TILE_VECTORS;
    const DOTS: &[Dot] = &[Dot::F32, Dot::I16];

    #[inline(never)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::F32 {
        Group([value; LANES])
    }

    #[inline(always)]
    fn sum_lanes(self, vector: Self::F32) -> f32 {
        vector.0.into_iter().sum()
    }

    #[inline(always)]
    fn max_lane(self, vector: Self::F32) -> f32 {
        vector
            .0
            .into_iter()
            .fold(f32::NEG_INFINITY, Vector::at_least)
    }

    #[inline(always)]
    fn interleave(self, a: Self::F32, b: Self::F32) -> [Self::F32; 2] {
        [0, LANES / 2].map(|first| {
            Group(std::array::from_fn(|lane| {
                [a, b][lane % 2].0[first + lane / 2]
            }))
        })
    }

    #[inline(always)]
    fn swap_lanes(self, vector: Self::F32, distance: usize) -> Self::F32 {
        Group(std::array::from_fn(|lane| vector.0[lane ^ distance]))
    }

    #[inline(always)]
    unsafe fn dot(self, how: Dot, sum: Self::F32, left: Self::F32, right: Self::F32) -> Self::F32 {
        if how == Dot::F32 {
            return left.mul_add(right, sum);
        }
        let pair =
            |word: f32| [word.to_bits() as i16, (word.to_bits() >> 16) as i16].map(i32::from);
        sum.add_integers(Group(std::array::from_fn(|lane| {
            let [a, b] = pair(left.0[lane]);
            let [c, d] = pair(right.0[lane]);
            f32::from_bits((a * c).wrapping_add(b * d) as u32)
        })))
    }

    #[inline(always)]
    unsafe fn store_narrow(self, to: *mut u8, size: usize, integers: Self::F32) {
        for (lane, integer) in integers.0.into_iter().enumerate() {
            // SAFETY: the caller vouches for each lane's bytes.
            unsafe {
                to.add(lane * size)
                    .copy_from_nonoverlapping(integer.to_le_bytes().as_ptr(), size)
            };
        }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u8) -> Self::F32 {
        // SAFETY: the caller vouches for each lane's bytes.
        Group(
            unsafe { from.cast::<[u16; LANES]>().read_unaligned() }
                .map(|high| f32::from_bits(u32::from(high) << 16)),
        )
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> Self::F32 {
        // SAFETY: the caller vouches for each lane's bytes.
        Group(
            unsafe { from.cast::<[half::f16; LANES]>().read_unaligned() }
                .map(half::f16::to_f32_const),
        )
    }

    #[inline(always)]
    unsafe fn load_transposed(self, from: *const u8, stride: isize) -> [Self::F32; 4] {
        let rows: [[f32; 4]; LANES] = std::array::from_fn(|lane| {
            let row = from.wrapping_offset(lane as isize * stride);
            // SAFETY: the caller vouches for each lane's row.
            unsafe { row.cast::<[f32; 4]>().read_unaligned() }
        });
        std::array::from_fn(|word| Group(rows.map(|row| row[word])))
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(self, lower: *const u8, upper: *const u8) -> Self::F32 {
        let widened = |from: *const u8| {
            // SAFETY: the caller vouches for each lane's byte.
            unsafe { from.cast::<[i8; LANES]>().read() }.map(|byte| f32::from_bits(byte as u32))
        };
        Group(widened(lower)).join_halves(Group(widened(upper)))
    }

    #[inline(always)]
    fn widen_bytes(self, bytes: Self::F32) -> [Self::F32; 2] {
        [0, 1].map(|first| {
            Group(bytes.0.map(|lane| {
                let half = |at: usize| u32::from(lane.to_le_bytes()[at] as i8 as u16);
                f32::from_bits(half(first) | half(first + 2) << 16)
            }))
        })
    }

    #[inline(always)]
    fn widen_bf16_pairs(self, pairs: Self::F32) -> [Self::F32; 2] {
        [
            Group(pairs.0.map(|lane| f32::from_bits(lane.to_bits() << 16))),
            Group(
                pairs
                    .0
                    .map(|lane| f32::from_bits(lane.to_bits() & 0xffff_0000)),
            ),
        ]
    }

    #[inline(always)]
    fn upper_halves(self, words: Self::F32) -> Self::F32 {
        Group(words.0.map(|lane| f32::from_bits(lane.to_bits() >> 16)))
    }

    #[inline(always)]
    unsafe fn load_codes(self, from: *const u8, shift: u32, mask: u32) -> Self::F32 {
        // SAFETY: the caller vouches for each lane's byte.
        Group(
            unsafe { from.cast::<[u8; LANES]>().read() }
                .map(|byte| (u32::from(byte) >> shift & mask) as i32 as f32),
        )
    }

    #[inline(always)]
    fn look_up_nibbles(self, table: Self::F32, codes: Self::F32) -> [Self::F32; 2] {
        let entry =
            |index: u8| table.0[usize::from(index / 4)].to_le_bytes()[usize::from(index % 4)];
        [0, 4].map(|shift| {
            let lanes = codes.0.map(f32::to_le_bytes);
            Group(lanes.map(|lane| f32::from_le_bytes(lane.map(|byte| entry(byte >> shift & 15)))))
        })
    }

    #[inline(always)]
    fn insert_bits(self, into: Self::F32, from: Self::F32, shift: i32, mask: u32) -> Self::F32 {
        Group(std::array::from_fn(|lane| {
            let shifted = from.0[lane].to_bits() << shift.max(0) >> (-shift).max(0);
            f32::from_bits(into.0[lane].to_bits() | shifted & mask)
        }))
    }

    #[inline(always)]
    unsafe fn load_i16(self, from: *const u8) -> Self::F32 {
        // SAFETY: the caller vouches for each lane's bytes.
        Group(unsafe { from.cast::<[i16; LANES]>().read_unaligned() }.map(f32::from))
    }

    #[inline(always)]
    unsafe fn load_i16_duplicated(self, from: *const u8) -> Self::F32 {
        // SAFETY: the caller vouches for each lane's bytes.
        Group(
            unsafe { from.cast::<[u16; LANES]>().read_unaligned() }
                .map(|half| f32::from_bits(u32::from(half) * 0x1_0001)),
        )
    }

    #[inline(always)]
    fn align_code_pair(self, codes: Self::F32, bits: usize, pair: usize) -> Self::F32 {
        Group(codes.0.map(|lane| {
            let raised = lane.to_bits() << (32 - 2 * bits * (pair + 1));
            f32::from_bits(raised & 0xffff_0000 | raised >> (16 - bits) & 0xffff)
        }))
    }

    #[inline(always)]
    fn scale_codes(
        self,
        codes: Self::F32,
        bits: usize,
        above: usize,
        scales: Self::F32,
        offsets: Option<Self::F32>,
    ) -> Self::F32 {
        Group(std::array::from_fn(|lane| {
            let half = |place: usize| {
                let own =
                    |words: Self::F32| i32::from((words.0[lane].to_bits() >> (16 * place)) as i16);
                let code = own(codes) >> (16 - bits * (above + 1)) & ((1 << bits) - 1);
                let scaled = (((code << (16 - bits)) - 0x8000) * own(scales) + 0x4000) >> 15;
                u32::from((scaled + offsets.map_or(0, own)) as u16) << (16 * place)
            };
            f32::from_bits(half(0) | half(1))
        }))
    }

    #[inline(always)]
    unsafe fn load_first(self, from: *const f32, count: usize, mut fill: Self::F32) -> Self::F32 {
        for (lane, value) in fill.0.iter_mut().enumerate().take(count) {
            // SAFETY: the lane is below `count`.
            *value = unsafe { from.add(lane).read_unaligned() };
        }
        fill
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize, vector: Self::F32) {
        for (lane, value) in vector.0.into_iter().enumerate().take(count) {
            // SAFETY: the lane is below `count`.
            unsafe { to.add(lane).write_unaligned(value) };
        }
    }
}
