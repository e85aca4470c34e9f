//! Partial results of attention: how they are stored, merged and finished.
//!
//! A row of partial results holds the weighted sum of the values for one query and some of its
//! keys, and then a [`Header`]. Each query head has a row for every query, followed by spare rows.

use std::f32::consts::LOG2_E;

use schwann_ir::EvalError;
use schwann_ir::ops::EmptyRows;

use crate::loop_nest::{Axis, Pointers, Space};
use crate::math::exp2_of_negative;
use crate::simd::{Isa, MAX_LANES, Simd, Vector, dispatch, with_subnormals_flushed};
use crate::{Context, Job, Kernel, Layout, Split, Work};

/// The words that a [`Header`] takes, which keeps rows on cache lines of their own.
pub(crate) const HEADER_WORDS: usize = MAX_LANES;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Header {
    /// The largest score.
    pub max: f32,
    /// The sum of the weights, which are `e^(score - max)`.
    pub sum: f32,
    /// How many rows further the results for the query's later blocks start.
    pub later_distance: u32,
    /// How many blocks are there, and still have to be merged.
    pub later_blocks: u32,
}

/// A row of partial results.
#[derive(Clone, Copy)]
pub(super) struct Partial {
    pub values: *mut f32,
    /// The value dim, padded to whole vectors.
    pub len: usize,
}

impl Partial {
    /// # Safety
    /// The row must be readable.
    #[inline(always)]
    pub unsafe fn header(self) -> Header {
        // SAFETY: the header follows the values.
        unsafe { self.values.add(self.len).cast::<Header>().read_unaligned() }
    }

    /// # Safety
    /// The row must be writable.
    #[inline(always)]
    pub unsafe fn set_header(self, header: Header) {
        // SAFETY: the header follows the values.
        unsafe {
            self.values
                .add(self.len)
                .cast::<Header>()
                .write_unaligned(header)
        }
    }

    /// # Safety
    /// This row must be writable, and `other` readable.
    #[inline(always)]
    pub unsafe fn copy_from<S: Simd>(self, simd: S, other: Self) {
        // SAFETY: both rows have whole vectors and a header.
        unsafe {
            for at in (0..self.len).step_by(S::LANES) {
                simd.store(self.values.add(at), simd.load(other.values.add(at)));
            }
            self.set_header(other.header());
        }
    }

    /// Adds the result for the `next` block of keys: one round of the online softmax.
    ///
    /// # Safety
    /// This row must be writable, and `next` readable.
    #[inline(always)]
    pub unsafe fn merge<S: Simd>(self, simd: S, next: Self) {
        // SAFETY: both rows have whole vectors and a header.
        unsafe {
            let own = self.header();
            let added = next.header();
            let shrinking = exp2_of_negative(-(own.max - added.max).abs() * LOG2_E);
            let (max, own_factor, added_factor) = if added.max > own.max {
                (added.max, shrinking, 1.0)
            } else {
                (own.max, 1.0, shrinking)
            };
            for at in (0..self.len).step_by(S::LANES) {
                let kept = simd.load(self.values.add(at)) * simd.splat(own_factor);
                let values = simd.load(next.values.add(at));
                simd.store(
                    self.values.add(at),
                    values.mul_add(simd.splat(added_factor), kept),
                );
            }
            let sum = own.sum * own_factor + added.sum * added_factor;
            self.set_header(Header { max, sum, ..own });
        }
    }
}

/// Merges what is left of each query's partial results, operand 1, and divides by the sum of the
/// weights. The output must have contiguous rows.
#[derive(Debug)]
pub struct AttentionCombine(pub EmptyRows);

impl Kernel for AttentionCombine {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, partials] = operands else {
            panic!("combining has two operands")
        };
        let axis = output.rank() - 2;
        let value_dim = output.size_from_end(1);
        let padded_dim = value_dim.next_multiple_of(MAX_LANES);
        output.assert_f32_rows();
        partials.assert_word_rows();
        assert!(partials.shape[axis] >= output.shape[axis]);
        assert_eq!(partials.size_from_end(1), padded_dim + HEADER_WORDS);

        let mut queries = Axis::only(operands, 0, axis);
        queries.strides[1] = partials.strides[axis];
        let heads = (0..axis).map(|axis| Axis::of(operands, axis, |_| true));
        let rows = Space::new(heads.chain([queries]));
        let merges = partials.shape[axis] / output.shape[axis];
        let cycles = merges * (30 + padded_dim / 4);
        Box::new(CombineJob {
            empty_rows: self.0,
            isa: context.isa,
            chunks: Split::for_threads(rows.len(), cycles, context.threads),
            rows,
            row_stride: partials.strides[axis],
            value_dim,
            padded_dim,
        })
    }
}

struct CombineJob {
    empty_rows: EmptyRows,
    isa: Isa,
    rows: Space,
    /// Bytes between rows of partial results.
    row_stride: isize,
    value_dim: usize,
    padded_dim: usize,
    chunks: Split,
}

impl Job for CombineJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: (self.padded_dim + HEADER_WORDS) * size_of::<f32>(),
            flops: 0,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let rows = self.chunks.range(chunk);
        // Merging has to round as it does in the step before.
        with_subnormals_flushed(|| {
            dispatch!(self.isa, |simd| {
                let mut cursor = self.rows.cursor(*operands, rows.start);
                for _ in rows {
                    // SAFETY: the cursor is at a query that no other chunk has.
                    unsafe { self.finish(simd, &cursor.step(), scratch.cast()) };
                }
            })
        });
        Ok(())
    }
}

impl CombineJob {
    /// # Safety
    /// `at` must point at the rows of one query, and `scratch` hold a row of partial results.
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, simd: S, at: &Pointers, scratch: *mut f32) {
        let partial = |values| Partial {
            values,
            len: self.padded_dim,
        };
        let mut total = partial(at.f32(1));
        // SAFETY: the header names spare rows of the same head, which attention has written.
        unsafe {
            let header = total.header();
            if header.later_blocks > 0 {
                total = partial(scratch);
                total.copy_from(simd, partial(at.f32(1)));
                for row in header.later_distance..header.later_distance + header.later_blocks {
                    let later = at.f32(1).byte_offset(row as isize * self.row_stride);
                    total.merge(simd, partial(later));
                }
            }
            let sum = total.header().sum;
            let is_zero = self.empty_rows == EmptyRows::Zeros && !sum.is_normal();
            let factor = simd.splat(sum.recip());
            for column in (0..self.value_dim).step_by(S::LANES) {
                let result = if is_zero {
                    simd.splat(0.0)
                } else {
                    simd.load(total.values.add(column)) * factor
                };
                simd.store_upto(at.f32(0).add(column), self.value_dim - column, result);
            }
        }
    }
}
