//! Attention for one piece of work: some rows of queries of one KV head, a block at a time.

use std::ops::Range;

use schwann_ir::ops;

use super::KEY_BLOCK;
use super::block::{Block, Prefetcher};
use super::format::Format;
use super::partial::{HEADER_WORDS, Header, Partial};
use super::products::{
    MAX_IN_PLACE_ROWS, Packed, Stream, TILE_ROWS, Words, multiply_keys, multiply_values,
};
use super::work::{Piece, Sequence};
use crate::copy::Matrix;
use crate::epilogue::mask;
use crate::simd::{MAX_LANES, Simd, Vector};
use crate::softmax::exponentiate;

/// The rows whose scores exist at a time.
const ROW_BLOCK: usize = 4 * TILE_ROWS;
/// Floats between rows of scores. The extra line spreads them over the cache's sets.
const SCORE_STRIDE: usize = KEY_BLOCK + MAX_LANES;

/// The sizes that decide the layout of the scratch memory.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub head_dim: usize,
    pub padded_head_dim: usize,
    pub padded_value_dim: usize,
    /// The most rows in a piece.
    pub max_rows: usize,
}

impl Shape {
    /// The floats in each field of [`Scratch`].
    fn parts(self) -> [usize; 8] {
        let rows = self.max_rows.next_multiple_of(MAX_LANES);
        let packed_tokens = if self.max_rows > MAX_IN_PLACE_ROWS {
            KEY_BLOCK
        } else {
            0
        };
        [
            rows * self.padded_head_dim,
            rows,
            ROW_BLOCK * SCORE_STRIDE,
            ROW_BLOCK * (self.padded_value_dim + HEADER_WORDS),
            KEY_BLOCK,
            KEY_BLOCK,
            packed_tokens * self.padded_head_dim,
            packed_tokens * self.padded_value_dim,
        ]
    }

    pub fn scratch_bytes(self) -> usize {
        self.parts().iter().sum::<usize>() * size_of::<f32>()
    }
}

pub(super) struct Scratch {
    /// The piece's queries, as words.
    queries: Words,
    /// For each row, what turns its products into scores.
    score_factors: *mut f32,
    /// Scores, which become weights in place.
    scores: Words,
    /// The partial results for one block.
    results: Words,
    key_scales: *mut f32,
    value_scales: *mut f32,
    packed_keys: *mut f32,
    packed_values: *mut f32,
}

impl Scratch {
    /// Divides the [`Shape::scratch_bytes`] at `start`.
    pub fn new(shape: Shape, start: *mut u8) -> Self {
        let mut lens = shape.parts().into_iter();
        let mut rest = start.cast::<f32>();
        let mut next = || {
            let part = rest;
            rest = rest.wrapping_add(lens.next().expect("there is a length for each field"));
            part
        };
        let words = |start, stride| Words { start, stride };
        Self {
            queries: words(next(), shape.padded_head_dim),
            score_factors: next(),
            scores: words(next(), SCORE_STRIDE),
            results: words(next(), shape.padded_value_dim + HEADER_WORDS),
            key_scales: next(),
            value_scales: next(),
            packed_keys: next(),
            packed_values: next(),
        }
    }
}

/// A piece with its operands. Its *rows* go through the heads of the group for each query in turn.
///
/// The matrices have a row for each query of the step, and a column for each head of the group.
/// Each of their elements is the start of a contiguous row of the operand.
pub(super) struct Head<'a> {
    pub op: &'a ops::Attention,
    pub shape: Shape,
    pub scratch: &'a Scratch,
    pub piece: &'a Piece,
    pub sequence: &'a Sequence,
    pub group: usize,
    pub queries: Matrix,
    pub bias: Option<Matrix>,
    pub partials: Matrix,
    /// The sum of the weights of a query that sees no key.
    pub empty_sum: f32,
}

/// One row while it goes through a block.
#[derive(Clone, Copy, Default)]
struct Row {
    query: usize,
    member: usize,
    /// The keys of the block that it sees.
    visible: usize,
    max: f32,
    sum: f32,
    /// What the products of its weights have to be multiplied by.
    scale: f32,
}

