//! The loop nests that compute one chunk of a GEMM or a GEMV.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use schwann_ir::EvalError;

use super::blocking::{Blocking, ChunkRanges, GemmSize, KBlock, MC, NC};
use super::byte_blocks::BlockPanels;
use super::dequantizer::Dequantizer;
use super::microkernel::{self, MR, Panel, PrefetchStream, RowTable, Rows};
use super::unpacked::Unpacked;
use super::{Algorithm, RIGHT, RightOperand};
use crate::epilogue::{Epilogue, PostOp};
use crate::loop_nest::{Axis, Pointers, Space};
use crate::simd::{Dot, Isa, dispatch, unless_subnormal, with_subnormals_flushed};
use crate::{Job, MAX_OPERANDS, Split, Work};

type Table = RowTable<MC, MAX_OPERANDS>;

/// The loops around the sum over K.
pub(super) struct Loops {
    pub batches: Space,
    pub rows: Space,
    pub columns: Axis,
    /// The columns again, NR at a time.
    pub panels: Axis,
}

/// Its scratch holds a table of rows, then the algorithm's buffer, then the epilogue's scratch.
pub(super) struct GemmJob {
    pub isa: Isa,
    pub dot: Dot,
    pub algorithm: Algorithm,
    pub epilogue: Epilogue,
    /// The number of operands.
    pub operands: usize,
    pub size: GemmSize,
    pub loops: Loops,
    pub k_blocks: Vec<KBlock>,
    pub blocking: Blocking,
    pub buffer_bytes: usize,
    pub flops: u64,
    /// Whether the next run of a single row takes the panels from the last to the first.
    pub reverses_next: AtomicBool,
    /// Whether a chunk has met a subnormal, so that the next ones probably will. It changes no
    /// result.
    pub has_met_subnormals: AtomicBool,
}

impl Job for GemmJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.blocking.chunks(),
            scratch: size_of::<Table>() + self.buffer_bytes + self.epilogue.tail.scratch(),
            flops: self.flops,
        }
    }

    fn streamed(&self, chunks: Range<usize>) -> Option<(usize, Range<usize>)> {
        if chunks.is_empty() || !self.blocking.cuts_only_n || !self.algorithm.reads_sequentially() {
            return None;
        }
        let start = self.blocking.chunk(chunks.start).panels.start;
        let end = self.blocking.chunk(chunks.end - 1).panels.end;
        let stride = usize::try_from(self.loops.panels.strides[RIGHT]).ok()?;
        Some((RIGHT, start * stride..end * stride))
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        // SAFETY: the caller vouches for the chunk, and nothing is taken from the scratch.
        unsafe { self.run_chunk(self.blocking.chunk(chunk), operands, scratch, false) }
    }

    unsafe fn resume(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        // SAFETY: if all chunks have the same rows, the earlier one has left them in the scratch.
        unsafe {
            self.run_chunk(
                self.blocking.chunk(chunk),
                operands,
                scratch,
                self.blocking.cuts_only_n,
            )
        }
    }
}

/// A chunk that a thread is computing.
struct Chunk<'a> {
    operands: &'a Pointers,
    batches: Range<usize>,
    rows: Range<usize>,
    panels: Range<usize>,
    table: &'a Table,
    /// For a packed or dequantized K-block, or for the rearranged rows of a GEMV.
    buffer: *mut u8,
    epilogue_scratch: *mut u8,
    /// Whether subnormals are flushed to zero in the sums.
    flushes: bool,
}

impl Chunk<'_> {
    /// The chunk's rows, in the matrices that start at `at`.
    fn rows_at<'a>(&'a self, at: &'a Pointers) -> Rows<'a> {
        self.table.rows(at, self.rows.len())
    }

    /// Calls `sum` in the chunk's mode for subnormals.
    fn in_sum_mode(&self, sum: impl FnOnce()) {
        if self.flushes {
            with_subnormals_flushed(sum);
        } else {
            sum();
        }
    }
}

