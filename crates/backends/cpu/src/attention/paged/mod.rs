//! Attention over a paged KV cache, for prefill and decode alike.
//!
//! A query's result is the same bit for bit, whatever else is in the step and however the step is
//! divided among threads, since all of its sums have one order:
//!
//! 1. Its keys are cut into blocks of [`KEY_BLOCK`], counted from the start of its sequence.
//! 2. Each block gives a partial result, with a softmax of its own (`head`, `products`).
//! 3. The partial results are merged one by one, from the first (`partial`).
//!
//! So any thread can compute any block. The chunk that has a query's first block merges its blocks
//! as it goes. Other chunks leave theirs in spare rows, for [`AttentionCombine`]. `work` decides
//! what each chunk has.

mod block;
mod format;
mod head;
mod partial;
mod products;
mod work;

use block::{Block, Pages};
use format::Format;
use head::{Head, Scratch, Shape};
pub use partial::AttentionCombine;
use partial::HEADER_WORDS;
use schwann_ir::{DType, Dim, EvalError, ops};
use work::{Dealer, MIN_ROWS, Piece, Sequence};

use super::offsets::read_offsets;
use super::{KEY_OFFSETS, KEYS, OUTPUT, QUERIES, QUERY_OFFSETS, VALUES};
use crate::copy::Matrix;
use crate::loop_nest::{Axis, Pointers, Space};
use crate::simd::{Dot, Isa, MAX_LANES, Simd, dispatch, has_dot, with_subnormals_flushed};
use crate::{Context, DotType, Job, Kernel, Layout, Split, Work};

const PAGE_TABLE: usize = 6;
const BIAS: usize = 7;

/// The keys of one partial result. So many products of `i16` and `i8` cannot overflow an `i32`.
const KEY_BLOCK: usize = 256;
/// The longest `int8` key whose product with a query cannot overflow.
const MAX_INT8_HEAD_DIM: usize = 512;
/// The most queries of a sequence whose keys may be split: those of decode, or of verifying a
/// draft.
const FEW_QUERIES: usize = 16;
/// The most rows of queries in a piece, so that they and their results stay in L2.
const MAX_ROWS: usize = 512;

/// The operands are the partial results, in the shape that [`PagedAttention::partials_shape`]
/// gives, and those of [`ops::Attention`]. All but the tables must have contiguous rows.
#[derive(Debug)]
pub struct PagedAttention {
    pub op: ops::Attention,
    /// Whether queries and weights may be rounded to the type of a `bfloat16` cache.
    pub may_round: bool,
}

impl PagedAttention {
    /// Whether the kernel takes keys of this type, for queries of `head_dim`.
    pub fn supports(keys: DType, head_dim: &Dim) -> bool {
        keys != DType::I8 || head_dim.is_at_most(&MAX_INT8_HEAD_DIM.into())
    }

    /// The shape of the partial results, in words, for a `result` of so many `sequences` that each
    /// have room for `capacity` keys.
    pub fn partials_shape(result: &[Dim], sequences: &Dim, capacity: &Dim) -> Vec<Dim> {
        /// With so many blocks for each head, more would not keep more cores busy.
        const MAX_SPARE_ROWS: usize = 2048;
        let (heads, [queries, value_dim]) = result.split_last_chunk().expect("it has two axes");
        let few_queries = queries.smaller(&(sequences * &FEW_QUERIES.into()));
        let spare_rows = few_queries * capacity.floor_div(&KEY_BLOCK.into());
        let rows = queries + &spare_rows.smaller(&MAX_SPARE_ROWS.into());
        let vectors = (value_dim + &(MAX_LANES - 1).into()).floor_div(&MAX_LANES.into());
        let words = vectors * MAX_LANES.into() + HEADER_WORDS.into();
        [heads, &[rows, words]].concat()
    }

    fn dot(&self, stored: DType, isa: Isa) -> Dot {
        let dot_type = match stored {
            DType::I8 => DotType::I16,
            DType::BF16 if self.may_round => DotType::Bf16,
            _ => DotType::F32,
        };
        isa.target().dot(dot_type).unwrap_or(Dot::F32)
    }
}

