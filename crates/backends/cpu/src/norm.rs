//! Layer normalization and RMS normalization of contiguous rows of `f32`, and their backward pass.

use crate::loop_nest::Pointers;
use crate::rows::{GROUP, RowFunction};
use crate::simd::{Simd, Vector, prefetch_l1};
use crate::{Context, Job, Kernel, Layout};

/// Layer or RMS normalization. The operands are the output, the input, the gain and the bias, all
/// in one shape.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// Whether the mean is subtracted.
    pub centered: bool,
    /// Added to the mean square.
    pub eps: f32,
}

impl Kernel for Norm {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        assert_eq!(operands.len(), 4);
        self.bind_rows(operands, context)
    }
}

impl RowFunction for Norm {
    const CYCLES: f32 = 0.4;

    #[inline(always)]
    unsafe fn apply<S: Simd>(self, simd: S, rows: &Pointers, len: usize) {
        const LOOKAHEAD: usize = 1024;
        let [output, x, gain, bias] = [rows.f32(0), rows.f32(1), rows.f32(2), rows.f32(3)];
        // SAFETY: every access stays within the first `len` floats of a row.
        unsafe {
            let mean = if self.centered {
                moment::<S, false>(simd, x, len, 0.0)
            } else {
                0.0
            };
            let variance = moment::<S, true>(simd, x, len, mean) + self.eps;
            let scale = simd.splat(variance.sqrt().recip());
            for at in (0..len).step_by(S::LANES) {
                prefetch_l1(x.wrapping_add(at + LOOKAHEAD).cast());
                prefetch_l1(output.wrapping_add(at + LOOKAHEAD).cast());
                let left = len - at;
                let normal = (simd.load_upto(x.add(at), left) - simd.splat(mean)) * scale;
                let result = normal.mul_add(
                    simd.load_upto(gain.add(at), left),
                    simd.load_upto(bias.add(at), left),
                );
                simd.store_upto(output.add(at), left, result);
            }
        }
    }
}

/// The backward pass of a [`Norm`]: the gradient of its input. The operands are the output, the
/// input, the gain and the gradient of the result, all in one shape.
#[derive(Clone, Copy, Debug)]
pub struct NormBackward(pub Norm);

impl Kernel for NormBackward {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        assert_eq!(operands.len(), 4);
        self.bind_rows(operands, context)
    }
}

impl RowFunction for NormBackward {
    const CYCLES: f32 = 1.0;

    #[inline(always)]
    unsafe fn apply<S: Simd>(self, simd: S, rows: &Pointers, len: usize) {
        let [output, x, gain, gradient] = [rows.f32(0), rows.f32(1), rows.f32(2), rows.f32(3)];
        // SAFETY: every access stays within the first `len` floats of a row.
        unsafe {
            let mean = if self.0.centered {
                moment::<S, false>(simd, x, len, 0.0)
            } else {
                0.0
            };
            let variance = moment::<S, true>(simd, x, len, mean) + self.0.eps;
            let mean = simd.splat(mean);
            let mut total = simd.splat(0.0);
            let mut projection = simd.splat(0.0);
            for at in (0..len).step_by(S::LANES) {
                let scaled = simd.load_upto(gradient.add(at), len - at)
                    * simd.load_upto(gain.add(at), len - at);
                simd.store_upto(output.add(at), len - at, scaled);
                total = total + scaled;
                projection = scaled.mul_add(simd.load_upto(x.add(at), len - at) - mean, projection);
            }
            let shift = simd.splat(if self.0.centered {
                simd.sum_lanes(total) / len as f32
            } else {
                0.0
            });
            let slope = simd.splat(-simd.sum_lanes(projection) / len as f32 / variance);
            let scale = simd.splat(variance.sqrt().recip());
            for at in (0..len).step_by(S::LANES) {
                let scaled = simd.load_upto(output.add(at), len - at);
                let x = simd.load_upto(x.add(at), len - at);
                simd.store_upto(
                    output.add(at),
                    len - at,
                    (x - mean).mul_add(slope, scaled - shift) * scale,
                );
            }
        }
    }
}

/// The mean of `x - center`, or of its square.
#[inline(always)]
unsafe fn moment<S: Simd, const SQUARE: bool>(
    simd: S,
    x: *const f32,
    len: usize,
    center: f32,
) -> f32 {
    #[inline(always)]
    fn add<V: Vector>(sum: V, deviation: V, square: bool) -> V {
        if square {
            deviation.mul_add(deviation, sum)
        } else {
            sum + deviation
        }
    }
    let center = simd.splat(center);
    let grouped = len - len % (GROUP * S::LANES);
    let mut sums = [simd.splat(0.0); GROUP];
    for at in (0..grouped).step_by(GROUP * S::LANES) {
        for (member, sum) in sums.iter_mut().enumerate() {
            // SAFETY: the whole vector lies in the row.
            let vector = unsafe { simd.load(x.add(at + member * S::LANES)) };
            *sum = add(*sum, vector - center, SQUARE);
        }
    }
    for at in (grouped..len).step_by(S::LANES) {
        // SAFETY: only the rest of the row is read.
        let vector = unsafe { simd.load_first(x.add(at), S::LANES.min(len - at), center) };
        sums[0] = add(sums[0], vector - center, SQUARE);
    }
    simd.sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / len as f32
}
