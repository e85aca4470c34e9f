//! The cross-entropy loss, without a copy of the logits.

use schwann_ir::{DType, EvalError};

use crate::gather::resolve_index;
use crate::loop_nest::{Pointers, Space};
use crate::simd::{Isa, dispatch};
use crate::softmax::{exponentiate, largest};
use crate::{Context, F32, Job, Kernel, Layout, Split, Work};

/// The logits that are exponentiated at a time.
const PIECE: usize = 2048;

/// Computes [`ops::CrossEntropy`](schwann_ir::ops::CrossEntropy). The operands are the output, the
/// logits, whose rows must be contiguous, and the labels.
#[derive(Debug)]
pub struct CrossEntropy;

impl Kernel for CrossEntropy {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, logits, labels] = operands else {
            panic!("a cross-entropy has three operands")
        };
        logits.assert_f32_rows();
        assert!(
            output.dtype == DType::F32
                && labels.dtype == DType::I64
                && labels.size_from_end(1) == 1
        );
        let rows = Space::of(operands, 0..output.rank() - 1);
        let classes = logits.size_from_end(1);
        let chunks = Split::for_threads(rows.len(), 100 + classes, context.threads);
        Box::new(CrossEntropyJob {
            isa: context.isa,
            rows,
            classes,
            chunks,
        })
    }
}

struct CrossEntropyJob {
    isa: Isa,
    rows: Space,
    classes: usize,
    chunks: Split,
}

impl Job for CrossEntropyJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: PIECE * F32 as usize,
            flops: 0,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        for row in self.chunks.range(chunk) {
            let at = self.rows.at(operands, row);
            let len = self.classes;
            // SAFETY: the row exists and no other chunk has it, the label is checked, and the
            // scratch holds a piece.
            unsafe {
                let x = at.f32(1);
                let label = resolve_index(at.0[2].cast::<i64>().read_unaligned(), len)?;
                let max = dispatch!(self.isa, |simd| largest(simd, x, len));
                let mut total = 0.0;
                for first in (0..len).step_by(PIECE) {
                    let piece = PIECE.min(len - first);
                    let sum = dispatch!(self.isa, |simd| {
                        exponentiate::<_, false>(simd, scratch.cast(), x.add(first), piece, max)
                    });
                    total += f64::from(sum);
                }
                let loss = total.ln() as f32 + (max - x.add(label).read_unaligned());
                at.f32(0).write_unaligned(loss);
            }
        }
        Ok(())
    }
}
