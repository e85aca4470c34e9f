//! A right factor that is read where it lies. Each layer of a panel is packed into the cache just
//! before it is used, so the factor passes through memory once, and not three times.

use std::ops::Range;

use super::RIGHT;
use super::tile::{LEFT, OUTPUT, Rows};
use crate::copy::{Block, copy};
use crate::simd::{Isa, Simd, Vector};
use crate::space::Pointers;
use crate::{F32, Layout};

/// The strides of a factor `[batch.., depth, columns]`, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Unpacked {
    pub depth: isize,
    pub column: isize,
}

impl Unpacked {
    pub fn new(right: &Layout) -> Self {
        assert_eq!(right.dtype.size() as isize, F32);
        Self {
            depth: right.stride_from_end(2),
            column: right.stride_from_end(1),
        }
    }

    /// Whether each column is contiguous, as in the weight of a linear layer of PyTorch.
    pub fn lies_along_depth(self) -> bool {
        self.depth == F32
    }

    /// Whether each row is contiguous, and the columns are not.
    pub fn lies_along_rows(self) -> bool {
        self.column == F32 && !self.lies_along_depth()
    }

    /// Writes the first `columns` sums of a few `rows` times the factor at `at`, which must lie
    /// along its rows. It goes along those, as the hardware prefetches, and the sums wait in the
    /// output. They are added in the order of the tile's.
    ///
    /// # Safety
    /// The rows must have `depth` contiguous floats and `columns` sums, and the factor must have
    /// these sizes.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd>(
        self,
        simd: S,
        rows: Rows,
        at: &Pointers,
        depth: usize,
        columns: usize,
    ) {
        const TOGETHER: usize = 8;
        let whole = depth - depth % TOGETHER;
        // SAFETY: the stretches cover the depth, and only the columns are written.
        unsafe {
            for row in 0..rows.count {
                rows.start(OUTPUT, row)
                    .cast::<u8>()
                    .write_bytes(0, columns * F32 as usize);
            }
            for first in (0..whole).step_by(TOGETHER) {
                self.accumulate::<S, TOGETHER>(simd, rows, at, first, columns);
            }
            for first in whole..depth {
                self.accumulate::<S, 1>(simd, rows, at, first, columns);
            }
        }
    }

    /// Adds what `N` rows of the factor give, from the `first` on.
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const N: usize>(
        self,
        simd: S,
        rows: Rows,
        at: &Pointers,
        first: usize,
        columns: usize,
    ) {
        let right = Block {
            start: at.0[RIGHT],
            row: self.depth,
            column: F32,
        }
        .from(first, 0);
        for row in 0..rows.count {
            // SAFETY: the caller vouches for this stretch of the depth, and no vector takes more
            // lanes than are left.
            unsafe {
                let left = rows
                    .start(LEFT, row)
                    .add(first)
                    .cast::<[f32; N]>()
                    .read_unaligned();
                let sums = rows.start(OUTPUT, row);
                for column in (0..columns).step_by(S::LANES) {
                    let lanes = columns - column;
                    let mut sum = simd.load_upto(sums.add(column), lanes);
                    for (index, &factor) in left.iter().enumerate() {
                        sum = simd
                            .splat(factor)
                            .mul_add(simd.load_upto(right.at(index, column), lanes), sum);
                    }
                    simd.store_upto(sums.add(column), lanes, sum);
                }
            }
        }
    }

    /// Writes the rows `span` of the first `columns` columns at `from` into a `panel` of `width`.
    ///
    /// # Safety
    /// The factor must have these elements, and the panel room for `width` floats in each of these
    /// rows.
    pub unsafe fn pack(
        self,
        isa: Isa,
        panel: *mut u8,
        width: usize,
        from: *mut u8,
        span: Range<usize>,
        columns: usize,
    ) {
        let to = Block {
            start: panel,
            row: width as isize * F32,
            column: F32,
        };
        let from = Block {
            start: from,
            row: self.depth,
            column: self.column,
        }
        .from(span.start, 0);
        // SAFETY: the caller vouches for both blocks.
        unsafe { copy(isa, to, from, [span.len(), columns], F32 as usize) };
    }
}
