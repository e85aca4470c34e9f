//! The kernel that rounds keys and values for an `int8` KV cache. It needs contiguous rows.

use schwann_ir::{DType, ops};

use crate::loop_nest::Pointers;
use crate::rows::RowFunction;
use crate::simd::{MAX_LANES, Simd, Vector};
use crate::{Context, Job, Kernel, Layout};

/// Applies [`ops::QuantizeRows`] to operand 1.
#[derive(Clone, Copy, Debug)]
pub struct QuantizeRows;

impl Kernel for QuantizeRows {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, x] = operands else {
            panic!("quantizing has two operands")
        };
        let len = x.size_from_end(1);
        x.assert_f32_rows();
        assert!(output.dtype == DType::I8 && output.stride_from_end(1) == 1);
        assert_eq!(
            output.size_from_end(1),
            len + ops::QuantizeRows::SCALE_BYTES
        );
        self.bind_checked_rows(operands, len, context)
    }
}

impl RowFunction for QuantizeRows {
    const CYCLES: f32 = 0.6;

    #[inline(always)]
    unsafe fn apply<S: Simd>(self, simd: S, rows: &Pointers, len: usize) {
        let output = rows.0[0];
        let x = rows.f32(1);
        let mut largest = simd.splat(0.0);
        // SAFETY: the input has `len` floats, and the output as many codes and a scale.
        unsafe {
            for at in (0..len).step_by(S::LANES) {
                let vector = simd.load_upto(x.add(at), len - at);
                largest = largest.at_least(vector.abs()).or_nan_of(vector);
            }
            // Magnitudes add up to NaN only if one is NaN, which the scale has to keep.
            let largest = simd.max_lane(largest).or_nan_of(simd.sum_lanes(largest));
            let scale = largest / ops::QuantizeRows::MAX_CODE;
            let scale = scale.at_least(ops::QuantizeRows::MIN_SCALE);
            for at in (0..len).step_by(S::LANES) {
                let vector = simd.load_upto(x.add(at), len - at);
                let codes = (vector / simd.splat(scale)).round_to_integers();
                if len - at >= S::LANES {
                    simd.store_narrow(output.add(at), 1, codes);
                } else {
                    let mut bytes = [0; MAX_LANES];
                    simd.store_narrow(bytes.as_mut_ptr(), 1, codes);
                    output
                        .add(at)
                        .copy_from_nonoverlapping(bytes.as_ptr(), len - at);
                }
            }
            output.add(len).cast::<f32>().write_unaligned(scale);
        }
    }
}
