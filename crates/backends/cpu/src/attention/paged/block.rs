//! Finds a block of keys and values in the pages of the KV cache.

use std::ops::Range;

use schwann_ir::ops::QuantizeRows;
use schwann_ir::{DType, EvalError};

use super::KEY_BLOCK;
use crate::Layout;
use crate::copy::Matrix;
use crate::gather::resolve_index;
use crate::simd::{CACHE_LINE, MAX_LANES, prefetch_l2};

/// The tokens that lie evenly spaced, so that a vector of them never spans two pages.
pub(super) const RUN: usize = MAX_LANES;

/// The keys, or the values, of a block of tokens.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    /// Where each run starts. Unless the block is empty, all of them can be read in full, though
    /// past its end they may hold anything.
    runs: [*const u8; KEY_BLOCK / RUN],
    /// Bytes between the tokens of a run.
    pub stride: isize,
    /// The elements of a row, which are whole vectors. In `int8`, the scale follows them.
    pub len: usize,
}

impl Rows {
    #[inline(always)]
    pub fn row(&self, token: usize) -> *const u8 {
        self.runs[token / RUN].wrapping_offset(((token % RUN) as isize).wrapping_mul(self.stride))
    }

    /// The cache lines of a run.
    #[inline(always)]
    fn run_lines(&self) -> usize {
        (RUN * self.stride.unsigned_abs()).div_ceil(CACHE_LINE)
    }

    /// Collects the scales of the first `count` rows of `int8`, in whole runs.
    ///
    /// # Safety
    /// The block must have that many tokens, and `to` room for the scales of a whole block.
    #[inline(always)]
    pub unsafe fn copy_scales(&self, to: *mut f32, count: usize) {
        for first in (0..count).step_by(RUN) {
            let mut from = self.row(first).wrapping_add(self.len);
            for token in 0..RUN {
                // SAFETY: runs can be read in full.
                unsafe { *to.add(first).add(token) = from.cast::<f32>().read_unaligned() };
                from = from.wrapping_offset(self.stride);
            }
        }
    }
}

/// Up to [`KEY_BLOCK`] tokens of one KV head.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub keys: Rows,
    pub values: Rows,
    /// The number of tokens.
    pub len: usize,
}

/// Prefetches a block a few lines at a time, keys first, between the steps of other work.
pub(super) struct Prefetcher<'a> {
    block: &'a Block,
    /// The steps from one share to the next.
    pub interval: usize,
    /// The next run, counted through the keys and then the values.
    run: usize,
    /// The next line of the current run, and how many it has left.
    line: *const u8,
    lines_left: usize,
}

impl<'a> Prefetcher<'a> {
    /// The lines in a share. Many more would wait for each other, and hold up the arithmetic.
    const SHARE: usize = 12;
    const MIN_INTERVAL: usize = 4;

    /// Prepares to prefetch `block` during so many `steps`.
    #[inline(always)]
    pub fn new(block: &'a Block, steps: usize) -> Self {
        // A share ends with its run.
        let shares_of = |rows: &Rows| rows.run_lines().div_ceil(Self::SHARE);
        let shares = block.len.div_ceil(RUN) * (shares_of(&block.keys) + shares_of(&block.values));
        Self {
            block,
            interval: (steps / shares.max(1)).max(Self::MIN_INTERVAL),
            run: 0,
            line: std::ptr::null(),
            lines_left: 0,
        }
    }

    #[inline(always)]
    pub fn prefetch_share(&mut self) {
        if self.lines_left == 0 {
            let runs = self.block.len.div_ceil(RUN);
            let (rows, run) = match self.run.checked_sub(runs) {
                None => (&self.block.keys, self.run),
                Some(run) if run < runs => (&self.block.values, run),
                Some(_) => return,
            };
            self.line = rows.runs[run];
            self.lines_left = rows.run_lines();
            self.run += 1;
        }
        let lines = Self::SHARE.min(self.lines_left);
        for _ in 0..lines {
            prefetch_l2(self.line);
            self.line = self.line.wrapping_add(CACHE_LINE);
        }
        self.lines_left -= lines;
    }
}

