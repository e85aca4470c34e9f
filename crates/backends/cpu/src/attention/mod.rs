//! Tiled attention in `f32`.
//!
//! Keys are taken a block at a time with a running softmax, so the scores never leave the first
//! caches and memory does not grow with the square of the length. Both products use the register
//! tile of the matrix product.

mod gradient;
mod head;
mod product;

use std::ops::Range;

pub use gradient::AttentionBackward;
use head::{Head, Keys, NextHead, Shape};
use schwann_ir::ops::{self, Sequences};
use schwann_ir::{DType, EvalError};

use crate::copy::Block;
use crate::simd::{Isa, dispatch, with_subnormals_flushed};
use crate::space::{Axis, Pointers, Space};
use crate::{Context, Job, Kernel, Layout, Split, Work};

const OUTPUT: usize = 0;
const QUERIES: usize = 1;
const KEYS: usize = 2;
const VALUES: usize = 3;
const QUERY_OFFSETS: usize = 4;
const KEY_OFFSETS: usize = 5;
const PAGE_TABLE: usize = 6;

/// The operands are the output and those of [`ops::Attention`]. The output, the queries and the
/// bias must have contiguous rows.
#[derive(Debug)]
pub struct Attention(pub ops::Attention);

impl Kernel for Attention {
    fn name(&self) -> String {
        "attention".into()
    }

    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        /// Each chunk packs the keys anew, which this many queries pay for.
        const MIN_QUERIES: usize = 48;
        const MAX_QUERIES: usize = 512;
        let [output, q, k, v, rest @ ..] = operands else {
            panic!("attention has at least four operands")
        };
        let axis = output.rank() - 2;
        let queries = output.shape[axis];
        let depth = q.size_from_end(1);
        let width = output.size_from_end(1);
        let (tables, bias) = rest.split_at(self.0.sequences.tables());
        let key_shape = &k.shape[axis..k.rank() - 1];
        let sequences = tables.first().map_or(1, |offsets| offsets.shape[0] - 1);
        // The most that one sequence can have, and about how many it has.
        let keys = if let [_, _, table] = tables {
            table.shape[1] * key_shape[1]
        } else {
            key_shape[0]
        };
        let usual_keys = if self.0.sequences == Sequences::Packed {
            keys / sequences
        } else {
            keys
        };
        [output, q]
            .into_iter()
            .chain(bias)
            .for_each(Layout::assert_f32_rows);
        let has_narrow_rows = |x: &Layout| {
            x.dtype == DType::BF16
                && (x.stride_from_end(1) == 2 || x.size_from_end(1) <= 1 || x.count() == 0)
        };
        assert!([k.dtype, v.dtype] == [DType::F32; 2] || has_narrow_rows(k) && has_narrow_rows(v));
        assert!(
            q.shape[axis] == queries
                && k.size_from_end(1) == depth
                && v.shape[axis..] == [key_shape, &[width]].concat()
        );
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
        // While tokens come one at a time, packing the keys is most of the work, so heads that
        // share them go together.
        let shares_keys =
            |heads: &mut Axis| heads.strides[KEYS..=VALUES] == [0, 0] && heads.len <= MAX_QUERIES;
        let group = axes
            .pop_if(|heads| queries < 2 * sequences && shares_keys(heads))
            .unwrap_or(Axis::UNIT);
        let heads = Space::new(axes);
        let sharers = context
            .threads
            .div_ceil(heads.len() * sequences)
            .min(queries / MIN_QUERIES);
        let query_parts = (queries / sequences)
            .div_ceil(MAX_QUERIES)
            .max(sharers)
            .max(1);
        let items = heads.len() * sequences * query_parts;
        let flops =
            2 * (heads.len() * group.len * queries) as u64 * (usual_keys * (depth + width)) as u64;
        let cycles = 1000 + flops as usize / items / 32 + usual_keys * (depth + width) / 4;
        let most_queries = queries.min(MAX_QUERIES).max(group.len);
        Box::new(AttentionJob {
            op: self.0.clone(),
            isa: context.isa,
            operands: operands.to_vec(),
            shape: Shape {
                depth,
                width,
                most_queries,
                most_keys: keys,
                is_bf16: k.dtype == DType::BF16,
            },
            chunks: Split::for_threads(items, cycles, context.threads),
            heads,
            group,
            bias,
            sequences,
            query_parts,
            flops,
        })
    }
}

