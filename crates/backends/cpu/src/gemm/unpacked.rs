//! A right operand that is not prepacked. Each K-block of a panel is packed into the cache just
//! before it is used, so the operand passes through memory once, and not three times.

use std::ops::Range;

use super::RIGHT;
use super::microkernel::{LEFT, OUTPUT, Rows};
use crate::copy::{Matrix, copy};
use crate::loop_nest::Pointers;
use crate::simd::{Isa, Simd, Vector};
use crate::{F32, Layout};

/// The strides of a right operand `[batch.., K, N]`, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Unpacked {
    pub k_stride: isize,
    pub n_stride: isize,
}

impl Unpacked {
    pub fn new(right: &Layout) -> Self {
        assert_eq!(right.dtype.size() as isize, F32);
        Self {
            k_stride: right.stride_from_end(2),
            n_stride: right.stride_from_end(1),
        }
    }

    /// Whether each column is contiguous, as in the weight of a linear layer of PyTorch.
    pub fn is_column_major(self) -> bool {
        self.k_stride == F32
    }

    /// Whether each row is contiguous, and the columns are not.
    pub fn is_row_major(self) -> bool {
        self.n_stride == F32 && !self.is_column_major()
    }

    /// Multiplies a few `rows` by `columns` columns of the row-major operand at `at`. It reads
    /// along the rows of that operand, which the hardware prefetches, and keeps the partial sums in
    /// the output. It adds in the order of the microkernel.
    ///
    /// # Safety
    /// The rows must have `k` contiguous floats and `columns` sums, and the right operand must be
    /// `k` by `columns`.
    #[inline(always)]
    pub unsafe fn gemv<S: Simd>(
        self,
        simd: S,
        rows: Rows,
        at: &Pointers,
        k: usize,
        columns: usize,
    ) {
        const UNROLL: usize = 8;
        let whole = k - k % UNROLL;
        // SAFETY: the ranges cover K, and only the columns are written.
        unsafe {
            for row in 0..rows.count {
                rows.start(OUTPUT, row)
                    .cast::<u8>()
                    .write_bytes(0, columns * F32 as usize);
            }
            for first in (0..whole).step_by(UNROLL) {
                self.accumulate::<S, UNROLL>(simd, rows, at, first, columns);
            }
            for first in whole..k {
                self.accumulate::<S, 1>(simd, rows, at, first, columns);
            }
        }
    }

    /// Adds the range `first..first + N` of K to the output.
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const N: usize>(
        self,
        simd: S,
        rows: Rows,
        at: &Pointers,
        first: usize,
        columns: usize,
    ) {
        let right = Matrix {
            start: at.0[RIGHT],
            row_stride: self.k_stride,
            column_stride: F32,
        }
        .starting_at(first, 0);
        for row in 0..rows.count {
            // SAFETY: the caller vouches for this range of K, and no vector takes more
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
                    for (index, &left) in left.iter().enumerate() {
                        let right = simd.load_upto(right.at(index, column), lanes);
                        sum = simd.splat(left).mul_add(right, sum);
                    }
                    simd.store_upto(sums.add(column), lanes, sum);
                }
            }
        }
    }

    /// Writes the rows `span` of the first `columns` columns at `from` into a `panel` of `nr`
    /// columns.
    ///
    /// # Safety
    /// The right operand must have these elements, and the panel room for `nr` floats in each of
    /// these rows.
    pub unsafe fn pack(
        self,
        isa: Isa,
        panel: *mut u8,
        nr: usize,
        from: *mut u8,
        span: Range<usize>,
        columns: usize,
    ) {
        let to = Matrix {
            start: panel,
            row_stride: nr as isize * F32,
            column_stride: F32,
        };
        let from = Matrix {
            start: from,
            row_stride: self.k_stride,
            column_stride: self.n_stride,
        }
        .starting_at(span.start, 0);
        // SAFETY: the caller vouches for both blocks.
        unsafe { copy(isa, to, from, [span.len(), columns], F32 as usize) };
    }
}
