//! The softmax of contiguous rows of `f32`, and its parts that attention and cross-entropy share.

use std::f32::consts::LOG2_E;

use crate::loop_nest::Pointers;
use crate::math::{exp2_of_negative, subnormal_exp2_of_negative};
use crate::rows::{GROUP, RowFunction};
use crate::simd::{Group, Simd, Vector};
use crate::{Context, Job, Kernel, Layout};

/// The softmax. The operands are the output and the input.
#[derive(Clone, Copy, Debug)]
pub struct Softmax;

impl Kernel for Softmax {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        assert_eq!(operands.len(), 2);
        self.bind_rows(operands, context)
    }
}

impl RowFunction for Softmax {
    const CYCLES: f32 = 0.8;

    #[inline(always)]
    unsafe fn apply<S: Simd>(self, simd: S, rows: &Pointers, len: usize) {
        let output = rows.f32(0);
        let x = rows.f32(1);
        // SAFETY: every access stays within the first `len` floats of a row.
        unsafe {
            let sum = exponentiate::<S, true>(simd, output, x, len, largest(simd, x, len));
            let scale = simd.splat(sum.recip());
            for at in (0..len).step_by(S::LANES) {
                let power = simd.load_upto(output.add(at), len - at);
                simd.store_upto(output.add(at), len - at, power * scale);
            }
        }
    }
}

/// The largest element of a row, ignoring NaN.
///
/// # Safety
/// `x` must hold `len` floats.
#[inline(always)]
pub(crate) unsafe fn largest<S: Simd>(simd: S, x: *const f32, len: usize) -> f32 {
    let lowest = simd.splat(f32::NEG_INFINITY);
    let whole = len - len % S::LANES;
    // SAFETY: every access stays within the first `len` floats.
    unsafe {
        let mut largest = lowest.at_least(simd.load_first(x.add(whole), len - whole, lowest));
        for at in (0..whole).step_by(S::LANES) {
            largest = largest.at_least(simd.load(x.add(at)));
        }
        simd.max_lane(largest)
    }
}

#[inline(always)]
fn power_of_two<V: Vector, const SUBNORMALS: bool>(x: V) -> V {
    if SUBNORMALS {
        subnormal_exp2_of_negative(x)
    } else {
        exp2_of_negative(x)
    }
}

/// Writes `e^(x - largest)` and returns its sum. Without `SUBNORMALS` a subnormal power becomes
/// zero, which is enough for powers that only go into sums.
///
/// # Safety
/// Both rows must hold `len` floats. They may be the same.
#[inline(always)]
pub(crate) unsafe fn exponentiate<S: Simd, const SUBNORMALS: bool>(
    simd: S,
    output: *mut f32,
    x: *const f32,
    len: usize,
    largest: f32,
) -> f32 {
    let largest = simd.splat(largest);
    let grouped = len - len % (GROUP * S::LANES);
    let mut sum = simd.splat(0.0);
    // SAFETY: every access stays within the first `len` floats of a row.
    unsafe {
        for at in (0..grouped).step_by(GROUP * S::LANES) {
            let mut group = Group([largest; GROUP]);
            for (member, vector) in group.0.iter_mut().enumerate() {
                *vector = (simd.load(x.add(at + member * S::LANES)) - largest) * simd.splat(LOG2_E);
            }
            let powers = power_of_two::<_, SUBNORMALS>(group).0;
            for (member, power) in powers.into_iter().enumerate() {
                simd.store(output.add(at + member * S::LANES), power);
            }
            sum = sum + ((powers[0] + powers[1]) + (powers[2] + powers[3]));
        }
        for at in (grouped..len).step_by(S::LANES) {
            let vector = simd.load_first(
                x.add(at),
                S::LANES.min(len - at),
                simd.splat(f32::NEG_INFINITY),
            );
            let power = power_of_two::<_, SUBNORMALS>((vector - largest) * simd.splat(LOG2_E));
            simd.store_upto(output.add(at), len - at, power);
            sum = sum + power;
        }
    }
    simd.sum_lanes(sum)
}