impl Kernel for PagedAttention {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [
            partials,
            q,
            k,
            v,
            query_offsets,
            key_offsets,
            table,
            bias @ ..,
        ] = operands
        else {
            panic!("paged attention has at least seven operands")
        };
        let axis = q.rank() - 2;
        let queries = q.shape[axis];
        let sequences = table.shape[0];
        let capacity = table.shape[1] * k.size_from_end(2);
        let keys = Pages::new(k);
        let values = Pages::new(v);
        partials.assert_word_rows();
        q.assert_f32_rows();
        for bias in bias {
            bias.assert_f32_rows();
            assert_eq!(bias.shape[axis..], [queries, capacity]);
        }
        assert!(partials.shape[axis] >= queries);
        assert_eq!(partials.size_from_end(1), values.padded_dim + HEADER_WORDS);
        assert_eq!(q.size_from_end(1), keys.dim);
        assert_eq!(k.shape[axis..axis + 2], v.shape[axis..axis + 2]);
        assert!(matches!(k.dtype, DType::F32 | DType::BF16 | DType::I8) && v.dtype == k.dtype);
        assert_eq!(table.dtype, DType::I64);
        for offsets in [query_offsets, key_offsets] {
            assert!(offsets.dtype == DType::I64 && offsets.shape[..] == [sequences + 1]);
        }

        let has_heads = |operand: usize| operand <= VALUES || operand == BIAS;
        let mut axes: Vec<Axis> = (0..axis)
            .map(|axis| Axis::of(operands, axis, has_heads))
            .collect();
        let group = axes
            .pop_if(|heads| heads.strides[KEYS..=VALUES] == [0, 0] && heads.len <= MAX_ROWS)
            .unwrap_or(Axis::UNIT);
        let heads = Space::new(axes);

        let rows = queries * group.len;
        let flops = 2 * (heads.len() * rows) as u64 * (capacity * (keys.dim + values.dim)) as u64;
        let token_bytes = keys.padded_row_bytes() + values.padded_row_bytes();
        let bytes = heads.len() * sequences * capacity * token_bytes;
        let cycles = flops as usize / 64 + bytes / 6 + 200 * heads.len() * rows;
        let blocks = sequences * capacity.div_ceil(KEY_BLOCK);
        let parts = heads.len() * blocks.max(rows.div_ceil(MIN_ROWS)).max(1);
        Box::new(PagedJob {
            op: self.op.clone(),
            isa: context.isa,
            dot: self.dot(k.dtype, context.isa),
            operands: operands.to_vec(),
            shape: Shape {
                head_dim: keys.dim,
                padded_head_dim: keys.padded_dim,
                padded_value_dim: values.padded_dim,
                max_rows: rows.min(MAX_ROWS),
            },
            dealer: Dealer {
                heads: heads.len(),
                group: group.len,
                spare_rows: queries..partials.shape[axis],
                chunks: Split::for_threads(parts, cycles / parts, context.threads).parts,
            },
            keys,
            values,
            capacity,
            heads,
            group,
            flops,
        })
    }
}

struct PagedJob {
    op: ops::Attention,
    isa: Isa,
    dot: Dot,
    operands: Vec<Layout>,
    shape: Shape,
    keys: Pages,
    values: Pages,
    /// The most keys that a row of the page table can list.
    capacity: usize,
    /// The KV heads.
    heads: Space,
    /// The query heads that share each of those.
    group: Axis,
    dealer: Dealer,
    flops: u64,
}