/// One K-block of one panel.
#[derive(Clone, Copy)]
struct PanelBlock<'a> {
    /// The start of the panel.
    at: &'a Pointers,
    k_block: &'a KBlock,
    columns: usize,
    /// Where the K-block that follows is stored, which is prefetched meanwhile.
    next: *mut u8,
}

/// The innermost loops of a GEMM, with the form of right operand that they read.
trait Microkernel {
    /// Where `k_block` of the panel at `at` is stored.
    fn stored_block(&self, at: &Pointers, k_block: &KBlock, nr: usize) -> *mut u8;

    /// Adds `block` to the output, and applies the epilogue after the last one of a panel.
    ///
    /// # Safety
    /// The block must be one of the chunk, and the chunk one of `job`.
    unsafe fn multiply_block(
        &self,
        job: &GemmJob,
        chunk: &Chunk,
        block: PanelBlock,
    ) -> Result<(), EvalError>;
}

impl Microkernel for RightOperand {
    fn stored_block(&self, at: &Pointers, k_block: &KBlock, nr: usize) -> *mut u8 {
        let k = k_block.span.start;
        match self {
            Self::Unpacked(unpacked) => at.0[RIGHT].wrapping_offset(k as isize * unpacked.k_stride),
            _ => at.0[RIGHT].wrapping_add(k * nr * self.bits_per_word() / 8),
        }
    }

    unsafe fn multiply_block(
        &self,
        job: &GemmJob,
        chunk: &Chunk,
        block: PanelBlock,
    ) -> Result<(), EvalError> {
        // SAFETY: the caller vouches for the block.
        unsafe {
            job.gemm_block(chunk, self, block);
            if block.k_block.is_last {
                job.apply_epilogue_tail(chunk, block.at, block.columns)?;
            }
        }
        Ok(())
    }
}

impl Microkernel for BlockPanels {
    fn stored_block(&self, at: &Pointers, k_block: &KBlock, _nr: usize) -> *mut u8 {
        self.codes(at, k_block.span.start)
    }

    unsafe fn multiply_block(
        &self,
        job: &GemmJob,
        chunk: &Chunk,
        block: PanelBlock,
    ) -> Result<(), EvalError> {
        let rows = chunk.rows_at(block.at);
        let part = (block.k_block.span.clone(), block.columns);
        // SAFETY: the caller vouches for the block, and `bind` made the chunk's buffer.
        unsafe {
            dispatch!(job.isa, |simd| {
                self.multiply(simd, rows, block.at, part, chunk.buffer, block.next)
            });
            if block.k_block.is_last {
                job.apply_epilogue(chunk, block.at, block.columns)?;
            }
        }
        Ok(())
    }
}

// The unsafe methods share the conditions of `Job::run`. A `Chunk` must be one of this job's, and
// `at` the start of one of its panels.
impl GemmJob {
    /// Computes a chunk. If `reuses_rows`, the scratch already holds the table of its rows, and for
    /// a GEMV their rearranged form.
    ///
    /// Flushing subnormals in the sums alone takes a second pass for the post-ops. So a chunk is
    /// first tried in one pass, without flushing.
    pub(super) unsafe fn run_chunk(
        &self,
        ranges: ChunkRanges,
        operands: &Pointers,
        scratch: *mut u8,
        reuses_rows: bool,
    ) -> Result<(), EvalError> {
        // SAFETY: the caller vouches for the chunk. No input is overwritten, so it may be computed
        // twice.
        let compute = |flushes| unsafe {
            self.compute(ranges.clone(), operands, scratch, reuses_rows, flushes)
        };
        if self.dot != Dot::F32 {
            return compute(false);
        }
        if !self.has_met_subnormals.load(Relaxed) {
            if let Some(outcome) = unless_subnormal(|| compute(false)) {
                return outcome;
            }
            self.has_met_subnormals.store(true, Relaxed);
        }
        compute(true)
    }

