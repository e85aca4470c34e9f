//! Kernels that normalize each row of `f32`. Rows are the last axis, and must be contiguous.

use std::f32::consts::LOG2_E;

use schwann_ir::EvalError;

use crate::math::{exp2_of_negative, subnormal_exp2_of_negative};
use crate::simd::{Group, Isa, Simd, Vector, dispatch, prefetch_near};
use crate::space::{Pointers, Space};
use crate::{Context, Job, Kernel, Layout, Split, Work};

/// Vectors in flight, to hide the latency of a running sum.
const GROUP: usize = 4;

pub(crate) trait RowFunction: Copy + Send + Sync + 'static {
    /// Roughly, for each element.
    const CYCLES: f32;

    /// # Safety
    /// Each operand must point at a row of `len` floats.
    unsafe fn apply<S: Simd>(self, simd: S, rows: &Pointers, len: usize);

    fn bind_rows(self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let axis = operands[0].rank() - 1;
        let len = operands[0].size_from_end(1);
        operands.iter().for_each(Layout::assert_f32_rows);
        assert!(operands.iter().all(|operand| operand.shape[axis] == len));
        let rows = Space::of(operands, 0..axis);
        let chunks = Split::for_threads(
            rows.len(),
            60 + (len as f32 * Self::CYCLES) as usize,
            context.threads,
        );
        Box::new(RowJob {
            function: self,
            isa: context.isa,
            rows,
            len,
            chunks,
        })
    }
}

struct RowJob<F> {
    function: F,
    isa: Isa,
    rows: Space,
    len: usize,
    chunks: Split,
}

impl<F: RowFunction> Job for RowJob<F> {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: 0,
            flops: 0,
        }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, _: *mut u8) -> Result<(), EvalError> {
        let points = self.chunks.range(chunk);
        dispatch!(self.isa, |simd| {
            let mut cursor = self.rows.cursor(*operands, points.start);
            for _ in points {
                // SAFETY: the cursor is at a row of each operand, and no other chunk has it.
                unsafe { self.function.apply(simd, &cursor.step(), self.len) };
            }
        });
        Ok(())
    }
}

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
    fn name(&self) -> String {
        if self.centered {
            "layer_norm"
        } else {
            "rms_norm"
        }
        .into()
    }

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
            let scale = simd.splat(
                (moment::<S, true>(simd, x, len, mean) + self.eps)
                    .sqrt()
                    .recip(),
            );
            for at in (0..len).step_by(S::LANES) {
                prefetch_near(x.wrapping_add(at + LOOKAHEAD).cast());
                prefetch_near(output.wrapping_add(at + LOOKAHEAD).cast());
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

/// The gradient of a [`Norm`] for its input. The operands are the output, the input, the gain and
/// the gradient of the result, all in one shape.
#[derive(Clone, Copy, Debug)]
pub struct NormBackward(pub Norm);

impl Kernel for NormBackward {
    fn name(&self) -> String {
        self.0.name() + "_gradient"
    }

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
            let power = moment::<S, true>(simd, x, len, mean) + self.0.eps;
            let mean = simd.splat(mean);
            let mut total = simd.splat(0.0);
            let mut along = simd.splat(0.0);
            for at in (0..len).step_by(S::LANES) {
                let own = simd.load_upto(gradient.add(at), len - at)
                    * simd.load_upto(gain.add(at), len - at);
                simd.store_upto(output.add(at), len - at, own);
                total = total + own;
                along = own.mul_add(simd.load_upto(x.add(at), len - at) - mean, along);
            }
            let shift = simd.splat(if self.0.centered {
                simd.sum_lanes(total) / len as f32
            } else {
                0.0
            });
            let slope = simd.splat(-simd.sum_lanes(along) / len as f32 / power);
            let scale = simd.splat(power.sqrt().recip());
            for at in (0..len).step_by(S::LANES) {
                let own = simd.load_upto(output.add(at), len - at);
                let x = simd.load_upto(x.add(at), len - at);
                simd.store_upto(
                    output.add(at),
                    len - at,
                    (x - mean).mul_add(slope, own - shift) * scale,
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
            *sum = add(
                *sum,
                unsafe { simd.load(x.add(at + member * S::LANES)) } - center,
                SQUARE,
            );
        }
    }
    for at in (grouped..len).step_by(S::LANES) {
        // SAFETY: only the rest of the row is read.
        sums[0] = add(
            sums[0],
            unsafe { simd.load_first(x.add(at), S::LANES.min(len - at), center) } - center,
            SQUARE,
        );
    }
    simd.sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / len as f32
}

/// The softmax. The operands are the output and the input.
#[derive(Clone, Copy, Debug)]
pub struct Softmax;

impl Kernel for Softmax {
    fn name(&self) -> String {
        "softmax".into()
    }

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
            let scale = simd.splat(
                exponentiate::<S, true>(simd, output, x, len, largest(simd, x, len)).recip(),
            );
            for at in (0..len).step_by(S::LANES) {
                simd.store_upto(
                    output.add(at),
                    len - at,
                    simd.load_upto(output.add(at), len - at) * scale,
                );
            }
        }
    }
}

/// The largest of a row, without its NaNs.
///
/// # Safety
/// It must hold `len` floats.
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

/// Writes `e^(x - largest)` and returns its sum. Powers that only go into sums need no
/// `SUBNORMALS`.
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
