//! The gradients of attention, a head at a time.
//!
//! The weights of a block of queries are computed again, and used while they are in the cache. The
//! gradients of the keys and the values are summed transposed, so that those weights are the right
//! factor of a product just as they lie.

use std::ops::Range;

use schwann_ir::EvalError;
use schwann_ir::ops::{self, EmptyRows};

use super::product::{MAX_ROWS, Product, STAGED};
use crate::copy::{Block, copy};
use crate::epilogue::Stage;
use crate::rows::{exponentiate, largest};
use crate::simd::{Isa, MAX_LANES, Simd, Vector, dispatch, with_subnormals_flushed};
use crate::space::{Axis, Pointers, Space};
use crate::{Context, F32, Job, Kernel, Layout, Split, Work};

const OUTPUT: usize = 0;
const GRADIENT: usize = 1;
const QUERIES: usize = 2;
const KEYS: usize = 3;
const VALUES: usize = 4;
const BIAS: usize = 5;

/// The queries whose weights exist at a time. It is the depth of the products that sum over
/// queries.
const QUERY_BLOCK: usize = 2 * MAX_ROWS;

/// The operands are the output and those of [`ops::AttentionBackward`], all `f32` with contiguous
/// rows.
#[derive(Debug)]
pub struct AttentionBackward(pub ops::Attention);

impl Kernel for AttentionBackward {
    fn name(&self) -> String {
        "attention_backward".into()
    }

    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        operands.iter().for_each(Layout::assert_f32_rows);
        let axis = operands[OUTPUT].rank() - 2;
        let queries = operands[QUERIES].shape[axis];
        let keys = operands[KEYS].shape[axis];
        let width = operands[KEYS].shape[axis + 1];
        let shapes = [
            [queries + 2 * keys, width],
            [queries, width],
            [queries, width],
            [keys, width],
            [keys, width],
            [queries, keys],
        ];
        assert!(
            operands.len() > VALUES
                && operands
                    .iter()
                    .zip(shapes)
                    .all(|(operand, shape)| operand.shape[axis..] == shape)
        );
        let heads = Space::of(operands, 0..axis);
        let flops = 10 * (queries * keys) as u64 * width as u64;
        Box::new(GradientJob {
            op: self.0.clone(),
            isa: context.isa,
            rows: Axis {
                len: 0,
                strides: std::array::from_fn(|at| {
                    operands.get(at).map_or(0, |own| own.strides[axis])
                }),
            },
            has_bias: operands.len() > BIAS,
            chunks: Split::for_threads(heads.len(), 1000 + flops as usize / 32, context.threads),
            flops: flops * heads.len() as u64,
            heads,
            queries,
            keys,
            width,
        })
    }
}

struct GradientJob {
    op: ops::Attention,
    isa: Isa,
    heads: Space,
    /// Only its strides count.
    rows: Axis,
    has_bias: bool,
    queries: usize,
    keys: usize,
    width: usize,
    chunks: Split,
    flops: u64,
}

/// Matrices in a thread's own memory.
struct Scratch {
    /// The keys, and the keys and the values transposed.
    keys: Block,
    transposed: [Block; 2],
    /// The gradients of those two so far.
    sums: [Block; 2],
    /// For a block of queries: the gradient of the scores, and the weights.
    by_key: [Block; 2],
    /// That block of the queries or of the gradient, transposed.
    left: Block,
}