    /// Lays out the scratch, and hands the chunk to the job's algorithm.
    unsafe fn compute(
        &self,
        ranges: ChunkRanges,
        operands: &Pointers,
        scratch: *mut u8,
        reuses_rows: bool,
        flushes: bool,
    ) -> Result<(), EvalError> {
        // SAFETY: the scratch is aligned, initialized and this call's own, and begins with room for
        // a table.
        let table = unsafe { &mut *scratch.cast::<Table>() };
        if !reuses_rows {
            let rows = ranges.rows.clone();
            dispatch!(self.isa, |_simd| {
                table.fill(&self.loops.rows, rows, self.operands)
            });
        }
        let buffer = scratch.wrapping_add(size_of::<Table>());
        let chunk = Chunk {
            operands,
            batches: ranges.batches,
            rows: ranges.rows,
            panels: ranges.panels,
            table,
            buffer,
            epilogue_scratch: buffer.wrapping_add(self.buffer_bytes),
            flushes,
        };
        // SAFETY: the chunk lies within the operands, and no other thread has it.
        unsafe {
            match &self.algorithm {
                Algorithm::Gemm(right) => self.gemm(&chunk, right),
                Algorithm::ByteBlocks(panels) => self.gemm(&chunk, panels),
                Algorithm::RowMajorGemv(unpacked) => self.row_major_gemv(&chunk, *unpacked),
                Algorithm::QuantizedGemv(dequantizer) => {
                    self.quantized_gemv(&chunk, dequantizer, reuses_rows)
                }
            }
        }
    }

    /// Runs the microkernel on each K-block of each panel.
    unsafe fn gemm(&self, chunk: &Chunk, right: &impl Microkernel) -> Result<(), EvalError> {
        // A recurrent cell multiplies one row by the same weights again and again. Going through
        // them back and forth finds the latest still in the cache, even if they do not all fit.
        let is_reversed = chunk.rows.len() == 1
            && self.blocking.chunks() == 1
            && self.reverses_next.fetch_not(Relaxed);
        for batch in chunk.batches.clone() {
            let origin = self.loops.batches.at(chunk.operands, batch);
            let next_chunk = self.start_of_next_chunk(chunk, batch, &origin);
            let mut blocks = self.blocks(chunk.panels.clone(), is_reversed).peekable();
            while let Some((panel, k_block)) = blocks.next() {
                let next = blocks.peek().map_or(next_chunk, |&(panel, k_block)| {
                    right.stored_block(&self.panel_at(&origin, panel), k_block, self.size.nr)
                });
                let block = PanelBlock {
                    at: &self.panel_at(&origin, panel),
                    k_block,
                    columns: self.columns_in(panel..panel + 1),
                    next,
                };
                // SAFETY: the panel and the K-block are the chunk's.
                unsafe { right.multiply_block(self, chunk, block)? };
            }
        }
        Ok(())
    }

    /// Each K-block of each panel. Within NC columns the K-blocks are outermost, so that the left
    /// rows are read once.
    fn blocks(
        &self,
        panels: Range<usize>,
        is_reversed: bool,
    ) -> impl Iterator<Item = (usize, &KBlock)> {
        let Range { start, end } = panels;
        let panel = move |index| {
            if is_reversed {
                end - 1 - index
            } else {
                start + index
            }
        };
        let n_blocks = Split::at_most(panels.len(), NC / self.size.nr).ranges();
        n_blocks.flat_map(move |n_block| {
            let k_blocks = self.k_blocks.iter();
            k_blocks.flat_map(move |k_block| n_block.clone().map(move |at| (panel(at), k_block)))
        })
    }

    /// The first weights of the next chunk, which this thread is likely to take.
    fn start_of_next_chunk(&self, chunk: &Chunk, batch: usize, origin: &Pointers) -> *mut u8 {
        let at = if chunk.panels.end < self.size.panels {
            self.panel_at(origin, chunk.panels.end)
        } else if chunk.rows.end < self.size.m {
            *origin
        } else {
            self.loops.batches.at(chunk.operands, batch + 1)
        };
        at.0[RIGHT]
    }

