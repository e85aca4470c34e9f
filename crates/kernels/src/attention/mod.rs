//! Tiled attention in `f32`.
//!
//! Keys are taken a block at a time with a running softmax, so the scores never leave the first caches and memory
//! does not grow with the square of the length. Both products use the register tile of the matrix product.

mod head;

use std::ops::Range;

use head::{Head, Keys, NextHead, Shape};
use schwann_ir::ops::{self, Sequences};
use schwann_ir::{DType, EvalError};

use crate::copy::Block;
use crate::simd::{Isa, dispatch};
use crate::space::{Axis, Pointers, Space};
use crate::{Context, Job, Kernel, Layout, Split, Work};

const OUTPUT: usize = 0;
const QUERIES: usize = 1;
const KEYS: usize = 2;
const VALUES: usize = 3;
const BIAS: usize = 4;
const QUERY_OFFSETS: usize = 4;
const KEY_OFFSETS: usize = 5;
const PAGE_TABLE: usize = 6;

/// The operands are the output and those of [`ops::Attention`]. The output, the queries and the bias must have
/// contiguous rows.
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
        let [output, q, k, v, rest @ ..] = operands else { panic!("attention has at least four operands") };
        let (axis, is_dense) = (output.rank() - 2, self.0.sequences == Sequences::Dense);
        let (queries, depth, width) = (output.shape[axis], q.size_from_end(1), output.size_from_end(1));
        let key_shape = &k.shape[axis..k.rank() - 1];
        let keys: usize = key_shape.iter().product();
        [output, q].into_iter().chain(rest.iter().filter(|_| is_dense)).for_each(Layout::assert_f32_rows);
        assert!(k.dtype == DType::F32 && v.dtype == DType::F32 && q.shape[axis] == queries);
        assert!(k.size_from_end(1) == depth && v.shape[axis..] == [key_shape, &[width]].concat());
        assert!(rest.iter().all(|extra| if is_dense {
            extra.shape[axis..] == [queries, keys]
        } else {
            extra.dtype == DType::I64
        }));

        let heads = Space::new((0..axis).map(|axis| Axis::of(operands, axis, |operand| is_dense || operand <= VALUES)));
        let sequences = if is_dense { 1 } else { rest[0].shape[0] - 1 };
        let sharers = context.threads.div_ceil(heads.len() * sequences).min(queries / MIN_QUERIES);
        let query_parts = queries.div_ceil(MAX_QUERIES).max(sharers);
        let items = heads.len() * sequences * query_parts;
        let flops = 2 * (heads.len() * queries) as u64 * (keys * (depth + width) / sequences) as u64;
        Box::new(AttentionJob {
            op: self.0.clone(),
            isa: context.isa,
            operands: operands.to_vec(),
            shape: Shape { depth, width, most_queries: queries.div_ceil(query_parts), most_keys: keys },
            chunks: Split::for_threads(items, 1000 + flops as usize / items / 32, context.threads),
            heads,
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
    sequences: usize,
    query_parts: usize,
    /// Over sequences, then heads, then parts of the queries.
    chunks: Split,
    flops: u64,
}

impl Job for AttentionJob {
    fn work(&self) -> Work {
        Work { chunks: self.chunks.parts, scratch: self.shape.scratch(), flops: self.flops }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, scratch: *mut u8) -> Result<(), EvalError> {
        for item in self.chunks.range(chunk) {
            let (head, part) = (item / self.query_parts, item % self.query_parts);
            let at = self.heads.at(operands, head % self.heads.len());
            // SAFETY: `at` is the start of a head, and the sequence is one of those that the tables list.
            let (queries, keys) = unsafe { self.sequence(&at, head / self.heads.len())? };
            let parts = Split::new(queries.len(), self.query_parts);
            if part >= parts.parts {
                continue;
            }
            let part = parts.range(part);
            let rows = |operand| self.block(&at, operand, queries.start + part.start);
            let following = self.heads.at(operands, head % self.heads.len() + 1);
            let next = |operand| self.block(&following, operand, queries.start + part.start);
            let head = Head {
                next: NextHead { output: next(OUTPUT), queries: next(QUERIES), keys: next(KEYS), values: next(VALUES) },
                op: &self.op,
                isa: self.isa,
                shape: self.shape,
                output: rows(OUTPUT),
                queries: rows(QUERIES),
                bias: (self.op.sequences == Sequences::Dense && self.operands.len() > BIAS).then(|| rows(BIAS)),
                count: part.len(),
                first_horizon: (keys.len + part.start + 1) as isize - queries.len() as isize,
                keys,
            };
            // SAFETY: the blocks lie within the operands, and no other item has these queries.
            dispatch!(self.isa, |simd| unsafe { head.attend(simd, scratch.cast()) });
        }
        Ok(())
    }
}

impl AttentionJob {
    /// The last two axes of an operand, from row `first` on.
    fn block(&self, at: &Pointers, operand: usize, first: usize) -> Block {
        let (row, column) = (self.operands[operand].stride_from_end(2), self.operands[operand].stride_from_end(1));
        Block { start: at.0[operand].wrapping_offset(first as isize * row), row, column }
    }

    /// The queries and the keys of one sequence. The tables are data, so this checks all that it reads from them.
    unsafe fn sequence(&self, at: &Pointers, sequence: usize) -> Result<(Range<usize>, Keys), EvalError> {
        let tokens = |operand: usize| self.operands[operand].size_from_end(2);
        let whole = |span: Range<usize>| Keys {
            blocks: [KEYS, VALUES].map(|operand| self.block(at, operand, span.start)),
            len: span.len(),
            pages: None,
        };
        let span = |operand: usize, total: Option<usize>| {
            let offsets = Block { start: at.0[operand], row: 0, column: self.operands[operand].strides[0] };
            // SAFETY: there is one more offset than there are sequences.
            let offset = |index: usize| unsafe { offsets.at::<i64>(0, index).read_unaligned() };
            let ascends = offset(0) == 0 && (0..self.sequences).all(|index| offset(index) <= offset(index + 1));
            if ascends && total.is_none_or(|total| offset(self.sequences) == total as i64) {
                return Ok(offset(sequence) as usize..offset(sequence + 1) as usize);
            }
            Err(EvalError::WrongValue("sequence offsets must ascend from 0 to the number of tokens".into()))
        };
        let queries = || span(QUERY_OFFSETS, Some(tokens(QUERIES)));
        match self.op.sequences {
            Sequences::Dense => Ok((0..tokens(QUERIES), whole(0..tokens(KEYS)))),
            Sequences::Packed => Ok((queries()?, whole(span(KEY_OFFSETS, Some(tokens(KEYS)))?))),
            Sequences::Paged => {
                let (len, page_size) = (span(KEY_OFFSETS, None)?.len(), tokens(KEYS));
                if len > page_size * self.operands[PAGE_TABLE].shape[1] {
                    return Err(EvalError::WrongValue(format!("the page table has no room for {len} keys")));
                }
                let table = self.block(at, PAGE_TABLE, sequence);
                let page = |slot: usize| {
                    // SAFETY: the slot is within the table's row, as was just checked.
                    let index = unsafe { table.at::<i64>(0, slot).read_unaligned() };
                    let page = crate::gather::resolve_index(index, self.operands[KEYS].size_from_end(3))? as isize;
                    Ok([KEYS, VALUES].map(|operand| page * self.operands[operand].stride_from_end(3)))
                };
                let offsets = (0..len.div_ceil(page_size.max(1))).map(page).collect::<Result<_, EvalError>>()?;
                Ok((queries()?, Keys { pages: Some((page_size, offsets)), ..whole(0..len) }))
            }
        }
    }
}
