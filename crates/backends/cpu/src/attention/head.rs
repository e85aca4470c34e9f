//! Flash attention for some queries of one head.

use std::ops::Range;

use schwann_ir::ops::{self, EmptyRows};

use super::gemm::{MAX_ROWS, POST_OP_OPERAND, PanelGemm};
use crate::copy::{Matrix, copy};
use crate::epilogue::PostOp;
use crate::gemm::microkernel::MR;
use crate::simd::{CACHE_LINE, Isa, MAX_LANES, Simd, Vector, prefetch_l2};
use crate::softmax::exponentiate;
use crate::{F32, Split};

/// The keys that are packed at a time: a multiple of every panel width.
const KEY_BLOCK: usize = 256;
/// The queries whose scores exist at a time.
const QUERY_BLOCK: usize = MAX_ROWS;
/// Floats between rows of scores. The extra line spreads them over the cache's sets.
const SCORE_STRIDE: usize = KEY_BLOCK + MAX_LANES;
/// A multiple of every panel width.
const WIDEST_PANEL: usize = 64;

/// The sizes that decide the layout of the scratch memory.
#[derive(Clone, Copy)]
pub(super) struct HeadShape {
    /// The head dim of the queries and keys.
    pub head_dim: usize,
    /// The head dim of the values and the output.
    pub value_dim: usize,
    pub max_queries: usize,
    pub max_keys: usize,
    /// Whether keys and values are stored as `bfloat16`.
    pub is_bf16: bool,
}

impl HeadShape {
    /// Floats between the packed rows of values.
    fn value_stride(self) -> usize {
        self.value_dim.next_multiple_of(MAX_LANES)
    }

    /// The floats in each field of [`Scratch`].
    fn parts(self) -> [usize; 6] {
        let keys = if self.max_keys == 0 {
            0
        } else {
            KEY_BLOCK.next_multiple_of(WIDEST_PANEL)
        };
        [
            keys * self.head_dim,
            keys * self.value_stride(),
            if self.is_bf16 {
                WIDEST_PANEL * self.head_dim
            } else {
                0
            },
            QUERY_BLOCK * SCORE_STRIDE,
            self.max_queries,
            self.max_queries,
        ]
    }

    pub fn scratch(self) -> usize {
        self.parts().iter().sum::<usize>() * F32 as usize
    }
}

struct Scratch {
    /// A block of keys, transposed, in panels.
    keys: *mut f32,
    values: *mut f32,
    /// `bfloat16` keys as `f32`, on their way into a panel.
    widened: *mut f32,
    scores: *mut f32,
    /// For each query, the largest score so far.
    row_max: *mut f32,
    /// For each query, the sum so far of `e^(score - largest)`.
    row_sums: *mut f32,
}

/// A range of the queries of one head, with what they attend to.
pub(super) struct Head<'a> {
    pub op: &'a ops::Attention,
    pub isa: Isa,
    pub shape: HeadShape,
    pub output: Matrix,
    pub queries: Matrix,
    pub bias: Option<Matrix>,
    /// The number of queries.
    pub count: usize,
    /// How many keys the first query sees, if the attention is causal.
    pub first_visible: isize,
    pub keys: Matrix,
    pub values: Matrix,
    /// The number of keys.
    pub key_count: usize,
    pub next: NextHead,
}

/// The operands of the head that comes next. Their rows are short pieces that lie far apart, which
/// no hardware prefetcher foresees, so each phase of this head prefetches one of them.
#[derive(Clone, Copy)]
pub(super) struct NextHead {
    pub output: Matrix,
    pub queries: Matrix,
    pub keys: Matrix,
    pub values: Matrix,
}

#[inline(always)]
fn prefetch_row(block: Matrix, row: usize, len: usize) {
    let start = block.at::<f32>(row, 0);
    for column in (0..len).step_by(CACHE_LINE / 4) {
        prefetch_l2(start.wrapping_add(column).cast());
    }
}

