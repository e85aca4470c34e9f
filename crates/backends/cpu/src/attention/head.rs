//! Attention for some queries of one head.

use std::ops::Range;

use schwann_ir::ops::{self, EmptyRows};

use super::product::{MAX_ROWS, Product, STAGED};
use crate::copy::{Block, copy};
use crate::epilogue::Stage;
use crate::product::tile::TILE_ROWS;
use crate::rows::exponentiate;
use crate::simd::{Isa, LINE, MAX_LANES, Simd, Vector, prefetch_far};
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
pub(super) struct Shape {
    pub depth: usize,
    pub width: usize,
    pub most_queries: usize,
    pub most_keys: usize,
    /// Whether keys and values are stored as `bfloat16`.
    pub is_bf16: bool,
}

impl Shape {
    /// Floats between the packed rows of values.
    fn value_stride(self) -> usize {
        self.width.next_multiple_of(MAX_LANES)
    }

    /// The floats in each field of [`Scratch`].
    fn parts(self) -> [usize; 6] {
        let keys = if self.most_keys == 0 {
            0
        } else {
            KEY_BLOCK.next_multiple_of(WIDEST_PANEL)
        };
        [
            keys * self.depth,
            keys * self.value_stride(),
            if self.is_bf16 {
                WIDEST_PANEL * self.depth
            } else {
                0
            },
            QUERY_BLOCK * SCORE_STRIDE,
            self.most_queries,
            self.most_queries,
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
    /// Narrow keys as `f32`, on their way into a panel.
    widened: *mut f32,
    scores: *mut f32,
    /// For each query, the largest score so far.
    largest: *mut f32,
    /// For each query, the sum so far of `e^(score - largest)`.
    totals: *mut f32,
}

/// The keys and values of one sequence.
pub(super) struct Keys {
    pub blocks: [Block; 2],
    pub len: usize,
    /// If they are paged: the tokens in a page, and each page's offsets from the two blocks.
    pub pages: Option<(usize, Vec<[isize; 2]>)>,
}

impl Keys {
    /// The keys and values from token `first` on, and how many of them are evenly spaced.
    fn stretch(&self, first: usize) -> ([Block; 2], usize) {
        let (row, len, offsets) = match &self.pages {
            None => (first, self.len - first, [0; 2]),
            Some((size, pages)) => (first % size, size - first % size, pages[first / size]),
        };
        let moved = |block: Block, offset| Block {
            start: block.at::<u8>(row, 0).wrapping_offset(offset),
            ..block
        };
        (
            [
                moved(self.blocks[0], offsets[0]),
                moved(self.blocks[1], offsets[1]),
            ],
            len,
        )
    }
}

pub(super) struct Head<'a> {
    pub op: &'a ops::Attention,
    pub isa: Isa,
    pub shape: Shape,
    pub output: Block,
    pub queries: Block,
    pub bias: Option<Block>,
    /// The number of queries.
    pub count: usize,
    /// How many keys the first query sees, if the attention is causal.
    pub first_horizon: isize,
    pub keys: &'a Keys,
    pub next: NextHead<'a>,
}

/// The operands of the head that comes next. Their rows are short pieces that lie far apart, which
/// no hardware prefetcher foresees, so each phase of this head fetches one of them.
#[derive(Clone, Copy)]
pub(super) struct NextHead<'a> {
    pub output: Block,
    pub queries: Block,
    pub keys: Block,
    pub values: Block,
    /// Its keys and values, if they are in pages.
    pub paged: Option<&'a Keys>,
}

#[inline(always)]
fn fetch_row(block: Block, row: usize, len: usize) {
    let start = block.at::<f32>(row, 0);
    (0..len)
        .step_by(LINE / 4)
        .for_each(|column| prefetch_far(start.wrapping_add(column).cast()));
}