/// The layout of the keys, or of the values, of one head: `[pages, page size, row]`.
pub(super) struct Pages {
    count: usize,
    size: usize,
    page_stride: isize,
    token_stride: isize,
    element_bytes: usize,
    scale_bytes: usize,
    /// The head dim.
    pub dim: usize,
    /// The head dim, padded to whole vectors.
    pub padded_dim: usize,
}

impl Pages {
    /// # Panics
    /// Unless `layout` has contiguous rows.
    pub fn new(layout: &Layout) -> Self {
        let element_bytes = layout.dtype.size();
        let row_len = layout.size_from_end(1);
        let is_contiguous = layout.stride_from_end(1) == element_bytes as isize;
        assert!(is_contiguous || row_len <= 1 || layout.count() == 0);
        let scale_bytes = match layout.dtype {
            DType::I8 => QuantizeRows::SCALE_BYTES,
            _ => 0,
        };
        let dim = row_len - scale_bytes;
        Self {
            count: layout.size_from_end(3),
            size: layout.size_from_end(2),
            page_stride: layout.stride_from_end(3),
            token_stride: layout.stride_from_end(2),
            element_bytes,
            scale_bytes,
            dim,
            padded_dim: dim.next_multiple_of(MAX_LANES),
        }
    }

    /// The bytes of a row, once it is padded.
    pub fn padded_row_bytes(&self) -> usize {
        self.padded_dim * self.element_bytes + self.scale_bytes
    }

    /// Whether pages are whole runs and rows are whole vectors, so that they can be read in place.
    pub fn is_regular(&self) -> bool {
        self.size.is_multiple_of(RUN) && self.dim == self.padded_dim
    }

    /// The rows of `tokens`, where they are. The pages must be regular.
    ///
    /// # Safety
    /// `table` must be the row of the page table of a sequence that has room for these tokens.
    pub unsafe fn locate(
        &self,
        head: *const u8,
        table: Matrix,
        tokens: Range<usize>,
    ) -> Result<Rows, EvalError> {
        let mut runs = [head; KEY_BLOCK / RUN];
        let used = tokens.len().div_ceil(RUN);
        for (run, token) in runs.iter_mut().zip(tokens.step_by(RUN)) {
            // SAFETY: the token is one of those that the caller vouches for.
            *run = unsafe { self.row(head, table, token)? };
        }
        let first = runs[0];
        runs[used..].fill(first);
        Ok(Rows {
            runs,
            stride: self.token_stride,
            len: self.dim,
        })
    }

    /// Copies the rows of `tokens` to `staging`, and pads them with zeros.
    ///
    /// # Safety
    /// As for [`Pages::locate`]. `head` must have this layout, and `staging` room for a block of
    /// padded rows.
    pub unsafe fn stage(
        &self,
        head: *const u8,
        table: Matrix,
        tokens: Range<usize>,
        staging: *mut u8,
    ) -> Result<Rows, EvalError> {
        let stride = self.padded_row_bytes();
        let bytes = self.dim * self.element_bytes;
        let padded_bytes = self.padded_dim * self.element_bytes;
        for (index, token) in tokens.enumerate() {
            // SAFETY: the row is in a page that exists, and the padded one within the block.
            unsafe {
                let from = self.row(head, table, token)?;
                let to = staging.add(index * stride);
                to.copy_from_nonoverlapping(from, bytes);
                to.add(bytes).write_bytes(0, padded_bytes - bytes);
                to.add(padded_bytes)
                    .copy_from_nonoverlapping(from.wrapping_add(bytes), self.scale_bytes);
            }
        }
        Ok(Rows {
            runs: std::array::from_fn(|run| staging.wrapping_add(run * RUN * stride).cast_const()),
            stride: stride as isize,
            len: self.padded_dim,
        })
    }

    /// Where the row of `token` is.
    ///
    /// # Safety
    /// The row `table` of the page table must have an entry for the token.
    #[inline(always)]
    unsafe fn row(
        &self,
        head: *const u8,
        table: Matrix,
        token: usize,
    ) -> Result<*const u8, EvalError> {
        // SAFETY: the caller vouches for the entry.
        let entry = unsafe { table.at::<i64>(0, token / self.size).read_unaligned() };
        let page = resolve_index(entry, self.count)? as isize;
        let within = (token % self.size) as isize;
        Ok(head.wrapping_offset(page * self.page_stride + within * self.token_stride))
    }
}
