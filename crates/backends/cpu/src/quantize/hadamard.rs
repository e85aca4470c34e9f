//! The Hadamard rotations that spread outliers before quantization.

use schwann_ir::ops;

use crate::loop_nest::Pointers;
use crate::rows::RowFunction;
use crate::simd::{MAX_LANES, Simd, Vector};
use crate::{Context, F32, Job, Kernel, Layout};

/// Arbitrary signs, applied before the Hadamard transform, which alone would gather a row's mean
/// into one outlier.
pub(crate) static SIGNS: [f32; 128] = {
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
static BUTTERFLIES: [[f32; MAX_LANES]; 4] = {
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
    for start in (0..len).step_by(WIDTH) {
        let factors = Some(SIGNS.as_ptr());
        // SAFETY: only the rest of the input is read, and the output holds whole blocks.
        unsafe {
            rotate_block::<S, WIDTH>(simd, output.add(start), x.add(start), factors, len - start)
        };
    }
}

/// Rotates `WIDTH` floats, after multiplying them by any `factors`. `x` counts as zero from `count`
/// on.
///
/// # Safety
/// So many floats must be readable at `x`, and the others must have a whole block.
#[inline(always)]
unsafe fn rotate_block<S: Simd, const WIDTH: usize>(
    simd: S,
    output: *mut f32,
    x: *const f32,
    factors: Option<*const f32>,
    count: usize,
) {
    const MAX_VECTORS: usize = SIGNS.len() / 4;
    let vectors = WIDTH.div_ceil(S::LANES);
    let norm = simd.splat((WIDTH as f32).sqrt().recip());
    let mut block = [simd.splat(0.0); MAX_VECTORS];
    // SAFETY: the caller vouches for the block, and the table holds whole vectors.
    unsafe {
        for (index, vector) in block[..vectors].iter_mut().enumerate() {
            let at = index * S::LANES;
            let gain = match factors {
                Some(factors) => simd.load_upto(factors.add(at), WIDTH) * norm,
                None => norm,
            };
            *vector = simd.load_upto(x.wrapping_add(at), count.saturating_sub(at)) * gain;
            let levels = S::LANES.min(WIDTH).ilog2() as usize;
            for (level, signs) in BUTTERFLIES[..levels].iter().enumerate() {
                let partners = simd.swap_lanes(*vector, 1 << level);
                *vector = vector.mul_add(simd.load(signs.as_ptr()), partners);
            }
        }
        butterflies(&mut block[..vectors]);
        for (index, &vector) in block[..vectors].iter().enumerate() {
            simd.store_upto(output.add(index * S::LANES), WIDTH, vector);
        }
    }
}

/// The Hadamard transform of a power of two of `values`, without its normalization.
#[inline(always)]
pub(crate) fn butterflies<V: Vector>(values: &mut [V]) {
    for level in 0..values.len().ilog2() {
        for pair in 0..values.len() / 2 {
            let low = pair + (pair >> level << level);
            let high = low + (1 << level);
            (values[low], values[high]) = (values[low] + values[high], values[low] - values[high]);
        }
    }
}

/// Computes [`ops::Hadamard`].
#[derive(Clone, Copy, Debug)]
pub struct Hadamard;

impl Kernel for Hadamard {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let has_factors = operands.len() > 2;
        let block_len = ops::Hadamard::block_len(operands[0].size_from_end(1));
        let joined: Option<Vec<Layout>> = operands.iter().map(with_joined_rows).collect();
        let operands = joined.as_deref().unwrap_or(operands);
        macro_rules! with_width {
            ($($width:literal)*) => {
                match block_len {
                    $($width => RotateRow::<$width> { has_factors }.bind_rows(operands, context),)*
                    _ => unreachable!("no block is that long"),
                }
            };
        }
        with_width!(1 2 4 8 16 32 64 128)
    }
}

/// `layout` with its last two axes as one, if they are contiguous. Longer rows take less stepping.
fn with_joined_rows(layout: &Layout) -> Option<Layout> {
    let mut joined = layout.clone();
    let len = joined.shape.pop()?;
    let stride = joined.strides.pop()?;
    *joined.shape.last_mut()? *= len;
    let row_stride = std::mem::replace(joined.strides.last_mut()?, stride);
    (stride == F32 && row_stride == F32 * len as isize).then_some(joined)
}

/// Rotates the blocks of `WIDTH` floats in a row.
#[derive(Clone, Copy)]
struct RotateRow<const WIDTH: usize> {
    has_factors: bool,
}

impl<const WIDTH: usize> RowFunction for RotateRow<WIDTH> {
    const CYCLES: f32 = 0.3;

    #[inline(always)]
    unsafe fn apply<S: Simd>(self, simd: S, rows: &Pointers, len: usize) {
        for start in (0..len).step_by(WIDTH) {
            let at = |operand: usize| rows.f32(operand).wrapping_add(start);
            let factors = self.has_factors.then(|| at(2).cast_const());
            // SAFETY: each row is whole blocks.
            unsafe { rotate_block::<S, WIDTH>(simd, at(0), at(1), factors, WIDTH) };
        }
    }
}
