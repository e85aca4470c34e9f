//! Pooling, depthwise convolution and reductions over outer axes, in `f32`.
//!
//! All three are stencils with the channels innermost: each output *point* combines several input
//! rows, its *taps*, lane by lane.

use std::iter::zip;

use schwann_ir::EvalError;
use schwann_ir::ops::Reduction;
use schwann_runtime::topology::l2_cache_bytes;

use crate::epilogue::{Epilogue, EpilogueSplits, PostOp, apply_post_op};
use crate::loop_nest::{Axis, Pointers, Space};
use crate::reduce::{combine, specialize};
use crate::simd::{Isa, Simd, Vector, dispatch, prefetch_l1};
use crate::{Context, FusedExpression, Job, Kernel, Layout, Split, Work};

const OUTPUT: usize = 0;
const INPUT: usize = 1;
const WEIGHTS: usize = 2;

/// The most columns in a piece; longer rows are shared among chunks.
const PIECE: usize = 1024;

/// How the taps of a [`Stencil`] are combined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Taps {
    /// By a reduction, as in pooling.
    Reduced(Reduction),
    /// By a sum of their products with operand 2, which has the shape of the input, as in a
    /// depthwise convolution.
    Weighted,
}

/// Makes the output `[points.., columns]` from the input `[points.., taps.., columns]`, both with
/// contiguous rows. The operands of the epilogue follow, in the shape of the output.
#[derive(Debug)]
pub struct Stencil {
    taps: Taps,
    epilogue: EpilogueSplits,
}

impl Stencil {
    /// A stencil that applies `epilogue` to its result.
    pub fn new(taps: Taps, epilogue: &FusedExpression) -> Self {
        Self {
            taps,
            epilogue: EpilogueSplits::new(epilogue),
        }
    }
}

impl Kernel for Stencil {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let is_weighted = self.taps == Taps::Weighted;
        let last_input = if is_weighted { WEIGHTS } else { INPUT };
        let output = &operands[OUTPUT];
        let x = &operands[INPUT];
        output.assert_word_rows();
        x.assert_f32_rows();
        operands[last_input].assert_f32_rows();
        assert_eq!(x.size_from_end(1), output.size_from_end(1));
        assert_eq!(operands[last_input].shape, x.shape);

        let column_axis = output.rank() - 1;
        let points = Space::of(operands, 0..column_axis);
        let mut columns = Axis::of(operands, column_axis, |operand| operand > last_input);
        columns.strides[INPUT..=last_input].fill(crate::F32);
        let tap_axis = |axis: usize| {
            let mut tap = Axis::only(operands, INPUT, axis);
            tap.strides[last_input] = operands[last_input].strides[axis];
            tap
        };
        let taps = Space::new((column_axis..x.rank() - 1).map(tap_axis));
        let outer_taps = Space::new(taps.outer.clone());
        let lines = zip(outer_taps.offsets(INPUT), outer_taps.offsets(last_input))
            .map(|(input, weights)| TapLine { input, weights })
            .collect();
        let pieces = columns.len.div_ceil(PIECE);
        let cycles = (taps.len() + 2) * (2 + columns.len.min(PIECE) / 8);
        let input_bytes: usize = zip(&x.shape, &x.strides)
            .map(|(len, stride)| len.saturating_sub(1) * stride.unsigned_abs())
            .sum();
        let stride = [1, 2].into_iter().find(|&stride| {
            points.inner.strides[INPUT] == stride as isize * taps.inner.strides[INPUT]
        });
        Box::new(StencilJob {
            method: match (self.taps, stride) {
                (Taps::Reduced(reduction), _) => Method::Pool(reduction),
                (Taps::Weighted, Some(stride)) => Method::Sliding {
                    taps: taps.inner.len,
                    stride,
                },
                (Taps::Weighted, None) => Method::Depthwise,
            },
            prefetches: input_bytes > l2_cache_bytes(),
            epilogue: self.epilogue.best_for(operands),
            isa: context.isa,
            chunks: Split::for_threads(points.len() * pieces, cycles, context.threads),
            flops: if is_weighted { 2 * x.count() as u64 } else { 0 },
            points,
            columns,
            lines,
            line: taps.inner,
        })
    }
}

