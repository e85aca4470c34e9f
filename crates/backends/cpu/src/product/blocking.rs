//! Cuts a product up for the caches and for the threads.

use std::ops::Range;

use super::tile::{LEFT, OUTPUT, Run, TILE_ROWS};
use crate::simd::second_cache_bytes;
use crate::space::{Pointers, Space};
use crate::{Axes, F32, Split};

/// The most rows in a block.
pub(super) const MAX_ROWS: usize = 44 * TILE_ROWS;
/// The most columns whose unfinished sums wait in the cache between layers.
pub(super) const BAND: usize = 256;
/// The deepest layer. Two of the widest panel then take 384 kB; shallower ones spend more on
/// reloading their sums.
pub(super) const LAYER_DEPTH: usize = 768;

/// A part of the depth that is finished for all rows of a block before the next begins.
pub(super) struct Layer {
    pub span: Range<usize>,
    pub is_last: bool,
    pub runs: Vec<Run>,
    /// See [`Panel::fetched`](super::tile::Panel::fetched).
    pub fetched: Axes<usize>,
}

impl Layer {
    /// Even layers of at most `deepest`; one, even if the depth is empty. The last needs
    /// `stage_operands`.
    pub fn cover(depth: &Space, deepest: usize, stage_operands: Axes<usize>) -> Vec<Layer> {
        let stride = depth.inner.strides[LEFT];
        let len = depth.len();
        let layer = |span: Range<usize>| {
            let mut fetched = if span.end == len {
                stage_operands.clone()
            } else {
                Axes::new()
            };
            if span.start == 0 {
                fetched.push(OUTPUT);
            }
            let longest = if stride == F32 {
                span.len().div_ceil(fetched.len().max(1))
            } else {
                1
            };
            let runs = depth
                .runs(Pointers::NULL, span.clone())
                .flat_map(|(at, len)| {
                    let run = move |part: Range<usize>| Run {
                        start: (at.0[LEFT] as isize + part.start as isize * stride) / F32,
                        len: part.len(),
                    };
                    Split::at_most(len, longest).ranges().map(run)
                });
            Layer {
                is_last: span.end == len,
                runs: runs.collect(),
                fetched,
                span,
            }
        };
        Split::at_most(len, deepest).ranges().map(layer).collect()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub batches: usize,
    pub rows: usize,
    pub panels: usize,
    pub depth: usize,
    pub width: usize,
}

/// How a product is cut into chunks: by batch, then by block of rows, then by group of panels.
pub(super) struct Blocking {
    batches: Split,
    /// Over whole tiles, so that only the last block has low ones.
    blocks: Split,
    groups: Split,
    rows: usize,
}

impl Blocking {
    /// A group of panels has at least `group_columns`, as far as all threads get one.
    pub fn new(
        Size {
            batches,
            rows,
            panels,
            depth,
            width,
        }: Size,
        group_columns: usize,
        threads: usize,
    ) -> Self {
        /// A chunk should repay filling its table of rows, and no more: small ones balance the
        /// threads.
        const CHUNK_CYCLES: usize = 40_000;
        let tiles = rows.div_ceil(TILE_ROWS);
        let tile_cycles = (depth + 8) * 12;
        let total = Split::for_threads(batches * tiles * panels, tile_cycles, threads).parts;
        let sharers = threads.min(total).div_ceil(batches);

        // More rows in a block make fewer passes over the weights, as long as the block stays in
        // the cache.
        let row_bytes = depth.clamp(1, LAYER_DEPTH) * F32 as usize;
        let cached_rows = (second_cache_bytes() * 5 / 8 / row_bytes).clamp(8 * TILE_ROWS, MAX_ROWS);
        let mut blocks = tiles.div_ceil(cached_rows / TILE_ROWS);
        // Threads share out the larger operand, so that each reads only its own part of it.
        if blocks > 1 || rows > panels * width || panels < sharers {
            blocks = blocks.next_multiple_of(sharers);
        }
        let blocks = Split::new(tiles, blocks);

        let group = (CHUNK_CYCLES / (blocks.short * tile_cycles)).max(group_columns / width);
        let groups = if sharers == 1 {
            1
        } else {
            panels
                .div_ceil(group)
                .next_multiple_of(sharers.div_ceil(blocks.parts))
        };
        let groups = Split::new(panels, groups);
        let is_cut = blocks.parts * groups.parts > 1;
        Self {
            batches: Split::new(batches, if is_cut { batches } else { total }),
            blocks,
            groups,
            rows,
        }
    }

    pub fn chunks(&self) -> usize {
        self.batches.parts * self.blocks.parts * self.groups.parts
    }

    /// The batches, rows and panels of a chunk.
    pub fn chunk(&self, chunk: usize) -> [Range<usize>; 3] {
        let block = chunk / self.groups.parts;
        let group = chunk % self.groups.parts;
        let tiles = self.blocks.range(block % self.blocks.parts);
        let rows = tiles.start * TILE_ROWS..self.rows.min(tiles.end * TILE_ROWS);
        [
            self.batches.range(block / self.blocks.parts),
            rows,
            self.groups.range(group),
        ]
    }
}