/// Floats between rows of `len`: an odd number of cache lines, which spreads the rows over the
/// cache's sets.
fn row_stride(len: usize) -> usize {
    (len.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

impl Job for GradientJob {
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
        let [keys, k, v, of_k, of_v, of_scores, weights, left] =
            self.scratch_shapes().map(|[rows, len]| {
                let block = Block {
                    start: scratch,
                    row: row_stride(len) as isize * F32,
                    column: F32,
                };
                scratch = block.at(rows, 0);
                block
            });
        let scratch = Scratch {
            keys,
            transposed: [k, v],
            sums: [of_k, of_v],
            by_key: [of_scores, weights],
            left,
        };
        for head in self.chunks.range(chunk) {
            // SAFETY: the head exists, no other chunk has it, and the scratch has the shapes that
            // `work` counted.
            with_subnormals_flushed(|| unsafe {
                dispatch!(self.isa, |simd| self.head(
                    simd,
                    &self.heads.at(operands, head),
                    &scratch
                ))
            });
        }
        Ok(())
    }
}

impl GradientJob {
    fn scratch_shapes(&self) -> [[usize; 2]; 8] {
        let transposed = [self.width, self.keys];
        let by_key = [QUERY_BLOCK, self.keys];
        [
            [self.keys, self.width],
            transposed,
            transposed,
            transposed,
            transposed,
            by_key,
            by_key,
            [self.width, QUERY_BLOCK],
        ]
    }

    /// The number of keys that a query sees.
    #[inline(always)]
    fn horizon(&self, query: usize) -> usize {
        if self.op.causal {
            (query + 1 + self.keys).saturating_sub(self.queries)
        } else {
            self.keys
        }
    }

    #[inline(always)]
    unsafe fn head<S: Simd>(&self, simd: S, at: &Pointers, scratch: &Scratch) {
        let block = |operand: usize| Block {
            start: at.0[operand],
            row: self.rows.strides[operand],
            column: F32,
        };
        let Self {
            isa,
            queries,
            keys,
            width,
            ..
        } = *self;
        // SAFETY: each block holds the rows and columns that are named for it, as `bind` checked.
        unsafe {
            copy(isa, scratch.keys, block(KEYS), [keys, width], 4);
            for (side, operand) in [KEYS, VALUES].into_iter().enumerate() {
                copy(
                    isa,
                    scratch.transposed[side],
                    block(operand).transposed(),
                    [width, keys],
                    4,
                );
                scratch.sums[side]
                    .start
                    .write_bytes(0, width * scratch.sums[side].row as usize);
            }
            for first in (0..queries).step_by(QUERY_BLOCK) {
                let own = first..queries.min(first + QUERY_BLOCK);
                let count = own.len();
                let seen = self.horizon(own.end - 1);
                let [of_scores, weights] = scratch.by_key;
                let [output, gradient, q, bias] =
                    [OUTPUT, GRADIENT, QUERIES, BIAS].map(|operand| block(operand).from(first, 0));
                let biased = if self.op.masking {
                    Stage::Mask(STAGED)
                } else {
                    Stage::Add(STAGED)
                };
                let stages =
                    &[Stage::Scale(self.op.scale as f32), biased][..1 + usize::from(self.has_bias)];
                multiply(
                    simd,
                    [weights, q, scratch.transposed[0], bias],
                    [count, width, seen],
                    stages,
                    false,
                );
                multiply(
                    simd,
                    [of_scores, gradient, scratch.transposed[1], bias],
                    [count, width, seen],
                    &[],
                    false,
                );
                self.through_softmax(simd, own, scratch);
                multiply(
                    simd,
                    [output, of_scores, scratch.keys, bias],
                    [count, seen, width],
                    &[],
                    false,
                );
                for (side, left) in [q, gradient].into_iter().enumerate() {
                    copy(isa, scratch.left, left.transposed(), [width, count], 4);
                    multiply(
                        simd,
                        [scratch.sums[side], scratch.left, scratch.by_key[side], bias],
                        [width, count, seen],
                        &[],
                        true,
                    );
                }
            }
            for (side, sums) in scratch.sums.into_iter().enumerate() {
                copy(
                    isa,
                    block(OUTPUT).from(queries + side * keys, 0),
                    sums.transposed(),
                    [keys, width],
                    4,
                );
            }
        }
    }

    /// Turns the scores of `queries` into weights, and the gradient of the weights into that of the
    /// dot products.
    #[inline(always)]
    unsafe fn through_softmax<S: Simd>(&self, simd: S, queries: Range<usize>, scratch: &Scratch) {
        let seen = self.horizon(queries.end - 1);
        for (row, query) in queries.enumerate() {
            let [gradient, weights] = scratch.by_key.map(|block| block.at::<f32>(row, 0));
            let visible = self.horizon(query);
            // SAFETY: both rows have room for all keys, in whole vectors.
            unsafe {
                let top = largest(simd, weights, visible).at_least(f32::MIN);
                let total = exponentiate::<_, false>(simd, weights, weights, visible, top);
                let visible = if self.op.empty_rows == EmptyRows::Zeros && !total.is_normal() {
                    0
                } else {
                    visible
                };
                for unseen in [gradient, weights] {
                    unseen
                        .add(visible)
                        .write_bytes(0, seen.next_multiple_of(S::LANES) - visible);
                }
                let share = simd.splat(total.recip());
                let mut mean = simd.splat(0.0);
                for at in (0..visible).step_by(S::LANES) {
                    let weight = simd.load(weights.add(at)) * share;
                    simd.store(weights.add(at), weight);
                    mean = weight.mul_add(simd.load(gradient.add(at)), mean);
                }
                // Where the bias has replaced every score, the weights no longer depend on the dot
                // products.
                let is_replaced =
                    self.has_bias && self.op.masking && top < ops::Attention::MASKED as f32;
                let mean = simd.splat(simd.sum_lanes(mean));
                let scale = simd.splat(if is_replaced {
                    0.0
                } else {
                    self.op.scale as f32
                });
                for at in (0..visible).step_by(S::LANES) {
                    simd.store(
                        gradient.add(at),
                        (simd.load(gradient.add(at)) - mean) * simd.load(weights.add(at)) * scale,
                    );
                }
            }
        }
    }
}

/// Writes `left` times `right` to `output`, or adds it if it `resumes`.
///
/// # Safety
/// The blocks must hold those sizes with contiguous rows, `right` in whole vectors, and `staged` if
/// a stage reads it.
#[inline(always)]
unsafe fn multiply<S: Simd>(
    simd: S,
    [output, left, right, staged]: [Block; 4],
    [rows, depth, columns]: [usize; 3],
    stages: &[Stage],
    resumes: bool,
) {
    let panel = S::LANES * S::TILE_VECTORS;
    // A function of its own, which the five products share.
    simd.vectorize(
        #[inline(always)]
        || {
            for column in (0..columns).step_by(panel) {
                for row in (0..rows).step_by(MAX_ROWS) {
                    let product = Product {
                        output: output.from(row, column),
                        left: left.from(row, 0),
                        right: right.at(0, column),
                        width: (right.row / F32) as usize,
                        depth,
                        columns: panel.min(columns - column),
                        resumes,
                        stages,
                        staged: staged.from(row, column),
                        fetched: (output, 0),
                    };
                    // SAFETY: the caller vouches for the blocks.
                    unsafe { product.run(simd, MAX_ROWS.min(rows - row)) };
                }
            }
        },
    );
}
