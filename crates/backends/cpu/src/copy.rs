//! Copies a matrix between any two layouts.

use crate::F32;
use crate::simd::{Isa, MAX_LANES, Simd, dispatch};

/// A strided view of a matrix. It knows neither its size nor its element type.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub start: *mut u8,
    /// Bytes between rows.
    pub row_stride: isize,
    /// Bytes between columns.
    pub column_stride: isize,
}

impl Matrix {
    #[inline(always)]
    pub fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.start
            .wrapping_offset(row as isize * self.row_stride + column as isize * self.column_stride)
            .cast()
    }

    /// The submatrix that starts at an element.
    #[inline(always)]
    pub fn starting_at(self, row: usize, column: usize) -> Self {
        Self {
            start: self.at(row, column),
            ..self
        }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self {
            row_stride: self.column_stride,
            column_stride: self.row_stride,
            ..self
        }
    }
}

/// Copies `rows` by `columns` elements of `size` bytes.
///
/// # Safety
/// Both matrices must hold that many elements, and must not overlap.
pub(crate) unsafe fn copy(
    isa: Isa,
    to: Matrix,
    from: Matrix,
    [rows, columns]: [usize; 2],
    size: usize,
) {
    /// Below this many elements on a side, vectors are mostly empty.
    const NARROW: usize = 4;
    let vectorizes = size == 4 && to.column_stride == F32 && columns >= NARROW;
    // SAFETY: each branch copies the elements that the caller vouches for.
    unsafe {
        if vectorizes && (from.column_stride == F32 || from.column_stride == 0) {
            dispatch!(isa, |simd| copy_rows(simd, to, from, rows, columns));
        } else if vectorizes && from.row_stride == F32 && rows >= NARROW {
            dispatch!(isa, |simd| transpose(simd, to, from, rows, columns));
        } else if columns < NARROW && rows > columns {
            copy_elements(to.transposed(), from.transposed(), [columns, rows], size);
        } else {
            copy_elements(to, from, [rows, columns], size);
        }
    }
}

unsafe fn copy_elements(to: Matrix, from: Matrix, shape: [usize; 2], size: usize) {
    unsafe fn typed<T: Copy>(to: Matrix, from: Matrix, [rows, columns]: [usize; 2]) {
        let contiguous = [to.column_stride, from.column_stride] == [size_of::<T>() as isize; 2];
        for row in 0..rows {
            // SAFETY: these are the elements that the caller of `copy` vouches for.
            unsafe {
                if contiguous {
                    to.at::<u8>(row, 0)
                        .copy_from_nonoverlapping(from.at(row, 0), columns * size_of::<T>());
                    continue;
                }
                for column in 0..columns {
                    to.at::<T>(row, column)
                        .write_unaligned(from.at::<T>(row, column).read_unaligned());
                }
            }
        }
    }
    // SAFETY: the type has the size of an element.
    unsafe {
        match size {
            1 => typed::<u8>(to, from, shape),
            2 => typed::<u16>(to, from, shape),
            4 => typed::<u32>(to, from, shape),
            _ => typed::<u64>(to, from, shape),
        }
    }
}

#[inline(always)]
unsafe fn copy_rows<S: Simd>(simd: S, to: Matrix, from: Matrix, rows: usize, columns: usize) {
    for row in 0..rows {
        let to = to.at::<f32>(row, 0);
        let source = from.at::<f32>(row, 0);
        // SAFETY: the output row is contiguous; the input row is too, or else is one element.
        unsafe {
            let first = simd.splat(source.read_unaligned());
            for column in (0..columns).step_by(S::LANES) {
                let left = columns - column;
                let vector = if from.column_stride == 0 {
                    first
                } else {
                    simd.load_upto(source.add(column), left)
                };
                simd.store_upto(to.add(column), left, vector);
            }
        }
    }
}

/// Copies by transposing squares of vectors, for `to` with contiguous rows and `from` with
/// contiguous columns.
#[inline(always)]
unsafe fn transpose<S: Simd>(simd: S, to: Matrix, from: Matrix, rows: usize, columns: usize) {
    for column in (0..columns).step_by(S::LANES) {
        for row in (0..rows).step_by(S::LANES) {
            let mut square = [simd.splat(0.0); MAX_LANES];
            for (lane, vector) in square[..S::LANES].iter_mut().enumerate() {
                // SAFETY: the column exists, since the last stands in for those beyond it.
                *vector = unsafe {
                    simd.load_upto(from.at(row, (column + lane).min(columns - 1)), rows - row)
                };
            }
            // A perfect shuffle rotates the bits of an element's index by one; half of them make a
            // transposition.
            for _ in 0..S::LANES.ilog2() {
                let before = square;
                for pair in 0..S::LANES / 2 {
                    [square[2 * pair], square[2 * pair + 1]] =
                        simd.interleave(before[pair], before[pair + S::LANES / 2]);
                }
            }
            for (lane, &vector) in square[..S::LANES].iter().enumerate() {
                if row + lane < rows {
                    // SAFETY: the row exists, and no more than its columns are written.
                    unsafe { simd.store_upto(to.at(row + lane, column), columns - column, vector) };
                }
            }
        }
    }
}
