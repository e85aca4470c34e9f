//! Combines several rows of `f32` into one, lane by lane: pooling, depthwise convolution and outer reductions.

use schwann_ir::EvalError;
use schwann_ir::ops::Reduction;

use crate::epilogue::{Divisions, Epilogue, Stage, with_stage};
use crate::reduce::{combine, specialize};
use crate::simd::{Isa, Simd, Vector, dispatch, prefetch_near};
use crate::space::{Axis, Pointers, Space};
use crate::{Context, Formula, Job, Kernel, Layout, Split, Work};

/// How the taps of a [`Stencil`] are combined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Taps {
    /// By a reduction.
    Reduced(Reduction),
    /// By a sum of their products with operand 2, which has the shape of the input.
    Weighted,
}

/// Makes the output `[points.., columns]` from the input `[points.., taps.., columns]`, both with contiguous rows.
/// The operands of the epilogue follow, in the shape of the output.
#[derive(Debug)]
pub struct Stencil {
    taps: Taps,
    epilogue: Divisions,
}

impl Stencil {
    /// A stencil that applies `epilogue` to its result.
    pub fn new(taps: Taps, epilogue: &Formula) -> Self {
        Self { taps, epilogue: Divisions::new(epilogue) }
    }
}

impl Kernel for Stencil {
    fn name(&self) -> String {
        match self.taps {
            Taps::Reduced(reduction) => self.epilogue.name_after(&format!("pool_{reduction}"), 0),
            Taps::Weighted => self.epilogue.name_after("depthwise_conv", 0),
        }
    }

    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        /// The most columns in a piece; longer rows are shared among chunks.
        const PIECE: usize = 1024;
        let last_input = if self.taps == Taps::Weighted { 2 } else { 1 };
        operands[0].assert_word_rows();
        operands[1..=last_input].iter().for_each(Layout::assert_f32_rows);
        let (output, x) = (&operands[0], &operands[1]);
        assert!(x.size_from_end(1) == output.size_from_end(1) && operands[last_input].shape == x.shape);

        let axis = output.rank() - 1;
        let points = Space::of(operands, 0..axis);
        let mut columns = Axis::of(operands, axis, |operand| operand > last_input);
        columns.strides[1..=last_input].fill(crate::F32);
        let tap = |axis: usize| {
            let mut tap = Axis::only(operands, 1, axis);
            tap.strides[last_input] = operands[last_input].strides[axis];
            tap
        };
        let taps = Space::new((axis..x.rank() - 1).map(tap));
        let outer = Space::new(taps.outer.clone());
        let lines = outer.offsets(1).into_iter().zip(outer.offsets(last_input)).map(Into::into).collect();
        let pieces = columns.len.div_ceil(PIECE);
        let cycles = (taps.len() + 2) * (2 + columns.len.min(PIECE) / 8);
        Box::new(StencilJob {
            how: self.taps,
            epilogue: self.epilogue.best_for(operands),
            isa: context.isa,
            chunks: Split::for_threads(points.len() * pieces, cycles, context.threads),
            flops: if last_input == 2 { 2 * x.count() as u64 } else { 0 },
            piece: PIECE,
            points,
            columns,
            lines,
            line: taps.inner,
        })
    }
}

struct StencilJob {
    how: Taps,
    epilogue: Epilogue,
    isa: Isa,
    points: Space,
    columns: Axis,
    piece: usize,
    /// For each line of evenly spaced taps, its offsets in the input and in the weights.
    lines: Vec<[isize; 2]>,
    line: Axis,
    /// Over the points of each piece in turn.
    chunks: Split,
    flops: u64,
}

impl Job for StencilJob {
    fn work(&self) -> Work {
        Work { chunks: self.chunks.parts, scratch: self.epilogue.tail.scratch(), flops: self.flops }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, scratch: *mut u8) -> Result<(), EvalError> {
        let (items, height) = (self.chunks.range(chunk), self.points.len());
        for piece in items.start / height..items.end.div_ceil(height) {
            let (column, first) = (piece * self.piece, piece * height);
            let columns = Axis { len: self.piece.min(self.columns.len - column), ..self.columns };
            let points = items.start.saturating_sub(first)..height.min(items.end - first);
            for (at, len) in self.points.runs(operands.advance(&columns.strides, column), points) {
                let rows = Axis { len, ..self.points.inner };
                // SAFETY: the block lies within the operands, and no other chunk has it.
                unsafe {
                    dispatch!(self.isa, |simd| match self.how {
                        Taps::Weighted => self.block(simd, Taps::Weighted, &at, &rows, columns.len),
                        Taps::Reduced(reduction) => {
                            specialize!(reduction, |how| self.block(simd, Taps::Reduced(how), &at, &rows, columns.len))
                        }
                    });
                    self.epilogue.tail.apply(self.isa, &at, [&rows, &columns], scratch)?;
                }
            }
        }
        Ok(())
    }
}

