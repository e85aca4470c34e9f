//! Attention for some queries of one head.

use std::ops::Range;

use schwann_ir::ops::{self, EmptyRows};

use crate::copy::{Block, copy};
use crate::product::tile::{self, LEFT, OUTPUT, Panel, Run, TILE_ROWS};
use crate::rows::exponentiate;
use crate::simd::{Isa, MAX_LANES, Simd, Vector};
use crate::space::Pointers;
use crate::{F32, Split};

/// The keys that are packed at a time: a multiple of every panel width.
const KEY_BLOCK: usize = 256;
/// The queries whose scores exist at a time.
const QUERY_BLOCK: usize = 4 * TILE_ROWS;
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
}

impl Shape {
    /// Floats between the packed rows of values.
    fn value_stride(self) -> usize {
        self.width.next_multiple_of(MAX_LANES)
    }

    /// The floats in each field of [`Scratch`].
    fn parts(self) -> [usize; 5] {
        let keys = if self.most_keys == 0 { 0 } else { KEY_BLOCK.next_multiple_of(WIDEST_PANEL) };
        [
            keys * self.depth,
            keys * self.value_stride(),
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
        let moved = |block: Block, offset| Block { start: block.at::<u8>(row, 0).wrapping_offset(offset), ..block };
        ([moved(self.blocks[0], offsets[0]), moved(self.blocks[1], offsets[1])], len)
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
    pub keys: Keys,
}

impl Head<'_> {
    /// # Safety
    /// The blocks must hold the queries and keys that are counted here, and `scratch` be [`Shape::scratch`] bytes.
    #[inline(always)]
    pub unsafe fn attend<S: Simd>(&self, simd: S, mut scratch: *mut f32) {
        let [keys, values, scores, largest, totals] = self.shape.parts().map(|len| {
            let start = scratch;
            scratch = scratch.wrapping_add(len);
            start
        });
        let scratch = Scratch { keys, values, scores, largest, totals };
        let seen = self.horizon(self.count.saturating_sub(1));
        // SAFETY: every step works on the queries and keys of this head, in the parts of the scratch made for them.
        unsafe {
            // A finite start keeps `score - largest` from being NaN while all scores are minus infinity.
            std::slice::from_raw_parts_mut(largest, self.count).fill(f32::MIN);
            std::slice::from_raw_parts_mut(totals, self.count).fill(0.0);
            for first in (0..seen.max(1)).step_by(KEY_BLOCK) {
                let end = seen.min(first + KEY_BLOCK);
                self.pack(first..end, S::LANES * S::TILE_VECTORS, &scratch);
                for queries in Split::at_most(self.count, QUERY_BLOCK).ranges() {
                    let keys = first..self.horizon(queries.end.saturating_sub(1)).clamp(first, end);
                    self.score(simd, queries.clone(), keys.len(), &scratch);
                    self.weigh(simd, queries.clone(), keys.clone(), &scratch);
                    self.mix(simd, queries.clone(), keys, &scratch);
                    if end == seen {
                        self.normalize(simd, queries, &scratch);
                    }
                }
            }
        }
    }

    /// The number of keys that a query sees.
    #[inline(always)]
    fn horizon(&self, query: usize) -> usize {
        if self.op.causal { query.saturating_add_signed(self.first_horizon).min(self.keys.len) } else { self.keys.len }
    }

    unsafe fn pack(&self, keys: Range<usize>, panel_width: usize, scratch: &Scratch) {
        let (depth, value_stride) = (self.shape.depth, self.shape.value_stride());
        let mut done = 0;
        while done < keys.len() {
            let ([k, v], spaced) = self.keys.stretch(keys.start + done);
            let (panel, column) = (done / panel_width, done % panel_width);
            let len = spaced.min(panel_width - column).min(keys.len() - done);
            let dense =
                |start: *mut f32, row: usize| Block { start: start.cast(), row: row as isize * F32, column: F32 };
            // SAFETY: the stretch holds `len` tokens, and the scratch a whole block of them.
            unsafe {
                let packed = dense(scratch.keys.add(panel * panel_width * depth + column), panel_width);
                copy(self.isa, packed, k.transposed(), [depth, len], 4);
                copy(
                    self.isa,
                    dense(scratch.values.add(done * value_stride), value_stride),
                    v,
                    [len, self.shape.width],
                    4,
                );
            }
            done += len;
        }
    }

    /// The dot products of the queries with the first `keys` packed keys.
    #[inline(always)]
    unsafe fn score<S: Simd>(&self, simd: S, queries: Range<usize>, keys: usize, scratch: &Scratch) {
        let (depth, width) = (self.shape.depth, S::LANES * S::TILE_VECTORS);
        let left = Block { start: self.queries.at(queries.start, 0), ..self.queries };
        for first in (0..keys).step_by(width) {
            let right = Right {
                start: scratch.keys.wrapping_add(first * depth),
                width,
                depth,
                columns: width.min(keys - first),
            };
            // SAFETY: the panel was packed, and the scores have room for a block.
            unsafe { multiply(simd, scratch.scores(first), left, right, queries.len(), false) };
        }
    }

    /// Turns scores into unnormalized weights, and scales down the earlier sums of a query whose largest score rose.
    #[inline(always)]
    unsafe fn weigh<S: Simd>(&self, simd: S, queries: Range<usize>, keys: Range<usize>, scratch: &Scratch) {
        let (scale, lowest) = (simd.splat(self.op.scale as f32), simd.splat(f32::NEG_INFINITY));
        let padded = keys.len().next_multiple_of(S::LANES);
        // SAFETY: rows of scores have room for whole vectors; only visible keys are read from the bias.
        unsafe {
            // Two loops rather than one, so that the horizontal steps of neighbouring rows overlap.
            for (row, query) in queries.clone().enumerate() {
                let (scores, mut largest) = (scratch.scores(0).at::<f32>(row, 0), lowest);
                let visible = self.horizon(query).clamp(keys.start, keys.end) - keys.start;
                for at in (0..padded).step_by(S::LANES) {
                    let left = visible.saturating_sub(at);
                    let bias = match self.bias {
                        Some(bias) => simd.load_upto(bias.at(query, keys.start + at), left),
                        None => simd.splat(0.0),
                    };
                    let mut score = simd.load(scores.add(at)).mul_add(scale, bias);
                    if left < S::LANES {
                        score = simd.load(LANE_NUMBERS.as_ptr()).if_less(simd.splat(left as f32), score, lowest);
                    }
                    simd.store(scores.add(at), score);
                    largest = largest.at_least(score);
                }
                let (before, now) = (*scratch.largest.add(query), simd.max_lane(largest));
                *scratch.largest.add(query) = before.at_least(now);
                if keys.start > 0 && now > before {
                    let shrink = (before - now).exp();
                    *scratch.totals.add(query) *= shrink;
                    self.scale_output(simd, query, shrink);
                }
            }
            for (row, query) in queries.enumerate() {
                let scores = scratch.scores(0).at::<f32>(row, 0);
                *scratch.totals.add(query) += exponentiate(simd, scores, scores, padded, *scratch.largest.add(query));
            }
        }
    }

    /// Adds the weighted values to the output.
    #[inline(always)]
    unsafe fn mix<S: Simd>(&self, simd: S, queries: Range<usize>, keys: Range<usize>, scratch: &Scratch) {
        let panel_width = S::LANES * S::TILE_VECTORS;
        for first in (0..self.shape.width).step_by(panel_width) {
            let output = Block { start: self.output.at(queries.start, first), ..self.output };
            let (width, columns) = (self.shape.value_stride(), panel_width.min(self.shape.width - first));
            let right = Right { start: scratch.values.wrapping_add(first), width, depth: keys.len(), columns };
            // SAFETY: the values were packed, with rows padded to whole vectors.
            unsafe { multiply(simd, output, scratch.scores(0), right, queries.len(), keys.start > 0) };
        }
    }

    #[inline(always)]
    unsafe fn normalize<S: Simd>(&self, simd: S, queries: Range<usize>, scratch: &Scratch) {
        for query in queries {
            // SAFETY: the query has a total and a row of output.
            unsafe {
                let total = *scratch.totals.add(query);
                if total > 0.0 || self.op.empty_rows == EmptyRows::Nan {
                    self.scale_output(simd, query, total.recip());
                } else {
                    self.output.at::<u8>(query, 0).write_bytes(0, self.shape.width * F32 as usize);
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
            unsafe { simd.store_upto(row.add(at), left, simd.load_upto(row.add(at), left) * simd.splat(factor)) };
        }
    }
}

const LANE_NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

impl Scratch {
    /// The scores from key `first` on.
    #[inline(always)]
    fn scores(&self, first: usize) -> Block {
        Block { start: self.scores.wrapping_add(first).cast(), row: SCORE_STRIDE as isize * F32, column: F32 }
    }
}

/// A packed right operand of `depth` rows that are `width` floats apart.
struct Right {
    start: *const f32,
    width: usize,
    depth: usize,
    columns: usize,
}

#[inline(always)]
unsafe fn multiply<S: Simd>(simd: S, output: Block, left: Block, right: Right, rows: usize, resumes: bool) {
    let Right { start, width, depth, columns } = right;
    let runs = &[Run { offset: 0, len: depth }];
    let panel = Panel { runs, right: start, width, columns, resumes, stages: &[], ahead: start.cast(), ahead_step: 0 };
    let mut pointers = [Pointers::NULL; TILE_ROWS];
    for tile in Split::at_most(rows, TILE_ROWS).ranges().filter(|tile| !tile.is_empty()) {
        for (pointers, row) in pointers.iter_mut().zip(tile.clone()) {
            (pointers.0[OUTPUT], pointers.0[LEFT]) = (output.at(row, 0), left.at(row, 0));
        }
        // SAFETY: the caller's blocks hold these rows.
        unsafe { tile::multiply(simd, &pointers[..tile.len()], &panel) };
    }
}
