//! Fused elementwise expressions and copies over operands with any strides.

use std::sync::Arc;

use schwann_ir::EvalError;

use crate::copy::{Matrix, copy};
use crate::loop_nest::{Axis, Pointers, Space};
use crate::simd::Isa;
use crate::{Axes, Context, FusedExpression, Job, Kernel, Layout, Split, Work};

/// Computes each element of the output from the elements of the inputs at the same index.
#[derive(Clone, Debug)]
pub enum Map {
    /// Copies its one input.
    Copy,
    /// Evaluates a fused expression.
    Fused(Arc<FusedExpression>),
}

impl Kernel for Map {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        /// The most elements in a piece of one row; longer rows are shared among chunks.
        const PIECE: usize = 8192;
        let (instructions, scratch) = match self {
            Self::Copy => {
                assert_eq!(operands[0].dtype, operands[1].dtype);
                (1, 0)
            }
            Self::Fused(expression) => {
                expression.assert_fits(operands);
                (expression.instructions().len(), expression.scratch())
            }
        };
        let mut axes: Axes<Axis> = (0..operands[0].rank())
            .map(|axis| Axis::of(operands, axis, |_| true))
            .collect();
        axes.sort_by_key(|axis| std::cmp::Reverse(axis.strides[0].abs()));
        let Space {
            mut outer,
            inner: columns,
        } = Space::new(axes);
        if let Some(best) = self.row_axis(operands, &outer, &columns) {
            outer[best..].rotate_left(1);
        }
        let rows = Space::new(outer);
        let pieces = Split::at_most(columns.len, PIECE);
        let cycles = 8 + pieces.short * (1 + instructions) / 4;
        let chunks = Split::for_threads(rows.len() * pieces.parts, cycles, context.threads);
        let size = operands[0].dtype.size();
        Box::new(MapJob {
            map: self.clone(),
            isa: context.isa,
            rows,
            columns,
            pieces,
            chunks,
            size,
            scratch,
        })
    }
}

impl Map {
    /// Which of the `outer` axes should give the rows of each block, if not simply the last.
    fn row_axis(&self, operands: &[Layout], outer: &[Axis], columns: &Axis) -> Option<usize> {
        /// A block with fewer elements does not repay its set-up.
        const SMALL_BLOCK: usize = 256;
        /// The elements in a row of the widest panel.
        const SHORT_ROW: usize = 64;
        // If an input is transposed against the output, take the axis along which it is contiguous.
        let size_of = |operand: usize| operands[operand].dtype.size() as isize;
        let is_transposed = |&operand: &usize| columns.strides[operand].abs() > size_of(operand);
        if let Some(input) = (1..operands.len()).find(is_transposed)
            && let Some(best) = outer
                .iter()
                .position(|axis| axis.strides[input] == size_of(input))
        {
            return Some(best);
        }
        // Packing a matrix from memory is faster along its own rows than down each narrow panel.
        let row_bytes = columns.strides[1] * columns.len as isize;
        if matches!(self, Self::Copy)
            && columns.len <= SHORT_ROW
            && let Some(best) = outer.iter().position(|axis| axis.strides[1] == row_bytes)
            && outer[best].len * columns.len >= SMALL_BLOCK
        {
            return Some(best);
        }
        if outer.last()?.len * columns.len < SMALL_BLOCK {
            return (0..outer.len()).max_by_key(|&axis| outer[axis].len);
        }
        None
    }
}

struct MapJob {
    map: Map,
    isa: Isa,
    rows: Space,
    columns: Axis,
    pieces: Split,
    /// Over the rows of each piece in turn.
    chunks: Split,
    size: usize,
    scratch: usize,
}

impl Job for MapJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: self.scratch,
            flops: 0,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let items = self.chunks.range(chunk);
        let height = self.rows.len();
        for piece in items.start / height..items.end.div_ceil(height) {
            let span = self.pieces.range(piece);
            let first = piece * height;
            let columns = Axis {
                len: span.len(),
                ..self.columns
            };
            let points = items.start.saturating_sub(first)..height.min(items.end - first);
            for (at, len) in self
                .rows
                .runs(operands.advance(&columns.strides, span.start), points)
            {
                let rows = Axis {
                    len,
                    ..self.rows.inner
                };
                let block = |i: usize| Matrix {
                    start: at.0[i],
                    row_stride: rows.strides[i],
                    column_stride: columns.strides[i],
                };
                // SAFETY: the block lies within the operands, and no other chunk has it.
                unsafe {
                    match &self.map {
                        Map::Copy => {
                            copy(self.isa, block(0), block(1), [len, columns.len], self.size)
                        }
                        Map::Fused(expression) => {
                            expression.apply(self.isa, &at, &rows, &columns, scratch)?
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
