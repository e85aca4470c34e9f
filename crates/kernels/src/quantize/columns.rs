//! Quantizes the columns of a matrix where they lie, which saves transposing its floats.

use std::ops::Range;

use schwann_ir::{DType, EvalError};

use super::{Grid, Stepping};
use crate::copy::Block;
use crate::simd::{Isa, MAX_LANES, Simd, Vector, dispatch, prefetch_far};
use crate::space::{Pointers, Space};
use crate::{Context, F32, Job, Kernel, Layout, Split, Work};

/// The most columns in a chunk. Their sums stay in the first cache, and each row is long enough to stream.
const STRIPE: usize = 1024;
/// The rows that are summed in registers at a time.
const GROUP: usize = 4;

/// [`Quantize::Rows`](super::Quantize::Rows) with both operands transposed, for a grid of `I16` without a rotation: from
/// `[.., len, columns]` to `[.., words + 1, columns]`. Both have contiguous rows.
#[derive(Clone, Copy, Debug)]
pub struct QuantizeColumns(pub Grid);

impl Kernel for QuantizeColumns {
    fn name(&self) -> String {
        "quantize".into()
    }

    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, x] = operands else { panic!("expected one input") };
        output.assert_word_rows();
        x.assert_f32_rows();
        let (len, columns) = (x.size_from_end(2), x.size_from_end(1));
        assert_eq!((self.0.stored, self.0.rotation), (DType::I16, 1));
        assert_eq!([output.size_from_end(2), output.size_from_end(1)], [len.div_ceil(2) + 1, columns]);
        let (matrices, lines) = (Space::of(operands, 0..x.rank() - 2), columns.div_ceil(MAX_LANES));
        let count = columns.div_ceil(STRIPE).next_multiple_of(context.threads.div_ceil(matrices.len()));
        Box::new(ColumnsJob {
            stepping: Stepping::new(self.0, len),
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
    stepping: Stepping,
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

impl Job for ColumnsJob {
    fn work(&self) -> Work {
        Work { chunks: self.matrices.len() * self.stripes.parts, scratch: size_of::<[Line; 3]>(), flops: 0 }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, scratch: *mut u8) -> Result<(), EvalError> {
        let at = self.matrices.at(operands, chunk / self.stripes.parts);
        let Range { start, end } = self.stripes.range(chunk % self.stripes.parts);
        let (first, width) = (start * MAX_LANES, (end * MAX_LANES).min(self.columns) - start * MAX_LANES);
        let [output, x] =
            [0, 1].map(|index| Block { start: at.0[index], row: self.row_strides[index], column: F32 }.from(0, first));
        // SAFETY: the scratch is this call's own, and no other chunk has these columns.
        dispatch!(self.isa, |simd| unsafe { self.stripe(simd, output, x, width, &mut *scratch.cast()) });
        Ok(())
    }
}

impl ColumnsJob {
    #[inline(always)]
    unsafe fn stripe<S: Simd>(&self, simd: S, output: Block, x: Block, width: usize, lines: &mut [Line; 3]) {
        lines[0].fill(1.0);
        // SAFETY: the caller vouches for the stripe.
        unsafe { self.measure(simd, x, width, lines) };
        let largest = lines[1];
        if largest[..width].iter().any(|&own| Stepping::unit(own) != 1.0) {
            lines[0] = largest.map(|own| Stepping::unit(own).recip());
            // SAFETY: as above.
            unsafe { self.measure(simd, x, width, lines) };
        }
        let ([factors, _, squares], words) = (lines, self.len.div_ceil(2));
        for column in 0..width {
            let step = self.stepping.step(largest[column], squares[column]);
            // SAFETY: the output has one more row than words.
            unsafe { output.at::<f32>(words, column).write_unaligned(step) };
            factors[column] = step.recip();
        }

        for word in 0..words {
            for column in (0..width).step_by(S::LANES) {
                let (lanes, mut pair, mut last) = (width - column, [simd.splat(0.0); 2], [0_u32; MAX_LANES]);
                // SAFETY: only rows and columns that exist are touched; `last` stands in for a vector that is not whole.
                unsafe {
                    for (row, half) in (2 * word..self.len).zip(&mut pair) {
                        prefetch_far(x.at(row + GROUP, column));
                        let scaled = simd.load_upto(x.at(row, column), lanes) * simd.load(factors[column..].as_ptr());
                        *half = scaled.round_to_integers();
                    }
                    let to = if lanes < S::LANES { last.as_mut_ptr() } else { output.at(word, column) };
                    let [front, back] = simd.interleave(pair[0], pair[1]);
                    simd.store_narrow(to.cast(), 2, front);
                    simd.store_narrow(to.add(S::LANES / 2).cast(), 2, back);
                    if lanes < S::LANES {
                        output.at::<u8>(word, column).copy_from_nonoverlapping(to.cast(), lanes * size_of::<u32>());
                    }
                }
            }
        }
    }

    /// For each column times its factor, finds the largest magnitude and the sum of the squares.
    #[inline(always)]
    unsafe fn measure<S: Simd>(&self, simd: S, x: Block, width: usize, [factors, largest, squares]: &mut [Line; 3]) {
        largest.fill(0.0);
        squares.fill(0.0);
        for first in (0..self.len).step_by(GROUP) {
            for column in (0..width).step_by(S::LANES) {
                // SAFETY: a line holds whole vectors, and of a row only what it has left is read.
                unsafe {
                    let (most_at, sum_at) = (largest[column..].as_mut_ptr(), squares[column..].as_mut_ptr());
                    let (mut most, mut sum) = (simd.load(most_at), simd.load(sum_at));
                    for row in first..self.len.min(first + GROUP) {
                        prefetch_far(x.at(row + GROUP, column));
                        let x =
                            simd.load_upto(x.at(row, column), width - column) * simd.load(factors[column..].as_ptr());
                        (most, sum) = (most.at_least(x.abs()), x.mul_add(x, sum));
                    }
                    simd.store(most_at, most);
                    simd.store(sum_at, sum);
                }
            }
        }
    }
}