/// The inner loop that combines the taps.
#[derive(Clone, Copy)]
enum Method {
    Pool(Reduction),
    Depthwise,
    /// A depthwise convolution whose lines have `taps` taps, and whose points lie `stride` taps
    /// apart. Neighbouring points then share their loads.
    Sliding {
        taps: usize,
        stride: usize,
    },
}

/// Where a line of evenly spaced taps starts, in bytes. A 3x3 window has three lines.
#[derive(Clone, Copy)]
struct TapLine {
    input: isize,
    weights: isize,
}

struct StencilJob {
    method: Method,
    /// Whether the input is too large for L2. Otherwise prefetches only cost time.
    prefetches: bool,
    epilogue: Epilogue,
    isa: Isa,
    points: Space,
    columns: Axis,
    lines: Vec<TapLine>,
    /// The taps within a line.
    line: Axis,
    /// Over the points of each piece in turn.
    chunks: Split,
    flops: u64,
}

impl Job for StencilJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: self.epilogue.tail.scratch(),
            flops: self.flops,
        }
    }

    unsafe fn run(
        &self,
        chunk: usize,
        operands: &Pointers,
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let items = self.chunks.range(chunk);
        let height = self.points.len();
        for piece in items.start / height..items.end.div_ceil(height) {
            let column = piece * PIECE;
            let first = piece * height;
            let columns = Axis {
                len: PIECE.min(self.columns.len - column),
                ..self.columns
            };
            let points = items.start.saturating_sub(first)..height.min(items.end - first);
            for (at, len) in self
                .points
                .runs(operands.advance(&columns.strides, column), points)
            {
                let rows = Axis {
                    len,
                    ..self.points.inner
                };
                // SAFETY: the block lies within the operands, and no other chunk has it.
                unsafe {
                    self.run_block(&at, &rows, columns.len);
                    self.epilogue
                        .tail
                        .apply(self.isa, &at, &rows, &columns, scratch)?;
                }
            }
        }
        Ok(())
    }
}

/// One vector of columns at each of several neighbouring points.
#[derive(Clone, Copy)]
struct Tile<'a> {
    /// The first point.
    at: &'a Pointers,
    /// The strides from point to point.
    points: &'a Axis,
    column: usize,
    lanes: usize,
}

impl Tile<'_> {
    /// The tile's columns of `operand`, `offset` bytes from the first point.
    #[inline(always)]
    fn address(self, operand: usize, offset: isize) -> *mut f32 {
        let first = self.at.f32(operand).wrapping_add(self.column);
        first.wrapping_byte_offset(offset)
    }
}

// For each unsafe method, the points and columns that it is given must lie within the operands.
impl StencilJob {
    /// Computes `columns` columns at each of `points`, with code that is specialized for the
    /// method.
    unsafe fn run_block(&self, at: &Pointers, points: &Axis, columns: usize) {
        // SAFETY: the caller vouches for the block.
        unsafe {
            macro_rules! with {
                ($method:expr) => {
                    dispatch!(self.isa, |simd| self
                        .block(simd, $method, at, points, columns))
                };
            }
            match self.method {
                Method::Sliding { taps: 3, stride: 1 } => {
                    with!(Method::Sliding { taps: 3, stride: 1 })
                }
                Method::Sliding { taps: 3, stride: 2 } => {
                    with!(Method::Sliding { taps: 3, stride: 2 })
                }
                Method::Sliding { taps: 5, stride: 1 } => {
                    with!(Method::Sliding { taps: 5, stride: 1 })
                }
                Method::Sliding { taps: 7, stride: 1 } => {
                    with!(Method::Sliding { taps: 7, stride: 1 })
                }
                Method::Sliding { .. } | Method::Depthwise => with!(Method::Depthwise),
                Method::Pool(reduction) => dispatch!(self.isa, |simd| {
                    specialize!(reduction, |how| {
                        self.block(simd, Method::Pool(how), at, points, columns)
                    })
                }),
            }
        }
    }

