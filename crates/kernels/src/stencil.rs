//! Combines several rows of `f32` into one, lane by lane: pooling, depthwise convolution and outer reductions.

use std::sync::Arc;

use schwann_ir::EvalError;
use schwann_ir::ops::Reduction;

use crate::reduce::{combine, specialize};
use crate::simd::{Isa, Simd, Vector, dispatch};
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
    /// How taps are combined.
    pub taps: Taps,
    /// Applied to the result.
    pub epilogue: Arc<Formula>,
}

impl Kernel for Stencil {
    fn name(&self) -> String {
        match self.taps {
            Taps::Reduced(reduction) => self.epilogue.name_after(&format!("pool_{reduction}")),
            Taps::Weighted => self.epilogue.name_after("depthwise_conv"),
        }
    }

    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        /// The most columns in a piece; longer rows are shared among chunks.
        const PIECE: usize = 1024;
        let last_input = if self.taps == Taps::Weighted { 2 } else { 1 };
        operands[..=last_input].iter().for_each(Layout::assert_f32_rows);
        self.epilogue.assert_fits(operands);
        let (output, x) = (&operands[0], &operands[1]);
        assert!(x.size_from_end(1) == output.size_from_end(1) && operands[last_input].shape == x.shape);

        let axis = output.rank() - 1;
        let points = Space::of(operands, 0..axis);
        let mut columns = Axis::of(operands, axis, |operand| operand > last_input);
        columns.strides[1..=last_input].fill(crate::F32);
        let offsets =
            |input| Space::new((axis..x.rank() - 1).map(|tap| Axis::only(operands, input, tap))).offsets(input);
        let taps: Vec<[isize; 2]> = offsets(1).into_iter().zip(offsets(last_input)).map(Into::into).collect();
        let pieces = columns.len.div_ceil(PIECE);
        let cycles = (taps.len() + 2) * (2 + columns.len.min(PIECE) / 8);
        Box::new(StencilJob {
            how: self.taps,
            epilogue: self.epilogue.clone(),
            isa: context.isa,
            chunks: Split::for_threads(points.len() * pieces, cycles, context.threads),
            flops: if last_input == 2 { 2 * x.count() as u64 } else { 0 },
            piece: PIECE,
            points,
            columns,
            taps,
        })
    }
}

struct StencilJob {
    how: Taps,
    epilogue: Arc<Formula>,
    isa: Isa,
    points: Space,
    columns: Axis,
    piece: usize,
    /// For each tap, its offsets in the input and in the weights.
    taps: Vec<[isize; 2]>,
    /// Over the points of each piece in turn.
    chunks: Split,
    flops: u64,
}

impl Job for StencilJob {
    fn work(&self) -> Work {
        Work { chunks: self.chunks.parts, scratch: self.epilogue.scratch(), flops: self.flops }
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
                    self.epilogue.apply(self.isa, &at, [&rows, &columns], scratch)?;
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
        let identity = if let Taps::Reduced(reduction) = how { reduction.identity() as f32 } else { 0.0 };
        let mut totals = [simd.splat(identity); N];
        // SAFETY: each access is `lanes` floats at one of the `N` points, moved by the offset of a tap.
        unsafe {
            for &[x_offset, weight_offset] in &self.taps {
                for (point, total) in (0..).zip(&mut totals) {
                    let x = simd.load_upto(at.f32(1).byte_offset(x_offset + point * rows.strides[1]), lanes);
                    *total = match how {
                        Taps::Reduced(reduction) => combine(reduction, *total, x),
                        Taps::Weighted => {
                            x.mul_add(simd.load_upto(at.f32(2).byte_offset(weight_offset), lanes), *total)
                        }
                    };
                }
            }
            for (point, total) in (0..).zip(totals) {
                simd.store_upto(at.f32(0).byte_offset(point * rows.strides[0]), lanes, total);
            }
        }
    }
}
