//! The backward pass of attention, a head at a time.
//!
//! The probabilities P of a block of queries are recomputed, and used while they are in the cache.
//! dK and dV are summed transposed, so that P and the gradient of the scores are the right operands
//! of their GEMMs just as they lie.

use std::ops::Range;

use schwann_ir::EvalError;
use schwann_ir::ops::{self, EmptyRows};

use super::gemm::{MAX_ROWS, POST_OP_OPERAND, PanelGemm};
use crate::copy::{Matrix, copy};
use crate::epilogue::PostOp;
use crate::loop_nest::{Pointers, Space, Strides};
use crate::simd::{Isa, MAX_LANES, Simd, Vector, dispatch, with_subnormals_flushed};
use crate::softmax::{exponentiate, largest};
use crate::{Context, F32, Job, Kernel, Layout, Split, Work};

const OUTPUT: usize = 0;
const GRADIENT: usize = 1;
const QUERIES: usize = 2;
const KEYS: usize = 3;
const VALUES: usize = 4;
const BIAS: usize = 5;

/// The queries whose probabilities exist at a time. It is the K of the GEMMs that sum over queries.
const QUERY_BLOCK: usize = 2 * MAX_ROWS;

/// The operands are the output and those of [`ops::AttentionBackward`], all `f32` with contiguous
/// rows.
#[derive(Debug)]
pub struct AttentionBackward(pub ops::Attention);

impl Kernel for AttentionBackward {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        for operand in operands {
            operand.assert_f32_rows();
        }
        let axis = operands[OUTPUT].rank() - 2;
        let queries = operands[QUERIES].shape[axis];
        let keys = operands[KEYS].shape[axis];
        let head_dim = operands[KEYS].shape[axis + 1];
        let shapes = [
            [queries + 2 * keys, head_dim],
            [queries, head_dim],
            [queries, head_dim],
            [keys, head_dim],
            [keys, head_dim],
            [queries, keys],
        ];
        assert!(operands.len() > VALUES);
        let mut row_strides = Strides::default();
        for (index, (operand, shape)) in operands.iter().zip(shapes).enumerate() {
            assert_eq!(operand.shape[axis..], shape);
            row_strides[index] = operand.strides[axis];
        }
        let heads = Space::of(operands, 0..axis);
        let flops = 10 * (queries * keys) as u64 * head_dim as u64;
        Box::new(BackwardJob {
            op: self.0.clone(),
            isa: context.isa,
            row_strides,
            has_bias: operands.len() > BIAS,
            chunks: Split::for_threads(heads.len(), 1000 + flops as usize / 32, context.threads),
            flops: flops * heads.len() as u64,
            heads,
            queries,
            keys,
            head_dim,
        })
    }
}

struct BackwardJob {
    op: ops::Attention,
    isa: Isa,
    heads: Space,
    row_strides: Strides,
    has_bias: bool,
    queries: usize,
    keys: usize,
    head_dim: usize,
    chunks: Split,
    flops: u64,
}

/// Matrices in a thread's own memory. The suffix `_t` stands for transposed.
struct Scratch {
    keys: Matrix,
    keys_t: Matrix,
    values_t: Matrix,
    /// The gradient of the keys, summed over the queries so far.
    d_keys_t: Matrix,
    /// The gradient of the values, summed over the queries so far.
    d_values_t: Matrix,
    /// For a block of queries: the gradient of the probabilities, and then of the scores.
    d_scores: Matrix,
    /// For a block of queries: the scores, and then the probabilities.
    probs: Matrix,
    /// A block of the queries, or of the gradient of the output.
    left_t: Matrix,
}