impl Head<'_> {
    /// Computes block number `index` of the piece. Its blocks must come in order.
    ///
    /// # Safety
    /// The matrices must hold the piece's rows, `block` have the type of `F`, and the CPU its dot
    /// product.
    #[inline(always)]
    pub unsafe fn attend<S: Simd, F: Format>(
        &self,
        simd: S,
        index: usize,
        block: &Block,
        ahead: &Block,
    ) {
        let scratch = self.scratch;
        let stream = |rows, ahead| Stream {
            rows,
            ahead,
            count: block.len,
        };
        let keys = stream(&block.keys, &ahead.keys);
        let values = stream(&block.values, &ahead.values);
        let row_count = self.piece.queries.len() * self.group;
        // SAFETY: every step works on this piece and block, in the scratch that was made for them.
        unsafe {
            if index == self.piece.blocks.start {
                self.prepare_queries::<S, F>(simd);
            }
            let mut packed = None;
            if row_count > MAX_IN_PLACE_ROWS {
                packed = Some([
                    Packed::keys::<S, F>(simd, scratch.packed_keys, keys),
                    Packed::values::<S, F>(simd, scratch.packed_values, values),
                ]);
            }
            let steps = Packed::tile_steps::<S, F>(row_count, block);
            let mut prefetcher = Prefetcher::new(ahead, steps);
            let mut rows = [Row::default(); ROW_BLOCK];
            for first in (0..row_count).step_by(ROW_BLOCK) {
                let rows = &mut rows[..ROW_BLOCK.min(row_count - first)];
                self.describe(rows, first, index);
                // The last row sees the most.
                let count = rows[rows.len() - 1].visible;

                let queries = scratch.queries.starting_at(first, 0);
                if let Some([keys, _]) = packed {
                    let columns = count.next_multiple_of(S::LANES * S::TILE_VECTORS);
                    let sizes = [rows.len(), columns, self.shape.padded_head_dim / F::TERMS];
                    keys.multiply::<S, F>(simd, scratch.scores, queries, sizes, &mut prefetcher);
                } else {
                    multiply_keys::<S, F>(simd, scratch.scores, queries, rows.len(), keys);
                }
                if F::IS_QUANTIZED && first == 0 {
                    block.keys.copy_scales(scratch.key_scales, block.len);
                    block.values.copy_scales(scratch.value_scales, block.len);
                }

                // Loops of their own, so that the horizontal steps of neighbouring rows overlap.
                for (at, row) in rows.iter_mut().enumerate() {
                    let factor = *scratch.score_factors.add(first + at);
                    let scores = scratch.scores.at(at, 0);
                    row.max = self.finish_scores::<S, F>(simd, scores, row, factor, index);
                }
                for (at, row) in rows.iter_mut().enumerate() {
                    let scores = scratch.scores.at(at, 0);
                    let len = row.visible.next_multiple_of(S::LANES);
                    row.sum = exponentiate::<S, false>(simd, scores, scores, len, row.max);
                }
                for (at, row) in rows.iter_mut().enumerate() {
                    let weights = scratch.scores.at(at, 0);
                    row.scale = self.narrow_weights::<S, F>(simd, weights, row.visible..count);
                }

                if let Some([_, values]) = packed {
                    let steps = count.div_ceil(F::TERMS);
                    let sizes = [rows.len(), self.shape.padded_value_dim, steps];
                    values.multiply::<S, F>(
                        simd,
                        scratch.results,
                        scratch.scores,
                        sizes,
                        &mut prefetcher,
                    );
                } else {
                    let rows = rows.len();
                    multiply_values::<S, F>(simd, scratch.results, scratch.scores, rows, values);
                }
                for (at, row) in rows.iter().enumerate() {
                    self.deliver::<S, F>(simd, scratch.results.at(at, 0), row, index);
                }
            }
        }
    }

    /// Fills in which `rows` start at `first`, and what they see of block number `block`.
    #[inline(always)]
    fn describe(&self, rows: &mut [Row], first: usize, block: usize) {
        let mut query = self.piece.queries.start + first / self.group;
        let mut member = first % self.group;
        for row in rows {
            let visible = self.sequence.visible_keys(query);
            row.query = query;
            row.member = member;
            row.visible = visible.saturating_sub(block * KEY_BLOCK).min(KEY_BLOCK);
            member += 1;
            if member == self.group {
                member = 0;
                query += 1;
            }
        }
    }

    /// Copies the queries to the scratch, as words.
    #[inline(always)]
    unsafe fn prepare_queries<S: Simd, F: Format>(&self, simd: S) {
        let Shape {
            head_dim,
            padded_head_dim,
            ..
        } = self.shape;
        let mut row = 0;
        for query in self.piece.queries.clone() {
            for member in 0..self.group {
                let from = self.queries.at::<f32>(query, member);
                let to = self.scratch.queries.at(row, 0);
                // SAFETY: only the query is read, and the scratch has a padded row for it.
                unsafe {
                    for at in (0..padded_head_dim).step_by(S::LANES) {
                        let rest = head_dim.saturating_sub(at);
                        simd.store(to.add(at), simd.load_upto(from.wrapping_add(at), rest));
                    }
                    let scale = F::narrow_query(simd, to, padded_head_dim);
                    *self.scratch.score_factors.add(row) = scale * self.op.scale as f32;
                }
                row += 1;
            }
        }
    }

    /// Turns the products of `row` into scores, fills their last vector with minus infinity, and
    /// returns the largest.
    #[inline(always)]
    unsafe fn finish_scores<S: Simd, F: Format>(
        &self,
        simd: S,
        scores: *mut f32,
        row: &Row,
        factor: f32,
        block: usize,
    ) -> f32 {
        let bias = self.bias.map(|bias| {
            let start = bias.at::<f32>(row.query, row.member);
            start.wrapping_add(block * KEY_BLOCK)
        });
        let factor = simd.splat(factor);
        // A finite start keeps `score - largest` from being NaN if all scores are minus infinity.
        let mut largest = simd.splat(f32::MIN);
        for at in (0..row.visible).step_by(S::LANES) {
            let rest = row.visible - at;
            // SAFETY: the scratch has whole vectors, and the bias an entry for each visible key.
            unsafe {
                let mut score = simd.load(scores.add(at));
                if F::IS_QUANTIZED {
                    score = score.integers_as_floats() * simd.load(self.scratch.key_scales.add(at));
                }
                score = score * factor;
                if let Some(bias) = bias {
                    let bias = simd.load_upto(bias.add(at), rest);
                    score = if self.op.masking {
                        mask(score, bias)
                    } else {
                        score + bias
                    };
                }
                simd.store(scores.add(at), score);
                if rest < S::LANES {
                    score = simd.load_first(scores.add(at), rest, simd.splat(f32::NEG_INFINITY));
                    simd.store(scores.add(at), score);
                }
                largest = largest.at_least(score);
            }
        }
        simd.max_lane(largest)
    }

    /// Turns a row of `weights` into words, with zeros for the `hidden` keys that follow them and
    /// that only other rows see. Returns their scale.
    #[inline(always)]
    unsafe fn narrow_weights<S: Simd, F: Format>(
        &self,
        simd: S,
        weights: *mut f32,
        hidden: Range<usize>,
    ) -> f32 {
        let visible = hidden.start;
        let len = visible.next_multiple_of(S::LANES);
        // SAFETY: the scratch has whole vectors for a block, and one more.
        unsafe {
            if F::IS_QUANTIZED {
                for at in (0..visible).step_by(S::LANES) {
                    let scales = simd.load_upto(self.scratch.value_scales.add(at), visible - at);
                    simd.store(weights.add(at), simd.load(weights.add(at)) * scales);
                }
            }
            let scale = F::narrow(simd, weights, len);
            for at in (len / F::TERMS..hidden.end.div_ceil(F::TERMS)).step_by(S::LANES) {
                simd.store(weights.add(at), simd.splat(0.0));
            }
            scale
        }
    }

    /// Adds the `sums` of `row` for a `block` to the partial results.
    #[inline(always)]
    unsafe fn deliver<S: Simd, F: Format>(&self, simd: S, sums: *mut f32, row: &Row, block: usize) {
        if block > 0 && row.visible == 0 {
            return;
        }
        let len = self.shape.padded_value_dim;
        let result = Partial { values: sums, len };
        let partial = |index| Partial {
            values: self.partials.at(index, row.member),
            len,
        };
        let mut header = Header {
            max: row.max,
            sum: if row.visible == 0 {
                self.empty_sum
            } else {
                row.sum
            },
            later_distance: 0,
            later_blocks: 0,
        };
        let Piece { blocks, slots, .. } = self.piece;
        if let (0, Some(slots)) = (block, slots) {
            let visible_blocks = self.sequence.visible_blocks(row.query);
            header.later_distance = (slots.row(row.query, blocks.end) - row.query) as u32;
            header.later_blocks = visible_blocks.saturating_sub(blocks.end) as u32;
        }
        // SAFETY: `sums` is a row of partial results, and no other piece has the row it goes to.
        unsafe {
            if F::IS_QUANTIZED {
                for at in (0..len).step_by(S::LANES) {
                    let sum = simd.load(sums.add(at)).integers_as_floats();
                    simd.store(sums.add(at), sum * simd.splat(row.scale));
                }
            }
            result.set_header(header);
            match slots {
                // Blocks are merged in order, so these wait until the earlier ones are done.
                Some(slots) if blocks.start > 0 => {
                    partial(slots.row(row.query, block)).copy_from(simd, result);
                }
                _ if block == 0 => partial(row.query).copy_from(simd, result),
                _ => partial(row.query).merge(simd, result),
            }
        }
    }
}
