//! Flash attention in `f32`, over dense or packed keys and values. `paged` reads a KV cache.
//!
//! Keys are taken a block at a time with an online softmax, so the scores never leave the core's
//! caches and memory does not grow with the square of the length. Both matmuls use the GEMM
//! microkernel. This file cuts the work into items, and `head` computes one.

mod backward;
mod gemm;
mod head;
mod offsets;
mod paged;

use std::ops::Range;

pub use backward::AttentionBackward;
use head::{Head, HeadShape, NextHead};
use offsets::read_offsets;
pub use paged::{AttentionCombine, PagedAttention};
use schwann_ir::ops::{self, Sequences};
use schwann_ir::{DType, EvalError};

use crate::copy::Matrix;
use crate::loop_nest::{Axis, Pointers, Space};
use crate::simd::{Isa, dispatch, with_subnormals_flushed};
use crate::{Context, Job, Kernel, Layout, Split, Work};

const OUTPUT: usize = 0;
const QUERIES: usize = 1;
const KEYS: usize = 2;
const VALUES: usize = 3;
const QUERY_OFFSETS: usize = 4;
const KEY_OFFSETS: usize = 5;

/// The operands are the output and those of [`ops::Attention`], without pages. The output, the
/// queries and the bias must have contiguous rows.
#[derive(Debug)]
pub struct Attention(pub ops::Attention);

impl Kernel for Attention {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        /// Each chunk packs the keys anew, which this many queries pay for.
        const MIN_QUERIES: usize = 48;
        const MAX_QUERIES: usize = 512;
        let [output, q, k, v, rest @ ..] = operands else {
            panic!("attention has at least four operands")
        };
        let axis = output.rank() - 2;
        let queries = output.shape[axis];
        let head_dim = q.size_from_end(1);
        let value_dim = output.size_from_end(1);
        let (tables, bias) = rest.split_at(self.0.sequences.tables());
        assert_ne!(self.0.sequences, Sequences::Paged);
        let sequences = tables.first().map_or(1, |offsets| offsets.shape[0] - 1);
        let keys = k.shape[axis];
        let typical_keys = keys / sequences;
        for operand in [output, q].into_iter().chain(bias) {
            operand.assert_f32_rows();
        }
        let has_bf16_rows = |x: &Layout| {
            x.dtype == DType::BF16
                && (x.stride_from_end(1) == 2 || x.size_from_end(1) <= 1 || x.count() == 0)
        };
        assert!([k.dtype, v.dtype] == [DType::F32; 2] || has_bf16_rows(k) && has_bf16_rows(v));
        assert_eq!(q.shape[axis], queries);
        assert_eq!(k.size_from_end(1), head_dim);
        assert_eq!(v.shape[axis..], [keys, value_dim]);
        assert!(
            bias.iter()
                .all(|bias| bias.shape[axis..] == [queries, keys])
        );
        assert!(tables.iter().all(|table| table.dtype == DType::I64));

        let bias = bias.first().map(|_| operands.len() - 1);
        let has_heads = |operand: usize| operand <= VALUES || Some(operand) == bias;
        let mut axes: Vec<Axis> = (0..axis)
            .map(|axis| Axis::of(operands, axis, has_heads))
            .collect();
        // In decode, packing the keys is most of the work, so the query heads of a GQA group go
        // together.
        let shares_keys =
            |heads: &mut Axis| heads.strides[KEYS..=VALUES] == [0, 0] && heads.len <= MAX_QUERIES;
        let group = axes
            .pop_if(|heads| queries < 2 * sequences && shares_keys(heads))
            .unwrap_or(Axis::UNIT);
        let heads = Space::new(axes);
        let threads_per_head = context
            .threads
            .div_ceil(heads.len() * sequences)
            .min(queries / MIN_QUERIES);
        let query_parts = (queries / sequences)
            .div_ceil(MAX_QUERIES)
            .max(threads_per_head)
            .max(1);
        let items = heads.len() * sequences * query_parts;
        let flops = 2
            * (heads.len() * group.len * queries) as u64
            * (typical_keys * (head_dim + value_dim)) as u64;
        let cycles = 1000 + flops as usize / items / 32 + typical_keys * (head_dim + value_dim) / 4;
        let max_queries = queries.min(MAX_QUERIES).max(group.len);
        Box::new(AttentionJob {
            op: self.0.clone(),
            isa: context.isa,
            operands: operands.to_vec(),
            shape: HeadShape {
                head_dim,
                value_dim,
                max_queries,
                max_keys: keys,
                is_bf16: k.dtype == DType::BF16,
            },
            chunks: Split::for_threads(items, cycles, context.threads),
            heads,
            group,
            bias,
            query_parts,
            flops,
        })
    }
}

