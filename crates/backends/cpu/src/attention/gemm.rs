//! The small GEMMs inside attention, on the GEMM microkernel.

use crate::copy::Matrix;
use crate::epilogue::PostOp;
use crate::gemm::microkernel::{self, KRun, LEFT, MR, OUTPUT, Panel, PrefetchStream, RowTable};
use crate::loop_nest::Pointers;
use crate::simd::{Dot, Simd};

/// The most rows of one GEMM.
pub(super) const MAX_ROWS: usize = 4 * MR;
/// The index by which a post-op names [`PanelGemm::post_op_operand`].
pub(super) const POST_OP_OPERAND: usize = 2;
const PREFETCHED: usize = 3;

/// The GEMM of a block of queries and one panel.
pub(super) struct PanelGemm<'a> {
    pub output: Matrix,
    pub left: Matrix,
    /// The packed panel: `k` rows that are `right_stride` floats apart.
    pub right: *const f32,
    pub right_stride: usize,
    pub k: usize,
    pub columns: usize,
    /// Whether the result is added to the output.
    pub accumulates: bool,
    pub post_ops: &'a [PostOp],
    pub post_op_operand: Matrix,
    /// Rows to prefetch meanwhile.
    pub prefetched: Matrix,
    /// The floats to prefetch in each of those rows.
    pub prefetched_len: usize,
}

impl PanelGemm<'_> {
    /// # Safety
    /// The output, the left operand and the post-ops' operand must have `rows` contiguous rows.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(self, simd: S, rows: usize) {
        let mut origin = Pointers::NULL;
        let mut table = RowTable::<MAX_ROWS, 4>(Default::default());
        for (operand, block) in [
            (OUTPUT, self.output),
            (LEFT, self.left),
            (POST_OP_OPERAND, self.post_op_operand),
            (PREFETCHED, self.prefetched),
        ] {
            origin.0[operand] = block.start;
            for (row, offset) in (0..).zip(&mut table.0[operand]) {
                *offset = row * block.row_stride;
            }
        }
        let panel = Panel {
            dot: Dot::F32,
            runs: &[KRun {
                start: 0,
                len: self.k,
            }],
            right: self.right,
            right_stride: self.right_stride,
            columns: self.columns,
            accumulates: self.accumulates,
            post_ops: self.post_ops,
            prefetched: &[PREFETCHED],
            prefetched_len: self.prefetched_len,
        };
        let rows = table.rows(&origin, rows);
        // SAFETY: the caller vouches for these rows.
        unsafe { microkernel::multiply(simd, rows, &panel, PrefetchStream::IDLE) };
    }
}
