//! Random numbers.

use schwann_ir::ops::RandomStream;
use schwann_ir::{DType, EvalError};

use crate::loop_nest::{Pointers, Space};
use crate::simd::{Isa, dispatch};
use crate::{Context, Job, Kernel, Layout, Split, Work};

/// Computes [`ops::Random`](schwann_ir::ops::Random). The operands are the output, the seed and the
/// counter.
#[derive(Debug)]
pub struct Random;

impl Kernel for Random {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, seed, counter] = operands else {
            panic!("random numbers need a seed and a counter")
        };
        assert!(
            output.dtype == DType::F32
                && [seed, counter]
                    .iter()
                    .all(|key| key.dtype == DType::I64 && key.count() == 1)
        );
        let elements = Space::of(&operands[..1], 0..output.rank());
        Box::new(RandomJob {
            isa: context.isa,
            chunks: Split::for_threads(elements.len(), 2, context.threads),
            elements,
        })
    }
}

struct RandomJob {
    isa: Isa,
    elements: Space,
    chunks: Split,
}

impl Job for RandomJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: 0,
            flops: 0,
        }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, _: *mut u8) -> Result<(), EvalError> {
        // SAFETY: each of the two is one `int64`.
        let stream = RandomStream::new(
            [1, 2].map(|key| unsafe { operands.0[key].cast::<i64>().read_unaligned() }),
        );
        let points = self.chunks.range(chunk);
        let stride = self.elements.inner.strides[0];
        let mut first = points.start;
        for (at, len) in self.elements.runs(*operands, points) {
            dispatch!(self.isa, |_simd| {
                for index in 0..len {
                    // SAFETY: the run has `len` elements, and no other chunk has it.
                    unsafe {
                        at.f32(0)
                            .byte_offset(index as isize * stride)
                            .write_unaligned(stream.uniform(first + index))
                    };
                }
            });
            first += len;
        }
        Ok(())
    }
}
