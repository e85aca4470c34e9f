//! Cuts a GEMM into blocks for the caches, and into chunks for the threads.

use std::ops::Range;

use schwann_runtime::topology::l2_cache_bytes;

use super::microkernel::{KRun, LEFT, MR, OUTPUT};
use crate::loop_nest::{Pointers, Space};
use crate::{Axes, F32, Split};

/// The most rows in an M-block.
pub(super) const MC: usize = 44 * MR;
/// The most columns whose partial sums wait in the cache between K-blocks.
pub(super) const NC: usize = 256;
/// The longest K-block. Two of the widest panel then take 384 kB; shorter ones spend more on
/// reloading their partial sums.
pub(super) const KC: usize = 768;

/// A range of K that is finished for all rows of an M-block before the next begins.
pub(super) struct KBlock {
    pub span: Range<usize>,
    pub is_last: bool,
    pub runs: Vec<KRun>,
    /// The operands whose tiles the microkernel prefetches, one at the start of each run.
    pub prefetched: Axes<usize>,
}

impl KBlock {
    /// Covers `k` with even blocks of at most `kc`; with one block if it is empty. The last block
    /// prefetches `post_op_operands`.
    pub fn cover(k: &Space, kc: usize, post_op_operands: &[usize]) -> Vec<KBlock> {
        let spans = Split::at_most(k.len(), kc).ranges();
        spans
            .map(|span| Self::new(k, span, post_op_operands))
            .collect()
    }

    /// As [`Self::cover`], for a microkernel that needs no runs.
    pub fn spans(len: usize, kc: usize) -> Vec<KBlock> {
        let spans = Split::at_most(len, kc).ranges();
        let blocks = spans.map(|span| Self {
            is_last: span.end == len,
            span,
            runs: Vec::new(),
            prefetched: Axes::new(),
        });
        blocks.collect()
    }

    fn new(k: &Space, span: Range<usize>, post_op_operands: &[usize]) -> Self {
        let is_last = span.end == k.len();
        let mut prefetched = Axes::new();
        if is_last {
            prefetched.extend_from_slice(post_op_operands);
        }
        if span.start == 0 {
            prefetched.push(OUTPUT);
        }
        // A run is contiguous, and there is at least one for each prefetched operand.
        let stride = k.inner.strides[LEFT];
        let max_run = if stride == F32 {
            span.len().div_ceil(prefetched.len().max(1))
        } else {
            1
        };
        let mut runs = Vec::new();
        for (at, len) in k.runs(Pointers::NULL, span.clone()) {
            for part in Split::at_most(len, max_run).ranges() {
                runs.push(KRun {
                    start: (at.0[LEFT] as isize + part.start as isize * stride) / F32,
                    len: part.len(),
                });
            }
        }
        Self {
            span,
            is_last,
            runs,
            prefetched,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct GemmSize {
    pub batches: usize,
    pub m: usize,
    /// N, in panels of `nr` columns.
    pub panels: usize,
    /// K, in 32-bit words.
    pub k: usize,
    pub nr: usize,
}

/// How a GEMM is cut into chunks: by batch, then by M-block, then by group of panels.
pub(super) struct Blocking {
    batches: Split,
    /// In units of `mr` rows, so that only the last M-block has partial tiles.
    m_blocks: Split,
    panel_groups: Split,
    m: usize,
    mr: usize,
    /// Whether every chunk has all rows of the only matrix, so that each panel is read once.
    pub cuts_only_n: bool,
}

/// The part of the output that a chunk computes.
#[derive(Clone)]
pub(super) struct ChunkRanges {
    pub batches: Range<usize>,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
}

impl Blocking {
    /// For tiles of `mr` rows. A group of panels has at least `min_columns`, as far as every thread still gets one.
    pub fn new(size: GemmSize, mr: usize, min_columns: usize, threads: usize) -> Self {
        /// A chunk should repay filling its table of rows, and no more: small ones balance the
        /// threads.
        const CHUNK_CYCLES: usize = 40_000;
        let GemmSize {
            batches,
            m,
            panels,
            k,
            nr,
        } = size;
        let tiles = m.div_ceil(mr);
        let tile_cycles = (k + 8) * 12;
        let worthwhile = Split::for_threads(batches * tiles * panels, tile_cycles, threads).parts;
        let threads_per_matrix = threads.min(worthwhile).div_ceil(batches);

        // More rows in an M-block make fewer passes over the weights, as long as the block stays in
        // L2.
        let row_bytes = k.clamp(1, KC) * F32 as usize;
        let mc = (l2_cache_bytes() * 5 / 8 / row_bytes).clamp(8 * MR, MC);
        let mut m_blocks = tiles.div_ceil(mc / mr);
        // Threads share out the larger operand, so that each reads only its own part of it.
        if m_blocks > 1 || m > panels * nr || panels < threads_per_matrix {
            m_blocks = m_blocks.next_multiple_of(threads_per_matrix);
        }
        let m_blocks = Split::new(tiles, m_blocks);

        let group_len = (CHUNK_CYCLES / (m_blocks.short * tile_cycles)).max(min_columns / nr);
        let groups = if threads_per_matrix == 1 {
            1
        } else {
            let threads_per_block = threads_per_matrix.div_ceil(m_blocks.parts);
            panels
                .div_ceil(group_len)
                .next_multiple_of(threads_per_block)
        };
        let panel_groups = Split::new(panels, groups);
        let cuts_matrices = m_blocks.parts * panel_groups.parts > 1;
        Self {
            batches: Split::new(batches, if cuts_matrices { batches } else { worthwhile }),
            m_blocks,
            panel_groups,
            m,
            mr,
            cuts_only_n: batches == 1 && m_blocks.parts == 1,
        }
    }

    pub fn chunks(&self) -> usize {
        self.batches.parts * self.m_blocks.parts * self.panel_groups.parts
    }

    pub fn chunk(&self, chunk: usize) -> ChunkRanges {
        let block = chunk / self.panel_groups.parts;
        let group = chunk % self.panel_groups.parts;
        let tiles = self.m_blocks.range(block % self.m_blocks.parts);
        ChunkRanges {
            batches: self.batches.range(block / self.m_blocks.parts),
            rows: tiles.start * self.mr..self.m.min(tiles.end * self.mr),
            panels: self.panel_groups.range(group),
        }
    }
}