    /// Takes several points at once, so that their sums overlap in the pipeline and share each
    /// weight. `method` should be a constant.
    #[inline(always)]
    unsafe fn block<S: Simd>(
        &self,
        simd: S,
        method: Method,
        at: &Pointers,
        points: &Axis,
        columns: usize,
    ) {
        const GROUP: usize = 7;
        let shares_weights = matches!(method, Method::Pool(_)) || points.strides[WEIGHTS] == 0;
        // SAFETY: the points and columns are those of the block.
        unsafe {
            if points.len < GROUP || !shares_weights {
                for point in 0..points.len {
                    let at = at.advance(&points.strides, point);
                    self.group::<S, 1>(simd, method, &at, points, columns);
                }
                return;
            }
            // The last group overlaps the one before, which costs less than taking its points
            // singly.
            let last = points.len - GROUP;
            for point in (0..points.len).step_by(GROUP) {
                let at = at.advance(&points.strides, point.min(last));
                self.group::<S, GROUP>(simd, method, &at, points, columns);
            }
        }
    }

    /// Computes `columns` columns at each of the `N` points from `at` on.
    #[inline(always)]
    unsafe fn group<S: Simd, const N: usize>(
        &self,
        simd: S,
        method: Method,
        at: &Pointers,
        points: &Axis,
        columns: usize,
    ) {
        let whole = columns - columns % S::LANES;
        let full = Tile {
            at,
            points,
            column: 0,
            lanes: S::LANES,
        };
        // SAFETY: each vector lies within the columns.
        unsafe {
            for column in (0..whole).step_by(S::LANES) {
                self.tile::<S, N>(simd, method, Tile { column, ..full });
            }
            if whole < columns {
                let partial = Tile {
                    column: whole,
                    lanes: columns - whole,
                    ..full
                };
                self.tile::<S, N>(simd, method, partial);
            }
        }
    }

    /// Computes a tile of `N` points in registers.
    #[inline(always)]
    unsafe fn tile<S: Simd, const N: usize>(&self, simd: S, method: Method, tile: Tile) {
        if N > 1 && self.prefetches {
            self.prefetch::<N>(method, tile);
        }
        let reduction = match method {
            Method::Pool(reduction) => reduction,
            Method::Depthwise | Method::Sliding { .. } => Reduction::Sum,
        };
        let totals = &mut [simd.splat(reduction.identity() as f32); N];
        // SAFETY: the caller vouches for the tile.
        unsafe {
            match method {
                Method::Pool(_) => self.pool(simd, reduction, tile, totals),
                Method::Depthwise => self.depthwise(simd, tile, totals),
                Method::Sliding { taps, stride } => self.sliding(simd, taps, stride, tile, totals),
            }
            self.store(simd, tile, totals);
        }
    }

    /// Prefetches the input and the output of a later tile.
    #[inline(always)]
    fn prefetch<const N: usize>(&self, method: Method, tile: Tile) {
        const POINTS_AHEAD: isize = 14;
        // Only the last line of taps is new to the cache.
        let Some(last_line) = self.lines.last() else {
            return;
        };
        for point in POINTS_AHEAD..POINTS_AHEAD + N as isize {
            let input = last_line.input + point * tile.points.strides[INPUT];
            prefetch_l1(tile.address(INPUT, input).cast());
            if !matches!(method, Method::Sliding { stride: 1, .. }) {
                prefetch_l1(tile.address(INPUT, input + self.line.strides[INPUT]).cast());
            }
            prefetch_l1(
                tile.address(OUTPUT, point * tile.points.strides[OUTPUT])
                    .cast(),
            );
        }
    }

    /// Reduces the taps of each point into its total. `reduction` should be a constant.
    #[inline(always)]
    unsafe fn pool<S: Simd, const N: usize>(
        &self,
        simd: S,
        reduction: Reduction,
        tile: Tile,
        totals: &mut [S::F32; N],
    ) {
        /// Taps are combined in blocks of this many, since one long sum of floats would drift.
        const BLOCK: usize = 256;
        let identities = [simd.splat(reduction.identity() as f32); N];
        let mut earlier_blocks = identities;
        let mut taps_done = 0;
        let tap_stride = self.line.strides[INPUT];
        for line in &self.lines {
            let input = tile.address(INPUT, line.input);
            for tap in 0..self.line.len as isize {
                for (point, total) in (0..).zip(&mut *totals) {
                    let offset = tap * tap_stride + point * tile.points.strides[INPUT];
                    // SAFETY: that is a tap of a point of the tile.
                    let x = unsafe { simd.load_upto(input.byte_offset(offset), tile.lanes) };
                    *total = combine(reduction, *total, x);
                }
                taps_done += 1;
                if taps_done % BLOCK == 0 {
                    let block = std::mem::replace(totals, identities);
                    for (earlier, total) in earlier_blocks.iter_mut().zip(block) {
                        *earlier = combine(reduction, *earlier, total);
                    }
                }
            }
        }
        for (total, earlier) in totals.iter_mut().zip(earlier_blocks) {
            *total = combine(reduction, earlier, *total);
        }
    }