struct AttentionJob {
    op: ops::Attention,
    isa: Isa,
    operands: Vec<Layout>,
    shape: Shape,
    heads: Space,
    /// Heads that share their keys and make one item. They are not among `heads`.
    group: Axis,
    /// The index of that operand.
    bias: Option<usize>,
    sequences: usize,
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
        // SAFETY: the operands are those of this job.
        unsafe { self.check_offsets(operands)? };
        let at_head = |head: usize| self.heads.at(operands, head % self.heads.len());
        let sequence_of = |item: usize| {
            let head = item / self.query_parts;
            // SAFETY: that is the start of a head, and the sequence is one of those that the
            // checked tables list.
            unsafe { self.sequence(&at_head(head), head / self.heads.len()) }
        };
        let items = self.heads.len() * self.sequences * self.query_parts;
        let mut upcoming = None;
        for item in self.chunks.range(chunk) {
            let head = item / self.query_parts;
            let share = item % self.query_parts;
            let [at, following] = [head, head + 1].map(at_head);
            let (queries, first_key, keys) =
                upcoming.take().map_or_else(|| sequence_of(item), Ok)?;
            if keys.pages.is_some() && item + 1 < items {
                upcoming = Some(sequence_of(item + 1)?);
            }
            let parts = Split::new(
                queries.len(),
                self.query_parts
                    .max(queries.len().div_ceil(self.shape.most_queries)),
            );
            // With one query each, the heads of a group are the rows of one product.
            let (members, rows_each) = if queries.len() == 1 {
                (1, self.group.len)
            } else {
                (self.group.len, 1)
            };
            let own_parts = parts.ranges().skip(share).step_by(self.query_parts);
            for (part, member) in
                own_parts.flat_map(|part| (0..members).map(move |member| (part.clone(), member)))
            {
                let rows_at = |at: &Pointers, operand: usize| {
                    let rows = self.block(
                        &at.advance(&self.group.strides, member),
                        operand,
                        queries.start + part.start,
                    );
                    if rows_each > 1 {
                        Block {
                            row: self.group.strides[operand],
                            ..rows
                        }
                    } else {
                        rows
                    }
                };
                let rows = |operand| rows_at(&at, operand);
                let next = |operand| rows_at(&following, operand);
                let head = Head {
                    next: NextHead {
                        output: next(OUTPUT),
                        queries: next(QUERIES),
                        keys: next(KEYS),
                        values: next(VALUES),
                        paged: upcoming.as_ref().map(|(.., keys)| keys),
                    },
                    op: &self.op,
                    isa: self.isa,
                    shape: self.shape,
                    output: rows(OUTPUT),
                    queries: rows(QUERIES),
                    bias: self.bias.map(|bias| rows(bias).from(0, first_key)),
                    count: part.len() * rows_each,
                    first_horizon: (keys.len + part.start + 1) as isize - queries.len() as isize,
                    keys: &keys,
                };
                // SAFETY: the blocks lie within the operands, and no other item has these queries.
                dispatch!(self.isa, |simd| unsafe {
                    head.attend(simd, scratch.cast())
                });
            }
        }
        Ok(())
    }
}

impl AttentionJob {
    /// The last two axes of an operand, from row `first` on.
    fn block(&self, at: &Pointers, operand: usize, first: usize) -> Block {
        let row = self.operands[operand].stride_from_end(2);
        let column = self.operands[operand].stride_from_end(1);
        Block {
            start: at.0[operand].wrapping_offset(first as isize * row),
            row,
            column,
        }
    }

    /// Entry `index`, at most the number of sequences, of a table of offsets.
    unsafe fn offset(&self, at: &Pointers, table: usize, index: usize) -> i64 {
        let offsets = Block {
            start: at.0[table],
            row: 0,
            column: self.operands[table].strides[0],
        };
        // SAFETY: there is one more offset than there are sequences.
        unsafe { offsets.at::<i64>(0, index).read_unaligned() }
    }

    /// The tables are data, and may point anywhere.
    unsafe fn check_offsets(&self, at: &Pointers) -> Result<(), EvalError> {
        for (table, tokens) in [(QUERY_OFFSETS, QUERIES), (KEY_OFFSETS, KEYS)]
            .into_iter()
            .take(self.op.sequences.tables())
        {
            // SAFETY: no index is above the number of sequences.
            let offset = |index: usize| unsafe { self.offset(at, table, index) };
            let is_paged = tokens == KEYS && self.op.sequences == Sequences::Paged;
            let ends_right =
                is_paged || offset(self.sequences) == self.operands[tokens].size_from_end(2) as i64;
            if offset(0) != 0 || !ends_right || !(0..=self.sequences).map(offset).is_sorted() {
                return Err(EvalError::WrongValue(
                    "sequence offsets must ascend from 0 to the number of tokens".into(),
                ));
            }
        }
        Ok(())
    }

    /// The queries of one sequence, the index of its first key, and its keys. The offsets must have
    /// been checked.
    unsafe fn sequence(
        &self,
        at: &Pointers,
        sequence: usize,
    ) -> Result<(Range<usize>, usize, Keys), EvalError> {
        let tokens = |operand: usize| self.operands[operand].size_from_end(2);
        let whole = |span: Range<usize>| Keys {
            blocks: [KEYS, VALUES].map(|operand| self.block(at, operand, span.start)),
            len: span.len(),
            pages: None,
        };
        // SAFETY: the sequence is one of those that the tables list.
        let span = |table| unsafe {
            self.offset(at, table, sequence) as usize..self.offset(at, table, sequence + 1) as usize
        };
        match self.op.sequences {
            Sequences::Dense => Ok((0..tokens(QUERIES), 0, whole(0..tokens(KEYS)))),
            Sequences::Packed => Ok((
                span(QUERY_OFFSETS),
                span(KEY_OFFSETS).start,
                whole(span(KEY_OFFSETS)),
            )),
            Sequences::Paged => {
                let len = span(KEY_OFFSETS).len();
                let page_size = tokens(KEYS);
                if len > page_size * self.operands[PAGE_TABLE].shape[1] {
                    return Err(EvalError::WrongValue(format!(
                        "the page table has no room for {len} keys"
                    )));
                }
                let table = self.block(at, PAGE_TABLE, sequence);
                let page = |slot: usize| {
                    // SAFETY: the slot is within the table's row, as was just checked.
                    let index = unsafe { table.at::<i64>(0, slot).read_unaligned() };
                    let page =
                        crate::gather::resolve_index(index, self.operands[KEYS].size_from_end(3))?
                            as isize;
                    Ok([KEYS, VALUES]
                        .map(|operand| page * self.operands[operand].stride_from_end(3)))
                };
                let offsets = (0..len.div_ceil(page_size.max(1)))
                    .map(page)
                    .collect::<Result<_, EvalError>>()?;
                Ok((
                    span(QUERY_OFFSETS),
                    0,
                    Keys {
                        pages: Some((page_size, offsets)),
                        ..whole(0..len)
                    },
                ))
            }
        }
    }
}