/// Copies contiguous rows of `bfloat16` as `f32`.
#[inline(always)]
unsafe fn widen<S: Simd>(simd: S, to: Matrix, from: Matrix, rows: usize, columns: usize) {
    let whole = columns - columns % S::LANES;
    for row in 0..rows {
        let to = to.at::<f32>(row, 0);
        let from = from.at::<u16>(row, 0);
        // SAFETY: both rows have `columns` elements.
        unsafe {
            for at in (0..whole).step_by(S::LANES) {
                simd.store(to.add(at), simd.load_bf16(from.add(at).cast()));
            }
            for at in whole..columns {
                let bits = u32::from(from.add(at).read_unaligned()) << 16;
                to.add(at).write(f32::from_bits(bits));
            }
        }
    }
}

impl Head<'_> {
    /// # Safety
    /// The matrices must hold the queries and keys that are counted here, and `scratch` be
    /// [`HeadShape::scratch`] bytes.
    #[inline(always)]
    pub unsafe fn attend<S: Simd>(&self, simd: S, mut scratch: *mut f32) {
        let [keys, values, widened, scores, row_max, row_sums] = self.shape.parts().map(|len| {
            let start = scratch;
            scratch = scratch.wrapping_add(len);
            start
        });
        let scratch = Scratch {
            keys,
            values,
            widened,
            scores,
            row_max,
            row_sums,
        };
        let key_count = self.visible_keys(self.count.saturating_sub(1));
        // SAFETY: every step works on the queries and keys of this head, in the parts of the
        // scratch made for them.
        unsafe {
            // A finite start keeps `score - largest` from being NaN while all scores are minus
            // infinity.
            std::slice::from_raw_parts_mut(row_max, self.count).fill(f32::MIN);
            std::slice::from_raw_parts_mut(row_sums, self.count).fill(0.0);
            for first in (0..key_count.max(1)).step_by(KEY_BLOCK) {
                let end = key_count.min(first + KEY_BLOCK);
                self.pack(simd, first..end, &scratch);
                let tiles = self.count.div_ceil(MR);
                for tiles in Split::at_most(tiles, QUERY_BLOCK / MR).ranges() {
                    let queries = tiles.start * MR..self.count.min(tiles.end * MR);
                    let visible = self.visible_keys(queries.end.saturating_sub(1));
                    let keys = first..visible.clamp(first, end);
                    self.compute_scores(simd, queries.clone(), keys.clone(), &scratch);
                    self.online_softmax(simd, queries.clone(), keys.clone(), &scratch);
                    self.accumulate_values(simd, queries.clone(), keys, end == key_count, &scratch);
                    if end == key_count {
                        self.clear_empty_rows(queries, &scratch);
                    }
                }
            }
        }
    }

    /// The number of keys that a query sees.
    #[inline(always)]
    fn visible_keys(&self, query: usize) -> usize {
        if self.op.causal {
            query
                .saturating_add_signed(self.first_visible)
                .min(self.key_count)
        } else {
            self.key_count
        }
    }

    /// Packs a block of `keys`, transposed and in panels, and their values.
    #[inline(always)]
    unsafe fn pack<S: Simd>(&self, simd: S, keys: Range<usize>, scratch: &Scratch) {
        let HeadShape {
            head_dim,
            value_dim,
            is_bf16,
            ..
        } = self.shape;
        let value_stride = self.shape.value_stride();
        let nr = S::LANES * S::TILE_VECTORS;
        for done in (0..keys.len()).step_by(nr) {
            let len = nr.min(keys.len() - done);
            let mut key_rows = self.keys.starting_at(keys.start + done, 0);
            let value_rows = self.values.starting_at(keys.start + done, 0);
            let dense = |start: *mut f32, row: usize| Matrix {
                start: start.cast(),
                row_stride: row as isize * F32,
                column_stride: F32,
            };
            // SAFETY: the rows hold `len` tokens, and the scratch a whole block of them.
            unsafe {
                let values = dense(scratch.values.add(done * value_stride), value_stride);
                if is_bf16 {
                    let widened = dense(scratch.widened, head_dim);
                    widen(simd, values, value_rows, len, value_dim);
                    widen(simd, widened, key_rows, len, head_dim);
                    key_rows = widened;
                } else {
                    copy(self.isa, values, value_rows, [len, value_dim], 4);
                }
                let packed = dense(scratch.keys.add(done * head_dim), nr);
                copy(self.isa, packed, key_rows.transposed(), [head_dim, len], 4);
            }
        }
    }

    /// The scores `Q K^T * scale + bias` for `keys`, which start where the packed keys do.
    #[inline(always)]
    unsafe fn compute_scores<S: Simd>(
        &self,
        simd: S,
        queries: Range<usize>,
        keys: Range<usize>,
        scratch: &Scratch,
    ) {
        let head_dim = self.shape.head_dim;
        let nr = S::LANES * S::TILE_VECTORS;
        let post_ops = [
            PostOp::Scale(self.op.scale as f32),
            if self.op.masking {
                PostOp::Mask(POST_OP_OPERAND)
            } else {
                PostOp::Add(POST_OP_OPERAND)
            },
        ];
        for first in (0..keys.len()).step_by(nr) {
            let gemm = PanelGemm {
                output: scratch.scores(first),
                left: self.queries.starting_at(queries.start, 0),
                right: scratch.keys.wrapping_add(first * head_dim),
                right_stride: nr,
                k: head_dim,
                columns: nr.min(keys.len() - first),
                accumulates: false,
                post_ops: if self.bias.is_some() {
                    &post_ops
                } else {
                    &post_ops[..1]
                },
                post_op_operand: self
                    .bias
                    .unwrap_or(self.queries)
                    .starting_at(queries.start, keys.start + first),
                prefetched: self.next.keys.starting_at(queries.start, 0),
                prefetched_len: if first == 0 { head_dim } else { 0 },
            };
            // SAFETY: the panel was packed, and the scores have room for a block.
            unsafe { gemm.run(simd, queries.len()) };
        }
    }

    /// One round of the online softmax: turns scores into unnormalized probabilities, and rescales
    /// the sum and the output so far of each query whose largest score rose.
    #[inline(always)]
    unsafe fn online_softmax<S: Simd>(
        &self,
        simd: S,
        queries: Range<usize>,
        keys: Range<usize>,
        scratch: &Scratch,
    ) {
        let HeadShape {
            head_dim,
            value_dim,
            ..
        } = self.shape;
        let NextHead {
            queries: next_queries,
            output: next_output,
            ..
        } = self.next;
        let scores = scratch.scores(0);
        let padded = keys.len().next_multiple_of(S::LANES);
        let lowest = simd.splat(f32::NEG_INFINITY);
        // SAFETY: rows of scores have room for whole vectors, and each query has a largest score
        // and a row sum.
        unsafe {
            // Two loops rather than one, so that the horizontal steps of neighbouring rows overlap.
            for (row, query) in queries.clone().enumerate() {
                prefetch_row(next_queries, query, head_dim);
                let scores = scores.at::<f32>(row, 0);
                let mut largest = lowest;
                let visible = self.visible_keys(query).clamp(keys.start, keys.end) - keys.start;
                let whole = visible - visible % S::LANES;
                for at in (0..whole).step_by(S::LANES) {
                    largest = largest.at_least(simd.load(scores.add(at)));
                }
                if whole < visible {
                    let score = simd.load_first(scores.add(whole), visible - whole, lowest);
                    simd.store(scores.add(whole), score);
                    largest = largest.at_least(score);
                }
                let old_max = *scratch.row_max.add(query);
                let new_max = simd.max_lane(largest);
                *scratch.row_max.add(query) = old_max.at_least(new_max);
                if keys.start > 0 && new_max > old_max {
                    let correction = (old_max - new_max).exp();
                    *scratch.row_sums.add(query) *= correction;
                    self.scale_output(simd, query, correction);
                }
            }
            for (row, query) in queries.enumerate() {
                prefetch_row(next_output, query, value_dim);
                // Only what the query sees, so that the order of its sum does not depend on the
                // other queries.
                let visible = self.visible_keys(query).clamp(keys.start, keys.end) - keys.start;
                let scores = scores.at::<f32>(row, 0);
                let own_end = visible.next_multiple_of(S::LANES);
                let max = *scratch.row_max.add(query);
                let sum = exponentiate::<_, false>(simd, scores, scores, own_end, max);
                *scratch.row_sums.add(query) += sum;
                for at in (own_end..padded).step_by(S::LANES) {
                    simd.store(scores.add(at), simd.splat(0.0));
                }
            }
        }
    }

    /// Adds `P V` to the output. After the last block of keys, it divides the output by the row
    /// sums.
    #[inline(always)]
    unsafe fn accumulate_values<S: Simd>(
        &self,
        simd: S,
        queries: Range<usize>,
        keys: Range<usize>,
        is_last: bool,
        scratch: &Scratch,
    ) {
        let nr = S::LANES * S::TILE_VECTORS;
        let mut inverse_sums = [0.0_f32; QUERY_BLOCK];
        for (inverse, query) in inverse_sums.iter_mut().zip(queries.clone()) {
            // SAFETY: the query has a row sum.
            *inverse = unsafe { *scratch.row_sums.add(query) }.recip();
        }
        for first in (0..self.shape.value_dim).step_by(nr) {
            let columns = nr.min(self.shape.value_dim - first);
            let gemm = PanelGemm {
                output: self.output.starting_at(queries.start, first),
                left: scratch.scores(0),
                right: scratch.values.wrapping_add(first),
                right_stride: self.shape.value_stride(),
                k: keys.len(),
                columns,
                accumulates: keys.start > 0,
                post_ops: if is_last {
                    &[PostOp::ScaleRows(POST_OP_OPERAND)]
                } else {
                    &[]
                },
                post_op_operand: Matrix {
                    start: inverse_sums.as_mut_ptr().cast(),
                    row_stride: F32,
                    column_stride: 0,
                },
                prefetched: self.next.values.starting_at(queries.start, first),
                prefetched_len: columns,
            };
            // SAFETY: the values were packed, with rows padded to whole vectors.
            unsafe { gemm.run(simd, queries.len()) };
        }
    }

    /// Zeroes the output of the queries whose keys are all masked, unless the operator asks for NaN
    /// there.
    #[inline(always)]
    unsafe fn clear_empty_rows(&self, queries: Range<usize>, scratch: &Scratch) {
        // With no keys at all there are no probabilities to be NaN.
        if self.op.empty_rows == EmptyRows::Nan && self.shape.max_keys > 0 {
            return;
        }
        for query in queries {
            // SAFETY: the query has a row sum and a row of output.
            unsafe {
                if !(*scratch.row_sums.add(query)).is_normal() {
                    self.output
                        .at::<u8>(query, 0)
                        .write_bytes(0, self.shape.value_dim * F32 as usize);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn scale_output<S: Simd>(&self, simd: S, query: usize, factor: f32) {
        let row = self.output.at::<f32>(query, 0);
        for at in (0..self.shape.value_dim).step_by(S::LANES) {
            let left = self.shape.value_dim - at;
            // SAFETY: only the rest of the row is touched.
            unsafe {
                let scaled = simd.load_upto(row.add(at), left) * simd.splat(factor);
                simd.store_upto(row.add(at), left, scaled);
            }
        }
    }
}

impl Scratch {
    /// The scores from key `first` on.
    #[inline(always)]
    fn scores(&self, first: usize) -> Matrix {
        Matrix {
            start: self.scores.wrapping_add(first).cast(),
            row_stride: SCORE_STRIDE as isize * F32,
            column_stride: F32,
        }
    }
}
