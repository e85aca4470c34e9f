//! The job of kernels that work on each row of `f32` by itself. Rows are the last axis, and must be
//! contiguous.

use schwann_ir::EvalError;

use crate::loop_nest::{Pointers, Space};
use crate::simd::{Isa, Simd, dispatch};
use crate::{Context, Job, Layout, Split, Work};

/// Vectors in flight, to hide the latency of a running sum.
pub(crate) const GROUP: usize = 4;

/// A function that computes one row of the output from the same row of each input.
pub(crate) trait RowFunction: Copy + Send + Sync + 'static {
    /// About how many cycles an element takes.
    const CYCLES: f32;

    /// # Safety
    /// Each operand must point at a row of `len` floats, or of what the function says.
    unsafe fn apply<S: Simd>(self, simd: S, rows: &Pointers, len: usize);

    fn bind_rows(self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let axis = operands[0].rank() - 1;
        let len = operands[0].size_from_end(1);
        for operand in operands {
            operand.assert_f32_rows();
            assert_eq!(operand.shape[axis], len);
        }
        self.bind_checked_rows(operands, len, context)
    }

    /// Binds to operands whose rows the caller has found to suit [`Self::apply`] for `len`.
    fn bind_checked_rows(self, operands: &[Layout], len: usize, context: Context) -> Box<dyn Job> {
        let rows = Space::of(operands, 0..operands[0].rank() - 1);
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