    /// Adds the taps of each point times their weights to its total, for any window and stride.
    #[inline(always)]
    unsafe fn depthwise<S: Simd, const N: usize>(
        &self,
        simd: S,
        tile: Tile,
        totals: &mut [S::F32; N],
    ) {
        let tap_stride = self.line.strides[INPUT];
        let weight_stride = self.line.strides[WEIGHTS];
        for line in &self.lines {
            let input = tile.address(INPUT, line.input);
            let weights = tile.address(WEIGHTS, line.weights);
            for tap in 0..self.line.len as isize {
                for (point, total) in (0..).zip(&mut *totals) {
                    let offset = tap * tap_stride + point * tile.points.strides[INPUT];
                    // SAFETY: that is a tap of a point of the tile, and its weight.
                    unsafe {
                        let x = simd.load_upto(input.byte_offset(offset), tile.lanes);
                        let weight = weights.byte_offset(tap * weight_stride);
                        *total = x.mul_add(simd.load_upto(weight, tile.lanes), *total);
                    }
                }
            }
        }
    }

    /// The sums of [`Self::depthwise`], in the same order, with a line of weights held in
    /// registers. `taps` and `stride` should be constants.
    #[inline(always)]
    unsafe fn sliding<S: Simd, const N: usize>(
        &self,
        simd: S,
        taps: usize,
        stride: usize,
        tile: Tile,
        totals: &mut [S::F32; N],
    ) {
        const MAX_TAPS: usize = 7;
        let tap_stride = self.line.strides[INPUT];
        let weight_stride = self.line.strides[WEIGHTS];
        for line in &self.lines {
            let input = tile.address(INPUT, line.input);
            let weights = tile.address(WEIGHTS, line.weights);
            let mut held = [simd.splat(0.0); MAX_TAPS];
            // SAFETY: these are the taps of the points of the tile, and their weights.
            unsafe {
                for (tap, weight) in (0..).zip(&mut held[..taps]) {
                    *weight = simd.load_upto(weights.byte_offset(tap * weight_stride), tile.lanes);
                }
                for (point, total) in totals.iter_mut().enumerate() {
                    // The compiler sees that the taps of neighbours coincide, and loads each once.
                    for (tap, &weight) in (point * stride..).zip(&held[..taps]) {
                        let x = input.byte_offset(tap as isize * tap_stride);
                        *total = simd.load_upto(x, tile.lanes).mul_add(weight, *total);
                    }
                }
            }
        }
    }

    /// Applies the post-ops to the totals of a tile, and writes them to the output.
    #[inline(always)]
    unsafe fn store<S: Simd, const N: usize>(&self, simd: S, tile: Tile, totals: &mut [S::F32; N]) {
        let strides = &tile.points.strides;
        /// Visits each total, in the two forms that [`apply_post_op`] asks for.
        macro_rules! for_each_total {
            ($operand:expr, row: |$total:ident, $at:ident| $body:expr) => {
                for (point, $total) in (0..).zip(&mut *totals) {
                    let $at = tile.at.f32($operand).byte_offset(point * strides[$operand]);
                    $body;
                }
            };
            ($operand:expr, |$total:ident, $at:ident, $lanes:ident| $body:expr) => {
                for (point, $total) in (0..).zip(&mut *totals) {
                    let $at = tile.address($operand, point * strides[$operand]);
                    let $lanes = tile.lanes;
                    $body;
                }
            };
        }
        // SAFETY: each access is to the lanes of the tile at one of its points.
        unsafe {
            for &post_op in &self.epilogue.post_ops {
                apply_post_op!(simd, post_op, for_each_total);
            }
            for_each_total!(OUTPUT, |total, at, lanes| simd
                .store_upto(at, lanes, *total));
        }
    }
}
