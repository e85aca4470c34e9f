//! The small matrix products inside attention.

use crate::copy::Block;
use crate::epilogue::Stage;
use crate::product::tile::{self, LEFT, OUTPUT, Panel, RowTable, Run, Stream, TILE_ROWS};
use crate::simd::{Dot, Simd};
use crate::space::Pointers;

/// The most rows of one product.
pub(super) const MAX_ROWS: usize = 4 * TILE_ROWS;
pub(super) const STAGED: usize = 2;
const FETCHED: usize = 3;

/// One of attention's products, for a block of queries and one panel.
pub(super) struct Product<'a> {
    pub output: Block,
    pub left: Block,
    /// Packed: `depth` rows that are `width` floats apart.
    pub right: *const f32,
    pub width: usize,
    pub depth: usize,
    pub columns: usize,
    pub resumes: bool,
    pub stages: &'a [Stage],
    /// Operand [`STAGED`] of the stages.
    pub staged: Block,
    /// Rows to fetch meanwhile, and the floats in each.
    pub fetched: (Block, usize),
}

impl Product<'_> {
    #[inline(always)]
    pub unsafe fn run<S: Simd>(self, simd: S, rows: usize) {
        let Self {
            output,
            left,
            right,
            width,
            depth,
            columns,
            resumes,
            stages,
            staged,
            fetched: (fetched, fetched_len),
        } = self;
        let mut origin = Pointers::NULL;
        let mut table = RowTable::<MAX_ROWS, 4>(Default::default());
        for (operand, block) in [
            (OUTPUT, output),
            (LEFT, left),
            (STAGED, staged),
            (FETCHED, fetched),
        ] {
            origin.0[operand] = block.start;
            (0..)
                .zip(&mut table.0[operand])
                .for_each(|(row, offset)| *offset = row * block.row);
        }
        let runs = &[Run {
            start: 0,
            len: depth,
        }];
        let panel = Panel {
            dot: Dot::Floats,
            runs,
            right,
            width,
            columns,
            resumes,
            stages,
            fetched: &[FETCHED],
            fetched_len,
        };
        // SAFETY: the caller's blocks hold these rows.
        unsafe { tile::multiply(simd, table.rows(&origin, rows), &panel, Stream::IDLE) };
    }
}