    /// Adds `block` to the output with the microkernel for words, and applies the post-ops after the
    /// last one.
    unsafe fn gemm_block(&self, chunk: &Chunk, right: &RightOperand, block: PanelBlock) {
        let PanelBlock {
            at,
            k_block,
            columns,
            next,
        } = block;
        let rows = chunk.rows_at(at);
        let stream = self.prefetch_stream(right, rows.count, next);
        // SAFETY: the rows, the runs and the panel are those of the layouts that `bind` checked, as
        // it did `dot`.
        let multiply = |post_ops: &[PostOp]| unsafe {
            let packed = self.packed_block(right, at, k_block, columns, chunk.buffer);
            let panel = Panel {
                dot: self.dot,
                runs: &k_block.runs,
                right: packed.cast(),
                right_stride: self.size.nr,
                columns,
                accumulates: k_block.span.start > 0,
                post_ops,
                prefetched: &k_block.prefetched,
                prefetched_len: columns,
            };
            self.microkernel(rows, &panel, stream);
        };
        if !k_block.is_last {
            chunk.in_sum_mode(|| multiply(&[]));
        } else if chunk.flushes {
            with_subnormals_flushed(|| multiply(&[]));
            // SAFETY: the sums of these rows and columns are finished.
            unsafe { self.apply_post_ops(rows, columns) };
        } else {
            multiply(&self.epilogue.post_ops);
        }
    }

    /// Paces the prefetching of the K-block at `next`, so that it ends with the last tile of
    /// `rows`.
    fn prefetch_stream(&self, right: &RightOperand, rows: usize, next: *mut u8) -> PrefetchStream {
        if !right.is_sequential() {
            return PrefetchStream::IDLE;
        }
        // A single tile leaves half to the hardware.
        let tiles = rows.div_ceil(MR).max(2);
        let bytes_per_k = (self.size.nr * right.bits_per_word() / 8).div_ceil(tiles);
        PrefetchStream { next, bytes_per_k }
    }

    /// `k_block` of the panel at `at` as the microkernel reads it: in place, or packed or
    /// dequantized into `buffer`.
    unsafe fn packed_block(
        &self,
        right: &RightOperand,
        at: &Pointers,
        k_block: &KBlock,
        columns: usize,
        buffer: *mut u8,
    ) -> *mut u8 {
        let span = k_block.span.clone();
        // SAFETY: the panel has the K-block and these columns, and `bind` made the buffer large
        // enough for them.
        unsafe {
            match right {
                RightOperand::Packed => right.stored_block(at, k_block, self.size.nr),
                RightOperand::Unpacked(unpacked) => {
                    unpacked.pack(self.isa, buffer, self.size.nr, at.0[RIGHT], span, columns);
                    buffer
                }
                RightOperand::Quantized(dequantizer) => dispatch!(self.isa, |simd| {
                    dequantizer.dequantize(simd, at, span, buffer.cast()).cast()
                }),
            }
        }
    }

    /// Sums all of the chunk's columns in one pass over the right operand.
    unsafe fn row_major_gemv(&self, chunk: &Chunk, unpacked: Unpacked) -> Result<(), EvalError> {
        for batch in chunk.batches.clone() {
            let origin = self.loops.batches.at(chunk.operands, batch);
            let first = self.panel_at(&origin, chunk.panels.start);
            let rows = chunk.rows_at(&first);
            let columns = self.columns_in(chunk.panels.clone());
            // SAFETY: the rows are contiguous along K, and no other chunk has these columns.
            unsafe {
                chunk.in_sum_mode(|| {
                    dispatch!(self.isa, |simd| {
                        unpacked.gemv(simd, rows, &first, self.size.k, columns)
                    })
                });
                for panel in chunk.panels.clone() {
                    let at = self.panel_at(&origin, panel);
                    self.apply_epilogue(chunk, &at, self.columns_in(panel..panel + 1))?;
                }
            }
        }
        Ok(())
    }