struct AttentionJob {
    op: ops::Attention,
    isa: Isa,
    operands: Vec<Layout>,
    shape: HeadShape,
    heads: Space,
    /// The query heads of a GQA group, which share their keys and make one item. This axis is not
    /// in `heads`.
    group: Axis,
    /// The index of the bias among the operands.
    bias: Option<usize>,
    query_parts: usize,
    /// Over sequences, then heads, then parts of the queries.
    chunks: Split,
    flops: u64,
}

impl Job for AttentionJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: self.shape.scratch(),
            flops: self.flops,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        // SAFETY: the conditions are those of `run`.
        with_subnormals_flushed(|| unsafe { self.attend(chunk, operands, scratch) })
    }
}

impl AttentionJob {
    /// # Safety
    /// As for [`Job::run`].
    unsafe fn attend(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let offsets = |table: usize, tokens: usize| {
            let total = self.operands[tokens].size_from_end(2);
            if self.op.sequences == Sequences::Dense {
                return Ok(vec![0, total]);
            }
            // SAFETY: the operand is a table of offsets.
            unsafe { read_offsets(operands.0[table], &self.operands[table], Some(total)) }
        };
        let query_offsets = offsets(QUERY_OFFSETS, QUERIES)?;
        let key_offsets = offsets(KEY_OFFSETS, KEYS)?;
        for item in self.chunks.range(chunk) {
            let sequence = item / self.query_parts / self.heads.len();
            let queries = query_offsets[sequence]..query_offsets[sequence + 1];
            let keys = key_offsets[sequence]..key_offsets[sequence + 1];
            // SAFETY: the item is this chunk's, and the tokens are those of its sequence.
            unsafe { self.attend_item(item, operands, queries, keys, scratch) };
        }
        Ok(())
    }

    /// Computes one item: a share of the `queries` of a sequence, for one head or one GQA group.
    unsafe fn attend_item(
        &self,
        item: usize,
        operands: &Pointers,
        queries: Range<usize>,
        keys: Range<usize>,
        scratch: *mut u8,
    ) {
        let head = item / self.query_parts;
        let share = item % self.query_parts;
        let this_head = self.head_at(operands, head);
        let next_head = self.head_at(operands, head + 1);
        let min_parts = queries.len().div_ceil(self.shape.max_queries);
        let parts = Split::new(queries.len(), self.query_parts.max(min_parts));
        // With one query each, the heads of a group are the rows of one GEMM.
        let stacks_group = queries.len() == 1 && self.group.len > 1;
        let members = if stacks_group { 1 } else { self.group.len };
        for part in parts.ranges().skip(share).step_by(self.query_parts) {
            for member in 0..members {
                let rows = |at: &Pointers, operand: usize| {
                    let at = at.advance(&self.group.strides, member);
                    let mut rows = self.matrix(&at, operand, queries.start + part.start);
                    if stacks_group {
                        rows.row_stride = self.group.strides[operand];
                    }
                    rows
                };
                let head = Head {
                    op: &self.op,
                    isa: self.isa,
                    shape: self.shape,
                    output: rows(&this_head, OUTPUT),
                    queries: rows(&this_head, QUERIES),
                    bias: self
                        .bias
                        .map(|bias| rows(&this_head, bias).starting_at(0, keys.start)),
                    count: part.len() * if stacks_group { self.group.len } else { 1 },
                    first_visible: (keys.len() + part.start + 1) as isize - queries.len() as isize,
                    keys: self.matrix(&this_head, KEYS, keys.start),
                    values: self.matrix(&this_head, VALUES, keys.start),
                    key_count: keys.len(),
                    next: NextHead {
                        output: rows(&next_head, OUTPUT),
                        queries: rows(&next_head, QUERIES),
                        keys: rows(&next_head, KEYS),
                        values: rows(&next_head, VALUES),
                    },
                };
                // SAFETY: the blocks lie within the operands, and no other item has these queries.
                dispatch!(self.isa, |simd| unsafe {
                    head.attend(simd, scratch.cast())
                });
            }
        }
    }

    /// The start of `head`, which is counted on through the sequences.
    fn head_at(&self, operands: &Pointers, head: usize) -> Pointers {
        self.heads.at(operands, head % self.heads.len())
    }

    /// The last two axes of an operand, from row `first` on.
    fn matrix(&self, at: &Pointers, operand: usize, first: usize) -> Matrix {
        let row_stride = self.operands[operand].stride_from_end(2);
        let column_stride = self.operands[operand].stride_from_end(1);
        Matrix {
            start: at.0[operand].wrapping_offset(first as isize * row_stride),
            row_stride,
            column_stride,
        }
    }
}
