//! Dequantizes blocks of codes, where no GEMM does it on the fly.

use std::slice;

use schwann_ir::{DType, EvalError, ops};

use crate::loop_nest::{Pointers, Space};
use crate::{Context, Job, Kernel, Layout, Split, Work};

/// Reads codes a block at a time. Each operand has a contiguous row for every block.
#[derive(Clone, Copy, Debug)]
pub enum Dequantize {
    /// Computes the operator. The inputs are the codes, the scales and the zero points.
    ToFloats(ops::Dequantize),
    /// Gives the level of each code of the one input, `shift` bits up in a byte.
    ToBytes {
        codes: ops::Dequantize,
        shift: usize,
    },
}

impl Kernel for Dequantize {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let output = &operands[0];
        let byte_row = |operand: &Layout| {
            let len = operand.size_from_end(1);
            assert!(operand.dtype == DType::U8 && (len == 1 || operand.stride_from_end(1) == 1));
            len
        };
        let bytes = byte_row(&operands[1]);
        let (codes, len) = match *self {
            Self::ToFloats(codes) => {
                for operand in [output, &operands[2], &operands[3]] {
                    operand.assert_f32_rows();
                }
                (codes, output.size_from_end(1))
            }
            Self::ToBytes { codes, .. } => (codes, byte_row(output)),
        };
        assert_eq!(len * codes.bits, bytes * 8);
        let blocks = Space::of(operands, 0..output.rank() - 1);
        let chunks = Split::for_threads(blocks.len(), 10 + bytes, context.threads);
        Box::new(DequantizeJob {
            kernel: *self,
            bytes,
            len,
            blocks,
            chunks,
        })
    }
}

struct DequantizeJob {
    kernel: Dequantize,
    /// The bytes and the codes of a block.
    bytes: usize,
    len: usize,
    blocks: Space,
    chunks: Split,
}

impl Job for DequantizeJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: self.len,
            flops: 0,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let points = self.chunks.range(chunk);
        let mut cursor = self.blocks.cursor(*operands, points.start);
        for _ in points {
            let at = cursor.step();
            // SAFETY: the cursor is at a block of each operand, which no other chunk has, and the
            // scratch holds the levels of one.
            unsafe {
                let packed = slice::from_raw_parts(at.0[1], self.bytes);
                let levels = slice::from_raw_parts_mut(scratch, self.len);
                match self.kernel {
                    Dequantize::ToFloats(codes) => {
                        codes.unpack(packed, levels);
                        let scale = at.f32(2).read_unaligned();
                        let zero = at.f32(3).read_unaligned();
                        for (index, &level) in levels.iter().enumerate() {
                            let value = (f32::from(level) - zero) * scale;
                            at.f32(0).add(index).write_unaligned(value);
                        }
                    }
                    Dequantize::ToBytes { codes, shift } => {
                        codes.unpack(packed, levels);
                        for (index, level) in levels.iter().enumerate() {
                            at.0[0].add(index).write(level << shift);
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
