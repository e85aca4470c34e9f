//! Dynamic quantization to bytes with a scale for each short block, for weights that have such
//! blocks too. An outlier then coarsens only its own block.

use schwann_ir::EvalError;
use schwann_plan::ByteBlocks;

use crate::loop_nest::{Pointers, Space};
use crate::simd::{Isa, MAX_LANES, Simd, Vector, dispatch};
use crate::{Context, Job, Kernel, Layout, Split, Work};

/// Writes each row of operand 1, which must be contiguous, as [`ByteBlocks`] describes. A block
/// that is not finite has NaN for its scale.
pub struct QuantizeBlocks(pub ByteBlocks);

impl Kernel for QuantizeBlocks {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, x] = operands else {
            panic!("a quantization has one input")
        };
        let format = self.0;
        output.assert_word_rows();
        x.assert_f32_rows();
        let len = x.size_from_end(1);
        assert!(format.len > 0 && format.len.is_multiple_of(MAX_LANES));
        assert_eq!(
            output.size_from_end(1),
            len.div_ceil(format.len) * format.left_words()
        );
        let rows = Space::of(operands, 0..x.rank() - 1);
        Box::new(QuantizeBlocksJob {
            isa: context.isa,
            chunks: Split::for_threads(rows.len(), len, context.threads),
            format,
            rows,
            len,
        })
    }
}

struct QuantizeBlocksJob {
    isa: Isa,
    format: ByteBlocks,
    rows: Space,
    len: usize,
    chunks: Split,
}

impl Job for QuantizeBlocksJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: 0,
            flops: 0,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        _scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let format = self.format;
        let points = self.chunks.range(chunk);
        dispatch!(self.isa, |simd| {
            let mut cursor = self.rows.cursor(*operands, points.start);
            for _ in points {
                let at = cursor.step();
                let mut to = at.f32(0);
                for start in (0..self.len).step_by(format.len) {
                    // SAFETY: `bind` checked the lengths of both rows, which no other chunk has.
                    unsafe {
                        quantize_block(simd, format, to, at.f32(1).add(start), self.len - start);
                        to = to.add(format.left_words());
                    }
                }
            }
        });
        Ok(())
    }
}

/// Quantizes the block at `x`, which counts as zero from `count` on.
///
/// # Safety
/// So many floats must be readable, and `to` must have room for a block.
#[inline(always)]
unsafe fn quantize_block<S: Simd>(
    simd: S,
    format: ByteBlocks,
    to: *mut f32,
    x: *const f32,
    count: usize,
) {
    const HIGHEST: f32 = i8::MAX as f32;
    /// The reciprocal of anything smaller could overflow.
    const LEAST_RANGE: f32 = 1e-35;
    let vectors = || (0..format.len).step_by(S::LANES);
    // SAFETY: the caller vouches for both sides.
    unsafe {
        let mut largest = simd.splat(0.0);
        for at in vectors() {
            let values = simd.load_upto(x.wrapping_add(at), count.saturating_sub(at));
            largest = largest.at_least(values.abs());
        }
        let largest = simd.max_lane(largest);
        let range = largest.max(LEAST_RANGE);
        let inverse_scale = simd.splat(HIGHEST / range);

        let mut sums = simd.splat(0.0);
        for at in vectors() {
            let values = simd.load_upto(x.wrapping_add(at), count.saturating_sub(at));
            let rounded = (values * inverse_scale).round();
            sums = sums + rounded;
            simd.store_narrow(to.cast::<u8>().add(at), 1, rounded.round_to_integers());
        }
        if format.is_interleaved {
            for bytes in std::slice::from_raw_parts_mut(to.cast::<[u8; 8]>(), format.len / 8) {
                *bytes = even_bytes_first(*bytes);
            }
        }

        let sum = simd.sum_lanes(sums);
        // A block of zeros would get a subnormal scale, which some cores multiply slowly.
        let scale = match largest {
            _ if sum.is_nan() => f32::NAN,
            0.0 => 0.0,
            _ => range / HIGHEST,
        };
        let middle = f32::from(ByteBlocks::MIDDLE);
        let correction = (-middle * sum) as i32;
        let trailer = [
            scale / middle,
            f32::from_bits(correction.cast_unsigned()),
            scale * sum,
        ];
        to.add(format.len / 4)
            .cast::<[f32; ByteBlocks::TRAILER_WORDS]>()
            .write_unaligned(trailer);
    }
}

/// Swaps the middle bytes of each half, and then the middle pairs. Moving single bytes would take
/// longer than all the rounding.
#[inline(always)]
fn even_bytes_first(bytes: [u8; 8]) -> [u8; 8] {
    let mut bits = u64::from_le_bytes(bytes);
    for (distance, lower) in [(8, 0x0000_ff00_0000_ff00), (16, 0x0000_0000_ffff_0000)] {
        let differences = (bits ^ bits >> distance) & lower;
        bits ^= differences | differences << distance;
    }
    bits.to_le_bytes()
}
