//! Quantizes the columns of a matrix where they lie, which saves transposing its floats.

use std::ops::Range;

use schwann_ir::{DType, EvalError};

use super::{Grid, ScaleRule};
use crate::copy::Matrix;
use crate::loop_nest::{Pointers, Space};
use crate::simd::{Isa, MAX_LANES, Simd, Vector, dispatch, prefetch_l2};
use crate::{Context, F32, Job, Kernel, Layout, Split, Work};

/// The most columns in a chunk. Their sums stay in the L1 cache, and each row is long enough to
/// stream.
const STRIPE: usize = 1024;
/// The rows that are summed in registers at a time.
const GROUP: usize = 4;

/// [`Quantize::Rows`](super::Quantize::Rows) with both operands transposed, for a grid of `I16`
/// without a rotation: from `[.., len, columns]` to `[.., words + 1, columns]`. Both have
/// contiguous rows.
#[derive(Clone, Copy, Debug)]
pub struct QuantizeColumns(pub Grid);

impl Kernel for QuantizeColumns {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, x] = operands else {
            panic!("expected one input")
        };
        output.assert_word_rows();
        x.assert_f32_rows();
        let len = x.size_from_end(2);
        let columns = x.size_from_end(1);
        assert_eq!((self.0.stored, self.0.rotation), (DType::I16, 1));
        assert_eq!(
            [output.size_from_end(2), output.size_from_end(1)],
            [len.div_ceil(2) + 1, columns]
        );
        let matrices = Space::of(operands, 0..x.rank() - 2);
        let lines = columns.div_ceil(MAX_LANES);
        let count = columns
            .div_ceil(STRIPE)
            .next_multiple_of(context.threads.div_ceil(matrices.len()));
        Box::new(ColumnsJob {
            scale_rule: ScaleRule::new(self.0, len),
            isa: context.isa,
            matrices,
            stripes: Split::new(lines, count),
            row_strides: [output, x].map(|operand| operand.stride_from_end(2)),
            len,
            columns,
        })
    }
}

struct ColumnsJob {
    scale_rule: ScaleRule,
    isa: Isa,
    matrices: Space,
    /// In units of [`MAX_LANES`] columns.
    stripes: Split,
    row_strides: [isize; 2],
    len: usize,
    columns: usize,
}

/// A number for each column of a stripe.
type Line = [f32; STRIPE];

/// What is known about each column of a stripe.
struct Statistics {
    /// What the column is multiplied by: first to be measured, and then to be rounded.
    factors: Line,
    largest: Line,
    squares: Line,
}

impl Job for ColumnsJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.matrices.len() * self.stripes.parts,
            scratch: size_of::<Statistics>(),
            flops: 0,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let at = self.matrices.at(operands, chunk / self.stripes.parts);
        let Range { start, end } = self.stripes.range(chunk % self.stripes.parts);
        let first = start * MAX_LANES;
        let width = (end * MAX_LANES).min(self.columns) - start * MAX_LANES;
        let [output, x] = [0, 1].map(|index| {
            Matrix {
                start: at.0[index],
                row_stride: self.row_strides[index],
                column_stride: F32,
            }
            .starting_at(0, first)
        });
        // SAFETY: the scratch is this call's own, and no other chunk has these columns.
        dispatch!(self.isa, |simd| unsafe {
            self.stripe(simd, output, x, width, &mut *scratch.cast())
        });
        Ok(())
    }
}

/// Repeats its body for the vectors that cover a width. It is compiled apart for the whole ones,
/// which need no mask.
macro_rules! each_vector {
    ($width:ident, |$column:ident, $lanes:ident| $body:block) => {
        let whole = $width - $width % S::LANES;
        let $lanes = S::LANES;
        for $column in (0..whole).step_by(S::LANES) $body
        let $column = whole;
        let $lanes = $width - whole;
        if $lanes > 0 $body
    };
}

impl ColumnsJob {
    #[inline(always)]
    unsafe fn stripe<S: Simd>(
        &self,
        simd: S,
        output: Matrix,
        x: Matrix,
        width: usize,
        statistics: &mut Statistics,
    ) {
        statistics.factors.fill(1.0);
        // SAFETY: the caller vouches for the stripe.
        unsafe { self.measure(simd, x, width, statistics) };
        let largest = statistics.largest;
        if largest[..width]
            .iter()
            .any(|&own| ScaleRule::unit(own) != 1.0)
        {
            statistics.factors = largest.map(|own| ScaleRule::unit(own).recip());
            // SAFETY: as above.
            unsafe { self.measure(simd, x, width, statistics) };
        }
        let Statistics {
            factors, squares, ..
        } = statistics;
        let words = self.len.div_ceil(2);
        for column in 0..width {
            let scale = self.scale_rule.scale(largest[column], squares[column]);
            // SAFETY: the output has one more row than words.
            unsafe { output.at::<f32>(words, column).write_unaligned(scale) };
            factors[column] = scale.recip();
        }

        for word in 0..words {
            let rows = self.rows::<2>(x, 2 * word);
            let to = output.at::<f32>(word, 0);
            each_vector!(width, |column, lanes| {
                // SAFETY: a line holds whole vectors, and of a row only what it has left is
                // touched.
                unsafe {
                    let factor = simd.load(factors.as_ptr().add(column));
                    let lower =
                        (simd.load_upto(rows[0].add(column), lanes) * factor).round_to_integers();
                    let upper =
                        (simd.load_upto(rows[1].add(column), lanes) * factor).round_to_integers();
                    for row in rows {
                        let ahead = row.wrapping_byte_offset(2 * x.row_stride);
                        prefetch_l2(ahead.wrapping_add(column).cast());
                    }
                    simd.store_upto(to.add(column), lanes, lower.join_halves(upper));
                }
            });
        }
    }

    /// For each column times its factor, finds the largest magnitude and the sum of the squares.
    #[inline(always)]
    unsafe fn measure<S: Simd>(
        &self,
        simd: S,
        x: Matrix,
        width: usize,
        Statistics {
            factors,
            largest,
            squares,
        }: &mut Statistics,
    ) {
        largest.fill(0.0);
        squares.fill(0.0);
        for first in (0..self.len).step_by(GROUP) {
            let rows = self.rows::<GROUP>(x, first);
            each_vector!(width, |column, lanes| {
                // SAFETY: a line holds whole vectors, and of a row only what it has left is read.
                unsafe {
                    let most_at = largest.as_mut_ptr().add(column);
                    let sum_at = squares.as_mut_ptr().add(column);
                    let mut most = simd.load(most_at);
                    let mut sum = simd.load(sum_at);
                    let factor = simd.load(factors.as_ptr().add(column));
                    for row in rows {
                        let ahead = row.wrapping_byte_offset(GROUP as isize * x.row_stride);
                        prefetch_l2(ahead.wrapping_add(column).cast());
                        let x = simd.load_upto(row.add(column), lanes) * factor;
                        most = most.at_least(x.abs());
                        sum = x.mul_add(x, sum);
                    }
                    simd.store(most_at, most);
                    simd.store(sum_at, sum);
                }
            });
        }
    }

    /// `N` rows of `x` from `first` on. Zeros stand in for the ones past the end.
    #[inline(always)]
    fn rows<const N: usize>(&self, x: Matrix, first: usize) -> [*const f32; N] {
        static ZEROS: Line = [0.0; STRIPE];
        std::array::from_fn(|row| {
            if first + row < self.len {
                x.at(first + row, 0)
            } else {
                ZEROS.as_ptr()
            }
        })
    }
}