/// Floats between rows of `len`: an odd number of cache lines, which spreads the rows over the
/// cache's sets.
fn row_stride(len: usize) -> usize {
    (len.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

impl Job for BackwardJob {
    fn work(&self) -> Work {
        let floats: usize = self
            .scratch_shapes()
            .iter()
            .map(|&[rows, len]| rows * row_stride(len))
            .sum();
        Work {
            chunks: self.chunks.parts,
            scratch: floats * F32 as usize,
            flops: self.flops,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        mut scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let [
            keys,
            keys_t,
            values_t,
            d_keys_t,
            d_values_t,
            d_scores,
            probs,
            left_t,
        ] = self.scratch_shapes().map(|[rows, len]| {
            let block = Matrix {
                start: scratch,
                row_stride: row_stride(len) as isize * F32,
                column_stride: F32,
            };
            scratch = block.at(rows, 0);
            block
        });
        let scratch = Scratch {
            keys,
            keys_t,
            values_t,
            d_keys_t,
            d_values_t,
            d_scores,
            probs,
            left_t,
        };
        for head in self.chunks.range(chunk) {
            // SAFETY: the head exists, no other chunk has it, and the scratch has the shapes that
            // `work` counted.
            with_subnormals_flushed(|| unsafe {
                let at = self.heads.at(operands, head);
                dispatch!(self.isa, |simd| self.head(simd, &at, &scratch))
            });
        }
        Ok(())
    }
}

impl BackwardJob {
    /// The rows and columns of each field of [`Scratch`].
    fn scratch_shapes(&self) -> [[usize; 2]; 8] {
        let transposed = [self.head_dim, self.keys];
        let by_key = [QUERY_BLOCK, self.keys];
        [
            [self.keys, self.head_dim],
            transposed,
            transposed,
            transposed,
            transposed,
            by_key,
            by_key,
            [self.head_dim, QUERY_BLOCK],
        ]
    }

    /// The number of keys that a query sees.
    #[inline(always)]
    fn visible_keys(&self, query: usize) -> usize {
        if self.op.causal {
            (query + 1 + self.keys).saturating_sub(self.queries)
        } else {
            self.keys
        }
    }

    /// The matrix of `operand` for the head at `at`.
    #[inline(always)]
    fn matrix(&self, at: &Pointers, operand: usize) -> Matrix {
        Matrix {
            start: at.0[operand],
            row_stride: self.row_strides[operand],
            column_stride: F32,
        }
    }

    /// Writes dQ, dK and dV of the head at `at`, one below the other.
    #[inline(always)]
    unsafe fn head<S: Simd>(&self, simd: S, at: &Pointers, scratch: &Scratch) {
        let Self {
            isa,
            queries,
            keys,
            head_dim,
            ..
        } = *self;
        let k = self.matrix(at, KEYS);
        let v = self.matrix(at, VALUES);
        let d_keys = self.matrix(at, OUTPUT).starting_at(queries, 0);
        let d_values = d_keys.starting_at(keys, 0);
        // SAFETY: each matrix holds the rows and columns that are named for it, as `bind` checked.
        unsafe {
            copy(isa, scratch.keys, k, [keys, head_dim], 4);
            copy(isa, scratch.keys_t, k.transposed(), [head_dim, keys], 4);
            copy(isa, scratch.values_t, v.transposed(), [head_dim, keys], 4);
            for sums in [scratch.d_keys_t, scratch.d_values_t] {
                sums.start
                    .write_bytes(0, head_dim * sums.row_stride as usize);
            }
            for first in (0..queries).step_by(QUERY_BLOCK) {
                self.query_block(simd, at, first..queries.min(first + QUERY_BLOCK), scratch);
            }
            for (to, sums) in [(d_keys, scratch.d_keys_t), (d_values, scratch.d_values_t)] {
                copy(isa, to, sums.transposed(), [keys, head_dim], 4);
            }
        }
    }

    /// Writes dQ for `queries`, and adds their part to dK and dV.
    #[inline(always)]
    unsafe fn query_block<S: Simd>(
        &self,
        simd: S,
        at: &Pointers,
        queries: Range<usize>,
        scratch: &Scratch,
    ) {
        let head_dim = self.head_dim;
        let count = queries.len();
        let keys = self.visible_keys(queries.end - 1);
        let q = self.matrix(at, QUERIES).starting_at(queries.start, 0);
        let d_q = self.matrix(at, OUTPUT).starting_at(queries.start, 0);
        let d_output = self.matrix(at, GRADIENT).starting_at(queries.start, 0);
        let add_bias = if self.op.masking {
            PostOp::Mask(POST_OP_OPERAND)
        } else {
            PostOp::Add(POST_OP_OPERAND)
        };
        let post_ops = [PostOp::Scale(self.op.scale as f32), add_bias];
        let plain = BlockGemm {
            m: count,
            n: keys,
            k: head_dim,
            accumulates: false,
            post_ops: &[],
            post_op_operand: self.matrix(at, BIAS).starting_at(queries.start, 0),
        };
        let scores = BlockGemm {
            post_ops: &post_ops[..1 + usize::from(self.has_bias)],
            ..plain
        };
        let over_keys = BlockGemm {
            n: head_dim,
            k: keys,
            ..plain
        };
        let over_queries = BlockGemm {
            m: head_dim,
            k: count,
            accumulates: true,
            ..plain
        };
        // SAFETY: the operands have these queries, and the scratch has room for a block of them.
        unsafe {
            scores.run(simd, scratch.probs, q, scratch.keys_t);
            plain.run(simd, scratch.d_scores, d_output, scratch.values_t);
            self.softmax_backward(simd, queries, scratch);
            over_keys.run(simd, d_q, scratch.d_scores, scratch.keys);
            for (sums, left, right) in [
                (scratch.d_keys_t, q, scratch.d_scores),
                (scratch.d_values_t, d_output, scratch.probs),
            ] {
                copy(
                    self.isa,
                    scratch.left_t,
                    left.transposed(),
                    [head_dim, count],
                    4,
                );
                over_queries.run(simd, sums, scratch.left_t, right);
            }
        }
    }

    /// Turns the scores of `queries` into probabilities, and the gradient of the probabilities into
    /// the gradient of `Q K^T`.
    #[inline(always)]
    unsafe fn softmax_backward<S: Simd>(&self, simd: S, queries: Range<usize>, scratch: &Scratch) {
        let keys = self.visible_keys(queries.end - 1);
        for (row, query) in queries.enumerate() {
            let gradient = scratch.d_scores.at::<f32>(row, 0);
            let probs = scratch.probs.at::<f32>(row, 0);
            let visible = self.visible_keys(query);
            // SAFETY: both rows have room for all keys, in whole vectors.
            unsafe {
                let max = largest(simd, probs, visible).at_least(f32::MIN);
                let total = exponentiate::<_, false>(simd, probs, probs, visible, max);
                let visible = if self.op.empty_rows == EmptyRows::Zeros && !total.is_normal() {
                    0
                } else {
                    visible
                };
                for row in [gradient, probs] {
                    row.add(visible)
                        .write_bytes(0, keys.next_multiple_of(S::LANES) - visible);
                }
                let inverse_sum = simd.splat(total.recip());
                let mut mean = simd.splat(0.0);
                for at in (0..visible).step_by(S::LANES) {
                    let prob = simd.load(probs.add(at)) * inverse_sum;
                    simd.store(probs.add(at), prob);
                    mean = prob.mul_add(simd.load(gradient.add(at)), mean);
                }
                // Where the bias has replaced every score, the probabilities no longer depend on
                // the dot products.
                let is_replaced =
                    self.has_bias && self.op.masking && max < ops::Attention::MASKED as f32;
                let mean = simd.splat(simd.sum_lanes(mean));
                let scale = simd.splat(if is_replaced {
                    0.0
                } else {
                    self.op.scale as f32
                });
                for at in (0..visible).step_by(S::LANES) {
                    let centered = simd.load(gradient.add(at)) - mean;
                    simd.store(
                        gradient.add(at),
                        centered * simd.load(probs.add(at)) * scale,
                    );
                }
            }
        }
    }
}

/// The sizes and options of a GEMM over any number of rows and panels.
#[derive(Clone, Copy)]
struct BlockGemm<'a> {
    m: usize,
    n: usize,
    k: usize,
    /// Whether the result is added to the output.
    accumulates: bool,
    post_ops: &'a [PostOp],
    post_op_operand: Matrix,
}

impl BlockGemm<'_> {
    /// # Safety
    /// The matrices must have these sizes with contiguous rows, `right` in whole vectors.
    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S, output: Matrix, left: Matrix, right: Matrix) {
        let nr = S::LANES * S::TILE_VECTORS;
        // A function of its own, which the five GEMMs share.
        simd.vectorize(
            #[inline(always)]
            || {
                for column in (0..self.n).step_by(nr) {
                    for row in (0..self.m).step_by(MAX_ROWS) {
                        let gemm = PanelGemm {
                            output: output.starting_at(row, column),
                            left: left.starting_at(row, 0),
                            right: right.at(0, column),
                            right_stride: (right.row_stride / F32) as usize,
                            k: self.k,
                            columns: nr.min(self.n - column),
                            accumulates: self.accumulates,
                            post_ops: self.post_ops,
                            post_op_operand: self.post_op_operand.starting_at(row, column),
                            prefetched: output,
                            prefetched_len: 0,
                        };
                        // SAFETY: the caller vouches for the matrices.
                        unsafe { gemm.run(simd, MAX_ROWS.min(self.m - row)) };
                    }
                }
            },
        );
    }
}