/// Copies contiguous rows of `bfloat16` as `f32`, and fetches as many `ahead`.
#[inline(always)]
unsafe fn widen<S: Simd>(simd: S, [to, from, ahead]: [Block; 3], [rows, columns]: [usize; 2]) {
    let whole = columns - columns % S::LANES;
    for row in 0..rows {
        fetch_row(ahead, row, columns.div_ceil(2));
        let to = to.at::<f32>(row, 0);
        let from = from.at::<u16>(row, 0);
        // SAFETY: both rows have `columns` elements.
        unsafe {
            for at in (0..whole).step_by(S::LANES) {
                simd.store(to.add(at), simd.load_bf16(from.add(at).cast()));
            }
            for at in whole..columns {
                to.add(at).write(f32::from_bits(
                    u32::from(from.add(at).read_unaligned()) << 16,
                ));
            }
        }
    }
}

impl Head<'_> {
    /// # Safety
    /// The blocks must hold the queries and keys that are counted here, and `scratch` be
    /// [`Shape::scratch`] bytes.
    #[inline(always)]
    pub unsafe fn attend<S: Simd>(&self, simd: S, mut scratch: *mut f32) {
        let [keys, values, widened, scores, largest, totals] = self.shape.parts().map(|len| {
            let start = scratch;
            scratch = scratch.wrapping_add(len);
            start
        });
        let scratch = Scratch {
            keys,
            values,
            widened,
            scores,
            largest,
            totals,
        };
        let seen = self.horizon(self.count.saturating_sub(1));
        // SAFETY: every step works on the queries and keys of this head, in the parts of the
        // scratch made for them.
        unsafe {
            // A finite start keeps `score - largest` from being NaN while all scores are minus
            // infinity.
            std::slice::from_raw_parts_mut(largest, self.count).fill(f32::MIN);
            std::slice::from_raw_parts_mut(totals, self.count).fill(0.0);
            for first in (0..seen.max(1)).step_by(KEY_BLOCK) {
                let end = seen.min(first + KEY_BLOCK);
                self.pack(simd, first..end, &scratch);
                for tiles in
                    Split::at_most(self.count.div_ceil(TILE_ROWS), QUERY_BLOCK / TILE_ROWS).ranges()
                {
                    let queries = tiles.start * TILE_ROWS..self.count.min(tiles.end * TILE_ROWS);
                    let keys = first
                        ..self
                            .horizon(queries.end.saturating_sub(1))
                            .clamp(first, end);
                    self.score(simd, queries.clone(), keys.clone(), &scratch);
                    self.weigh(simd, queries.clone(), keys.clone(), &scratch);
                    self.mix(simd, queries.clone(), keys, end == seen, &scratch);
                    if end == seen {
                        self.clear_empty_rows(queries, &scratch);
                    }
                }
            }
        }
    }

    /// The number of keys that a query sees.
    #[inline(always)]
    fn horizon(&self, query: usize) -> usize {
        if self.op.causal {
            query
                .saturating_add_signed(self.first_horizon)
                .min(self.keys.len)
        } else {
            self.keys.len
        }
    }

    /// The keys and values to fetch while those from `token` on are packed, since pages lie
    /// anywhere. After this head's come the first of the next.
    #[inline(always)]
    fn ahead_of(&self, token: usize) -> [Block; 2] {
        const LOOKAHEAD: usize = 48;
        let end = self
            .keys
            .len
            .next_multiple_of(self.keys.pages.as_ref().map_or(1, |(size, _)| *size));
        let ahead = token + LOOKAHEAD.min(end);
        match self.next.paged {
            Some(next) if (end..end + next.len).contains(&ahead) => next.stretch(ahead - end).0,
            _ => self.keys.stretch(ahead.min(self.keys.len - 1)).0,
        }
    }

    #[inline(always)]
    unsafe fn pack<S: Simd>(&self, simd: S, keys: Range<usize>, scratch: &Scratch) {
        let Shape {
            depth,
            width,
            is_bf16,
            ..
        } = self.shape;
        let value_stride = self.shape.value_stride();
        let panel_width = S::LANES * S::TILE_VECTORS;
        let mut done = 0;
        while done < keys.len() {
            let ([mut k, v], spaced) = self.keys.stretch(keys.start + done);
            let panel = done / panel_width;
            let column = done % panel_width;
            let len = spaced.min(panel_width - column).min(keys.len() - done);
            let ahead = self.ahead_of(keys.start + done);
            if self.keys.pages.is_some() && !is_bf16 {
                for row in 0..len {
                    fetch_row(ahead[0], row, depth);
                    fetch_row(ahead[1], row, width);
                }
            }
            let dense = |start: *mut f32, row: usize| Block {
                start: start.cast(),
                row: row as isize * F32,
                column: F32,
            };
            // SAFETY: the stretch holds `len` tokens, and the scratch a whole block of them.
            unsafe {
                let values = dense(scratch.values.add(done * value_stride), value_stride);
                if is_bf16 {
                    widen(simd, [values, v, ahead[1]], [len, width]);
                    widen(
                        simd,
                        [dense(scratch.widened, depth), k, ahead[0]],
                        [len, depth],
                    );
                    k = dense(scratch.widened, depth);
                } else {
                    copy(self.isa, values, v, [len, width], 4);
                }
                let packed = dense(
                    scratch.keys.add(panel * panel_width * depth + column),
                    panel_width,
                );
                copy(self.isa, packed, k.transposed(), [depth, len], 4);
            }
            done += len;
        }
    }

    /// The scaled and biased dot products of the queries with `keys`, which start where the packed
    /// ones do.
    #[inline(always)]
    unsafe fn score<S: Simd>(
        &self,
        simd: S,
        queries: Range<usize>,
        keys: Range<usize>,
        scratch: &Scratch,
    ) {
        let depth = self.shape.depth;
        let width = S::LANES * S::TILE_VECTORS;
        let stages = [
            Stage::Scale(self.op.scale as f32),
            if self.op.masking {
                Stage::Mask(STAGED)
            } else {
                Stage::Add(STAGED)
            },
        ];
        for first in (0..keys.len()).step_by(width) {
            let product = Product {
                output: scratch.scores(first),
                left: self.queries.from(queries.start, 0),
                right: scratch.keys.wrapping_add(first * depth),
                width,
                depth,
                columns: width.min(keys.len() - first),
                resumes: false,
                stages: if self.bias.is_some() {
                    &stages
                } else {
                    &stages[..1]
                },
                staged: self
                    .bias
                    .unwrap_or(self.queries)
                    .from(queries.start, keys.start + first),
                fetched: (
                    self.next.keys.from(queries.start, 0),
                    if first == 0 { depth } else { 0 },
                ),
            };
            // SAFETY: the panel was packed, and the scores have room for a block.
            unsafe { product.run(simd, queries.len()) };
        }
    }

    /// Turns scores into unnormalized weights, and scales down the earlier sums of a query whose
    /// largest score rose.
    #[inline(always)]
    unsafe fn weigh<S: Simd>(
        &self,
        simd: S,
        queries: Range<usize>,
        keys: Range<usize>,
        scratch: &Scratch,
    ) {
        let Shape { depth, width, .. } = self.shape;
        let NextHead {
            queries: next_queries,
            output: next_output,
            ..
        } = self.next;
        let scores = scratch.scores(0);
        let padded = keys.len().next_multiple_of(S::LANES);
        let lowest = simd.splat(f32::NEG_INFINITY);
        // SAFETY: rows of scores have room for whole vectors, and each query has a largest score
        // and a total.
        unsafe {
            // Two loops rather than one, so that the horizontal steps of neighbouring rows overlap.
            for (row, query) in queries.clone().enumerate() {
                fetch_row(next_queries, query, depth);
                let scores = scores.at::<f32>(row, 0);
                let mut largest = lowest;
                let visible = self.horizon(query).clamp(keys.start, keys.end) - keys.start;
                let whole = visible - visible % S::LANES;
                for at in (0..whole).step_by(S::LANES) {
                    largest = largest.at_least(simd.load(scores.add(at)));
                }
                if whole < visible {
                    let score = simd.load_first(scores.add(whole), visible - whole, lowest);
                    simd.store(scores.add(whole), score);
                    largest = largest.at_least(score);
                }
                let before = *scratch.largest.add(query);
                let now = simd.max_lane(largest);
                *scratch.largest.add(query) = before.at_least(now);
                if keys.start > 0 && now > before {
                    let shrink = (before - now).exp();
                    *scratch.totals.add(query) *= shrink;
                    self.scale_output(simd, query, shrink);
                }
            }
            for (row, query) in queries.enumerate() {
                fetch_row(next_output, query, width);
                // Only what the query sees, so that the order of its sum does not depend on the
                // other queries.
                let visible = self.horizon(query).clamp(keys.start, keys.end) - keys.start;
                let scores = scores.at::<f32>(row, 0);
                let own = visible.next_multiple_of(S::LANES);
                *scratch.totals.add(query) += exponentiate::<_, false>(
                    simd,
                    scores,
                    scores,
                    own,
                    *scratch.largest.add(query),
                );
                for at in (own..padded).step_by(S::LANES) {
                    simd.store(scores.add(at), simd.splat(0.0));
                }
            }
        }
    }

    /// Adds the weighted values to the output, which after the last keys is divided by the total of
    /// the weights.
    #[inline(always)]
    unsafe fn mix<S: Simd>(
        &self,
        simd: S,
        queries: Range<usize>,
        keys: Range<usize>,
        is_last: bool,
        scratch: &Scratch,
    ) {
        let panel_width = S::LANES * S::TILE_VECTORS;
        let mut factors = [0.0_f32; QUERY_BLOCK];
        for (factor, query) in factors.iter_mut().zip(queries.clone()) {
            // SAFETY: the query has a total.
            *factor = unsafe { *scratch.totals.add(query) }.recip();
        }
        for first in (0..self.shape.width).step_by(panel_width) {
            let columns = panel_width.min(self.shape.width - first);
            let product = Product {
                output: self.output.from(queries.start, first),
                left: scratch.scores(0),
                right: scratch.values.wrapping_add(first),
                width: self.shape.value_stride(),
                depth: keys.len(),
                columns,
                resumes: keys.start > 0,
                stages: if is_last {
                    &[Stage::ScaleRows(STAGED)]
                } else {
                    &[]
                },
                staged: Block {
                    start: factors.as_mut_ptr().cast(),
                    row: F32,
                    column: 0,
                },
                fetched: (self.next.values.from(queries.start, first), columns),
            };
            // SAFETY: the values were packed, with rows padded to whole vectors.
            unsafe { product.run(simd, queries.len()) };
        }
    }

    /// Zeroes the output of the queries whose weights have no positive sum, where they should not
    /// give NaN.
    #[inline(always)]
    unsafe fn clear_empty_rows(&self, queries: Range<usize>, scratch: &Scratch) {
        // With no keys at all there are no weights to be NaN.
        if self.op.empty_rows == EmptyRows::Nan && self.shape.most_keys > 0 {
            return;
        }
        for query in queries {
            // SAFETY: the query has a total and a row of output.
            unsafe {
                if !(*scratch.totals.add(query)).is_normal() {
                    self.output
                        .at::<u8>(query, 0)
                        .write_bytes(0, self.shape.width * F32 as usize);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn scale_output<S: Simd>(&self, simd: S, query: usize, factor: f32) {
        let row = self.output.at::<f32>(query, 0);
        for at in (0..self.shape.width).step_by(S::LANES) {
            let left = self.shape.width - at;
            // SAFETY: only the rest of the row is touched.
            unsafe {
                simd.store_upto(
                    row.add(at),
                    left,
                    simd.load_upto(row.add(at), left) * simd.splat(factor),
                )
            };
        }
    }
}

impl Scratch {
    /// The scores from key `first` on.
    #[inline(always)]
    fn scores(&self, first: usize) -> Block {
        Block {
            start: self.scores.wrapping_add(first).cast(),
            row: SCORE_STRIDE as isize * F32,
            column: F32,
        }
    }
}