impl StencilJob {
    /// Takes several points at once, so that their sums overlap and share each weight.
    #[inline(always)]
    unsafe fn block<S: Simd>(&self, simd: S, how: Taps, at: &Pointers, rows: &Axis, columns: usize) {
        const POINTS: usize = 7;
        let shares_weights = how != Taps::Weighted || rows.strides[2] == 0;
        let together = if shares_weights { rows.len - rows.len % POINTS } else { 0 };
        // SAFETY: the points and columns are those of the block.
        unsafe {
            for row in (0..together).step_by(POINTS) {
                self.points::<S, POINTS>(simd, how, &at.advance(&rows.strides, row), rows, columns);
            }
            for row in together..rows.len {
                self.points::<S, 1>(simd, how, &at.advance(&rows.strides, row), rows, columns);
            }
        }
    }

    #[inline(always)]
    unsafe fn points<S: Simd, const N: usize>(&self, simd: S, how: Taps, at: &Pointers, rows: &Axis, columns: usize) {
        let whole = columns - columns % S::LANES;
        // SAFETY: each vector lies within the columns.
        unsafe {
            for column in (0..whole).step_by(S::LANES) {
                self.vectors::<S, N>(simd, how, &at.advance(&self.columns.strides, column), rows, S::LANES);
            }
            if whole < columns {
                self.vectors::<S, N>(simd, how, &at.advance(&self.columns.strides, whole), rows, columns - whole);
            }
        }
    }

    #[inline(always)]
    unsafe fn vectors<S: Simd, const N: usize>(&self, simd: S, how: Taps, at: &Pointers, rows: &Axis, lanes: usize) {
        /// Taps are combined in blocks of this many, since one long sum of floats would drift.
        const BLOCK: usize = 256;
        /// In points.
        const LOOKAHEAD: isize = 14;
        let reduction = if let Taps::Reduced(reduction) = how { reduction } else { Reduction::Sum };
        let identities = [simd.splat(reduction.identity() as f32); N];
        let (mut totals, mut earlier, mut taken) = (identities, identities, 0);
        if let (2.., Some(&[last_line, _])) = (N, self.lines.last()) {
            // Only the last line of taps is new to the cache.
            for point in LOOKAHEAD..LOOKAHEAD + N as isize {
                let x = at.0[1].wrapping_offset(last_line + point * rows.strides[1]);
                prefetch_near(x);
                prefetch_near(x.wrapping_offset(self.line.strides[1]));
                prefetch_near(at.0[0].wrapping_offset(point * rows.strides[0]));
            }
        }
        // SAFETY: each access is `lanes` floats at one of the `N` points, moved by the offset of a tap.
        unsafe {
            for &[x_offset, weight_offset] in &self.lines {
                for tap in 0..self.line.len as isize {
                    let x = at.f32(1).wrapping_byte_offset(x_offset + tap * self.line.strides[1]);
                    let weights = at.f32(2).wrapping_byte_offset(weight_offset + tap * self.line.strides[2]);
                    for (point, total) in (0..).zip(&mut totals) {
                        let x = simd.load_upto(x.byte_offset(point * rows.strides[1]), lanes);
                        *total = match how {
                            Taps::Reduced(_) => combine(reduction, *total, x),
                            Taps::Weighted => x.mul_add(simd.load_upto(weights, lanes), *total),
                        };
                    }
                    taken += 1;
                    if how != Taps::Weighted && taken % BLOCK == 0 {
                        for (earlier, total) in earlier.iter_mut().zip(std::mem::replace(&mut totals, identities)) {
                            *earlier = combine(reduction, *earlier, total);
                        }
                    }
                }
            }
            if how != Taps::Weighted {
                for (total, earlier) in totals.iter_mut().zip(earlier) {
                    *total = combine(reduction, earlier, *total);
                }
            }
            macro_rules! for_each_total {
                ($operand:expr, row: |$total:ident, $at:ident| $body:expr) => {
                    for_each_total!($operand, |$total, $at, _lanes| $body)
                };
                ($operand:expr, |$total:ident, $at:ident, $lanes:ident| $body:expr) => {
                    for (point, $total) in (0..).zip(&mut totals) {
                        let ($at, $lanes) = (at.f32($operand).byte_offset(point * rows.strides[$operand]), lanes);
                        $body;
                    }
                };
            }
            for &stage in &self.epilogue.stages {
                with_stage!(simd, stage, for_each_total);
            }
            for (point, total) in (0..).zip(totals) {
                simd.store_upto(at.f32(0).byte_offset(point * rows.strides[0]), lanes, total);
            }
        }
    }
}