    /// Sums each panel over all of K, dequantizing it in registers.
    unsafe fn quantized_gemv(
        &self,
        chunk: &Chunk,
        dequantizer: &Dequantizer,
        reuses_rows: bool,
    ) -> Result<(), EvalError> {
        let k = self.size.k;
        for batch in chunk.batches.clone() {
            let origin = self.loops.batches.at(chunk.operands, batch);
            let rows = chunk.rows_at(&origin);
            // SAFETY: the rows are contiguous along K, `bind` made the buffer large enough for
            // them, and no other chunk has these panels.
            unsafe {
                if !reuses_rows {
                    dispatch!(self.isa, |_simd| {
                        dequantizer.rearrange_left(rows, k, chunk.buffer)
                    });
                }
                let left = dequantizer.gemv_left(rows, k, chunk.buffer);
                for panel in chunk.panels.clone() {
                    let at = self.panel_at(&origin, panel);
                    let rows = chunk.rows_at(&at);
                    let columns = self.columns_in(panel..panel + 1);
                    chunk.in_sum_mode(|| {
                        dispatch!(self.isa, |simd| {
                            dequantizer.gemv(simd, self.dot, left, rows, &at, columns)
                        })
                    });
                    self.apply_epilogue(chunk, &at, columns)?;
                }
            }
        }
        Ok(())
    }

    fn panel_at(&self, origin: &Pointers, panel: usize) -> Pointers {
        origin.advance(&self.loops.panels.strides, panel)
    }

    /// The number of columns in `panels`. The last panel may be partial.
    fn columns_in(&self, panels: Range<usize>) -> usize {
        self.loops.columns.len.min(panels.end * self.size.nr) - panels.start * self.size.nr
    }

    /// Applies the whole epilogue to the finished sums of the panel at `at`.
    unsafe fn apply_epilogue(
        &self,
        chunk: &Chunk,
        at: &Pointers,
        columns: usize,
    ) -> Result<(), EvalError> {
        // SAFETY: the caller vouches for the panel.
        unsafe {
            self.apply_post_ops(chunk.rows_at(at), columns);
            self.apply_epilogue_tail(chunk, at, columns)
        }
    }

    /// Applies the post-ops to finished sums in the output, by running the microkernel over no K.
    unsafe fn apply_post_ops(&self, rows: Rows, columns: usize) {
        if self.epilogue.post_ops.is_empty() {
            return;
        }
        let panel = Panel {
            dot: self.dot,
            runs: &[],
            right: std::ptr::null(),
            right_stride: self.size.nr,
            columns,
            accumulates: true,
            post_ops: &self.epilogue.post_ops,
            prefetched: &[],
            prefetched_len: 0,
        };
        // SAFETY: the rows are those of the layouts that `bind` checked, and without runs neither
        // the left nor the right operand is read.
        unsafe { self.microkernel(rows, &panel, PrefetchStream::IDLE) };
    }

    /// Applies what the post-ops leave of the epilogue to the panel at `at`.
    unsafe fn apply_epilogue_tail(
        &self,
        chunk: &Chunk,
        at: &Pointers,
        columns: usize,
    ) -> Result<(), EvalError> {
        let tail = &self.epilogue.tail;
        if tail.is_empty() {
            return Ok(());
        }
        let columns = Axis {
            len: columns,
            ..self.loops.columns
        };
        for (at, len) in self.loops.rows.runs(*at, chunk.rows.clone()) {
            let rows = Axis {
                len,
                ..self.loops.rows.inner
            };
            // SAFETY: the block lies within the operands, and no other chunk has it.
            unsafe { tail.apply(self.isa, &at, &rows, &columns, chunk.epilogue_scratch)? };
        }
        Ok(())
    }

    /// The one instance of [`microkernel::multiply`] for GEMM, since its code is large.
    unsafe fn microkernel(&self, rows: Rows, panel: &Panel, stream: PrefetchStream) {
        // SAFETY: the caller vouches for what the microkernel needs.
        dispatch!(self.isa, |simd| unsafe {
            microkernel::multiply(simd, rows, panel, stream)
        });
    }
}