impl Job for PagedJob {
    fn work(&self) -> Work {
        let mut scratch = self.shape.scratch_bytes();
        if !self.reads_in_place() {
            scratch += KEY_BLOCK * (self.keys.padded_row_bytes() + self.values.padded_row_bytes());
        }
        Work {
            chunks: self.dealer.chunks,
            scratch,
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

impl PagedJob {
    fn reads_in_place(&self) -> bool {
        self.keys.is_regular() && self.values.is_regular()
    }

    /// # Safety
    /// As for [`Job::run`].
    unsafe fn attend(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let staging = scratch.wrapping_add(self.shape.scratch_bytes());
        let scratch = Scratch::new(self.shape, scratch);
        // SAFETY: the operands are those of this job.
        let sequences = unsafe { self.sequences(operands)? };
        let pieces = self.dealer.pieces(&sequences, chunk);
        let find = |piece: &Piece, index| {
            // SAFETY: the piece is of these sequences, and the scratch has room for staging if that
            // is needed.
            unsafe { self.block(operands, &sequences[piece.sequence], piece, index, staging) }
        };
        let mut blocks = pieces
            .iter()
            .flat_map(|piece| piece.blocks.clone().map(move |index| (piece, index)))
            .peekable();
        let mut next = None;
        while let Some((piece, index)) = blocks.next() {
            let block = match next.take() {
                Some(block) => block,
                None => find(piece, index)?,
            };
            if let Some(&(piece, index)) = blocks.peek().filter(|_| self.reads_in_place()) {
                next = Some(find(piece, index)?);
            }
            let ahead = next.as_ref().unwrap_or(&block);
            let head = self.head(operands, &sequences[piece.sequence], piece, &scratch);
            // SAFETY: no other chunk has the piece, and the dot product is one of the CPU's.
            dispatch!(self.isa, |simd| unsafe {
                self.attend_block(simd, &head, index, &block, ahead)
            });
        }
        Ok(())
    }

    /// Calls [`Head::attend`] with the job's format.
    #[inline(always)]
    unsafe fn attend_block<S: Simd>(
        &self,
        simd: S,
        head: &Head,
        index: usize,
        block: &Block,
        ahead: &Block,
    ) {
        macro_rules! attend_in {
            ($($format:ty),*) => {$(
                if const { has_dot::<S>(<$format>::DOT) } {
                    if (self.operands[KEYS].dtype, self.dot) == (<$format>::STORED, <$format>::DOT) {
                        return simd.vectorize(
                            #[inline(always)]
                            // SAFETY: the caller vouches for the head, and this is its format.
                            || unsafe { head.attend::<S, $format>(simd, index, block, ahead) },
                        );
                    }
                }
            )*};
        }
        use format::{Bf16, Float, Int8, Int8Vnni, WidenedBf16};
        attend_in!(Float, WidenedBf16, Bf16, Int8, Int8Vnni);
        unreachable!("the job has one of these formats");
    }

    /// Reads and checks the lengths of the sequences.
    ///
    /// # Safety
    /// The `operands` must be those of this job.
    unsafe fn sequences(&self, operands: &Pointers) -> Result<Vec<Sequence>, EvalError> {
        // SAFETY: these operands are tables of offsets.
        let read = |table: usize, total| unsafe {
            read_offsets(operands.0[table], &self.operands[table], total)
        };
        let queries = read(QUERY_OFFSETS, Some(self.operands[QUERIES].size_from_end(2)))?;
        let keys = read(KEY_OFFSETS, None)?;
        let mut sequences = Vec::with_capacity(queries.len());
        for (queries, keys) in queries.windows(2).zip(keys.windows(2)) {
            let keys = keys[1] - keys[0];
            if keys > self.capacity {
                return Err(EvalError::WrongValue(format!(
                    "the page table has no room for {keys} keys"
                )));
            }
            sequences.push(Sequence {
                queries: queries[0]..queries[1],
                keys,
                is_causal: self.op.causal,
            });
        }
        Ok(sequences)
    }

    /// Block number `index` of the keys that `piece` sees.
    ///
    /// # Safety
    /// `sequence` must be the piece's, from [`Self::sequences`], and `staging` the rest of the
    /// scratch.
    unsafe fn block(
        &self,
        operands: &Pointers,
        sequence: &Sequence,
        piece: &Piece,
        index: usize,
        staging: *mut u8,
    ) -> Result<Block, EvalError> {
        let at = self.heads.at(operands, piece.head);
        let table = Matrix {
            start: operands.0[PAGE_TABLE],
            row_stride: self.operands[PAGE_TABLE].strides[0],
            column_stride: self.operands[PAGE_TABLE].strides[1],
        };
        let table = table.starting_at(piece.sequence, 0);
        let visible = sequence.visible_keys(piece.queries.end - 1);
        let tokens = index * KEY_BLOCK..visible.min((index + 1) * KEY_BLOCK);
        // SAFETY: the table has room for the keys of the sequence, as has been checked.
        let rows = |pages: &Pages, operand: usize, staging| unsafe {
            if self.reads_in_place() {
                pages.locate(at.0[operand], table, tokens.clone())
            } else {
                pages.stage(at.0[operand], table, tokens.clone(), staging)
            }
        };
        let value_staging = staging.wrapping_add(KEY_BLOCK * self.keys.padded_row_bytes());
        Ok(Block {
            keys: rows(&self.keys, KEYS, staging)?,
            values: rows(&self.values, VALUES, value_staging)?,
            len: tokens.len(),
        })
    }

    fn head<'a>(
        &'a self,
        operands: &Pointers,
        sequence: &'a Sequence,
        piece: &'a Piece,
        scratch: &'a Scratch,
    ) -> Head<'a> {
        let at = self.heads.at(operands, piece.head);
        let rows = |operand: usize| Matrix {
            start: at.0[operand],
            row_stride: self.operands[operand].stride_from_end(2),
            column_stride: self.group.strides[operand],
        };
        Head {
            op: &self.op,
            shape: self.shape,
            scratch,
            piece,
            sequence,
            group: self.group.len,
            queries: rows(QUERIES),
            bias: (self.operands.len() > BIAS).then(|| rows(BIAS)),
            partials: rows(OUTPUT),
            // With no room for keys there are no weights to be NaN, and the result is zero.
            empty_sum: if self.capacity == 0 { 1.0 } else { 0.0 },
        }
    }
}
