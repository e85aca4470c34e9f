//! Dequantizes blocks of codes to `f32`, where no GEMM does it on the fly.

use schwann_ir::{DType, EvalError};

use crate::loop_nest::{Pointers, Space};
use crate::{Context, Job, Kernel, Layout, Split, Work};

/// Computes [`ops::Dequantize`](schwann_ir::ops::Dequantize) a block at a time. The operands are
/// the output, the codes, the scales and the zero points. Each has a contiguous row for every
/// block.
#[derive(Clone, Copy, Debug)]
pub struct Dequantize {
    /// The bits in a code.
    pub bits: usize,
}

impl Kernel for Dequantize {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, codes, scales, zeros] = operands else {
            panic!("dequantizing has four operands")
        };
        for operand in [output, scales, zeros] {
            operand.assert_f32_rows();
        }
        let bytes = codes.size_from_end(1);
        assert!(codes.dtype == DType::U8 && (bytes == 1 || codes.stride_from_end(1) == 1));
        assert_eq!(
            [output, scales, zeros].map(|operand| operand.size_from_end(1)),
            [bytes * 8 / self.bits, 1, 1]
        );
        let blocks = Space::of(operands, 0..output.rank() - 1);
        let chunks = Split::for_threads(blocks.len(), 10 + bytes, context.threads);
        Box::new(DequantizeJob {
            bits: self.bits,
            bytes,
            blocks,
            chunks,
        })
    }
}

struct DequantizeJob {
    bits: usize,
    bytes: usize,
    blocks: Space,
    chunks: Split,
}

impl Job for DequantizeJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: 0,
            flops: 0,
        }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, _: *mut u8) -> Result<(), EvalError> {
        let points = self.chunks.range(chunk);
        let mut cursor = self.blocks.cursor(*operands, points.start);
        for _ in points {
            // SAFETY: the cursor is at a block of each operand, and no other chunk has it.
            unsafe {
                match self.bits {
                    2 => block::<2>(&cursor.step(), self.bytes),
                    4 => block::<4>(&cursor.step(), self.bytes),
                    _ => block::<8>(&cursor.step(), self.bytes),
                }
            }
        }
        Ok(())
    }
}

unsafe fn block<const BITS: usize>(at: &Pointers, bytes: usize) {
    // SAFETY: the rows have the lengths that `bind` checked.
    unsafe {
        let scale = at.f32(2).read_unaligned();
        let zero = at.f32(3).read_unaligned();
        let codes = std::slice::from_raw_parts(at.0[1], bytes);
        for (index, byte) in codes.iter().enumerate() {
            for place in 0..8 / BITS {
                let code = byte >> (place * BITS) & u8::MAX >> (8 - BITS);
                at.f32(0)
                    .add(index * (8 / BITS) + place)
                    .write_unaligned((f32::from(code) - zero) * scale);
            }
        }
    }
}
