//! The randomized Hadamard rotation that spreads outliers before quantization.

use crate::simd::{MAX_LANES, Simd, Vector};

/// Arbitrary signs, applied before the Hadamard transform, which alone would gather a row's mean
/// into one outlier.
pub(super) static SIGNS: [f32; 128] = {
    const BITS: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c834;
    let mut signs = [1.0; 128];
    let mut at = 0;
    while at < signs.len() {
        signs[at] = if BITS >> at & 1 == 0 { 1.0 } else { -1.0 };
        at += 1;
    }
    signs
};

/// For each distance within a vector, the sign that each lane has in its butterfly.
pub(crate) static BUTTERFLIES: [[f32; MAX_LANES]; 4] = {
    let mut signs = [[1.0; MAX_LANES]; 4];
    let mut at = 0;
    while at < 4 * MAX_LANES {
        signs[at / MAX_LANES][at % MAX_LANES] = if (at % MAX_LANES) >> (at / MAX_LANES) & 1 == 0 {
            1.0
        } else {
            -1.0
        };
        at += 1;
    }
    signs
};

/// Rotates each block of `WIDTH` floats, the last filled up with zeros. The result is the same for
/// any vector width.
#[inline(always)]
pub(super) unsafe fn rotate<S: Simd, const WIDTH: usize>(
    simd: S,
    output: *mut f32,
    x: *const f32,
    len: usize,
) {
    const MAX_VECTORS: usize = SIGNS.len() / 4;
    let vectors = WIDTH / S::LANES;
    let norm = simd.splat((WIDTH as f32).sqrt().recip());
    for start in (0..len).step_by(WIDTH) {
        let mut block = [simd.splat(0.0); MAX_VECTORS];
        // SAFETY: only the rest of the input is read, the tables hold whole vectors, and the output
        // whole blocks.
        unsafe {
            for (index, vector) in block[..vectors].iter_mut().enumerate() {
                let at = start + index * S::LANES;
                let signs = simd.load(SIGNS[index * S::LANES..].as_ptr()) * norm;
                *vector = simd.load_upto(x.wrapping_add(at), len.saturating_sub(at)) * signs;
                for (level, signs) in BUTTERFLIES[..S::LANES.ilog2() as usize].iter().enumerate() {
                    *vector = vector.mul_add(
                        simd.load(signs.as_ptr()),
                        simd.swap_lanes(*vector, 1 << level),
                    );
                }
            }
            for level in 0..vectors.ilog2() {
                for pair in 0..vectors / 2 {
                    let low = pair + (pair >> level << level);
                    let high = low + (1 << level);
                    (block[low], block[high]) =
                        (block[low] + block[high], block[low] - block[high]);
                }
            }
            for (index, &vector) in block[..vectors].iter().enumerate() {
                simd.store(output.add(start + index * S::LANES), vector);
            }
        }
    }
}
