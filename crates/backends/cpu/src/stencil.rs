//! Combines several rows of `f32` into one, lane by lane: pooling, depthwise convolution and outer
//! reductions.

use schwann_ir::EvalError;
use schwann_ir::ops::Reduction;

use crate::epilogue::{Divisions, Epilogue, Stage, with_stage};
use crate::reduce::{combine, specialize};
use crate::simd::{Isa, Simd, Vector, dispatch, prefetch_near, second_cache_bytes};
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

/// Makes the output `[points.., columns]` from the input `[points.., taps.., columns]`, both with
/// contiguous rows. The operands of the epilogue follow, in the shape of the output.
#[derive(Debug)]
pub struct Stencil {
    taps: Taps,
    epilogue: Divisions,
}

impl Stencil {
    /// A stencil that applies `epilogue` to its result.
    pub fn new(taps: Taps, epilogue: &Formula) -> Self {
        Self {
            taps,
            epilogue: Divisions::new(epilogue),
        }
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
        operands[1..=last_input]
            .iter()
            .for_each(Layout::assert_f32_rows);
        let output = &operands[0];
        let x = &operands[1];
        assert!(
            x.size_from_end(1) == output.size_from_end(1) && operands[last_input].shape == x.shape
        );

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
        let lines = outer
            .offsets(1)
            .into_iter()
            .zip(outer.offsets(last_input))
            .map(Into::into)
            .collect();
        let pieces = columns.len.div_ceil(PIECE);
        let cycles = (taps.len() + 2) * (2 + columns.len.min(PIECE) / 8);
        let span: usize = x
            .shape
            .iter()
            .zip(&x.strides)
            .map(|(len, stride)| len.saturating_sub(1) * stride.unsigned_abs())
            .sum();
        let step = [1, 2]
            .into_iter()
            .find(|&step| points.inner.strides[1] == step as isize * taps.inner.strides[1]);
        Box::new(StencilJob {
            walk: match (self.taps, step) {
                (Taps::Reduced(reduction), _) => Walk::Reduced(reduction),
                (Taps::Weighted, Some(step)) => Walk::Sliding {
                    taps: taps.inner.len,
                    step,
                },
                (Taps::Weighted, None) => Walk::Weighted,
            },
            fetches: span > second_cache_bytes(),
            epilogue: self.epilogue.best_for(operands),
            isa: context.isa,
            chunks: Split::for_threads(points.len() * pieces, cycles, context.threads),
            flops: if last_input == 2 {
                2 * x.count() as u64
            } else {
                0
            },
            piece: PIECE,
            points,
            columns,
            lines,
            line: taps.inner,
        })
    }
}

/// How a line of taps is gone through.
#[derive(Clone, Copy)]
enum Walk {
    Reduced(Reduction),
    Weighted,
    /// Likewise, where a line has so many `taps` and points lie a `step` of them apart. Neighbours
    /// then share what is loaded.
    Sliding {
        taps: usize,
        step: usize,
    },
}

struct StencilJob {
    walk: Walk,
    /// Whether the input is too large to be in the cache. Otherwise prefetches only cost time.
    fetches: bool,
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
            let column = piece * self.piece;
            let first = piece * height;
            let columns = Axis {
                len: self.piece.min(self.columns.len - column),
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
                    macro_rules! by {
                        ($walk:expr) => {
                            dispatch!(self.isa, |simd| self.block(
                                simd,
                                $walk,
                                &at,
                                &rows,
                                columns.len
                            ))
                        };
                    }
                    match self.walk {
                        Walk::Sliding { taps: 3, step: 1 } => {
                            by!(Walk::Sliding { taps: 3, step: 1 })
                        }
                        Walk::Sliding { taps: 3, step: 2 } => {
                            by!(Walk::Sliding { taps: 3, step: 2 })
                        }
                        Walk::Sliding { taps: 5, step: 1 } => {
                            by!(Walk::Sliding { taps: 5, step: 1 })
                        }
                        Walk::Sliding { taps: 7, step: 1 } => {
                            by!(Walk::Sliding { taps: 7, step: 1 })
                        }
                        Walk::Sliding { .. } | Walk::Weighted => by!(Walk::Weighted),
                        Walk::Reduced(reduction) => {
                            dispatch!(self.isa, |simd| specialize!(reduction, |how| {
                                self.block(simd, Walk::Reduced(how), &at, &rows, columns.len)
                            }))
                        }
                    }
                    self.epilogue
                        .tail
                        .apply(self.isa, &at, [&rows, &columns], scratch)?;
                }
            }
        }
        Ok(())
    }
}

impl StencilJob {
    /// Takes several points at once, so that their sums overlap and share each weight. `how` should
    /// be a constant.
    #[inline(always)]
    unsafe fn block<S: Simd>(
        &self,
        simd: S,
        how: Walk,
        at: &Pointers,
        rows: &Axis,
        columns: usize,
    ) {
        const POINTS: usize = 7;
        let shares_weights = matches!(how, Walk::Reduced(_)) || rows.strides[2] == 0;
        // SAFETY: the points and columns are those of the block.
        unsafe {
            let Some(last) = rows.len.checked_sub(POINTS).filter(|_| shares_weights) else {
                for row in 0..rows.len {
                    self.points::<S, 1>(simd, how, &at.advance(&rows.strides, row), rows, columns);
                }
                return;
            };
            // The last group overlaps the one before, which costs less than taking its points
            // singly.
            for row in (0..rows.len).step_by(POINTS) {
                self.points::<S, POINTS>(
                    simd,
                    how,
                    &at.advance(&rows.strides, row.min(last)),
                    rows,
                    columns,
                );
            }
        }
    }

    #[inline(always)]
    unsafe fn points<S: Simd, const N: usize>(
        &self,
        simd: S,
        how: Walk,
        at: &Pointers,
        rows: &Axis,
        columns: usize,
    ) {
        let whole = columns - columns % S::LANES;
        // SAFETY: each vector lies within the columns.
        unsafe {
            for column in (0..whole).step_by(S::LANES) {
                self.vectors::<S, N>(simd, how, at, rows, [column, S::LANES]);
            }
            if whole < columns {
                self.vectors::<S, N>(simd, how, at, rows, [whole, columns - whole]);
            }
        }
    }

    /// So many `lanes` from `column`, at each of `N` points.
    #[inline(always)]
    unsafe fn vectors<S: Simd, const N: usize>(
        &self,
        simd: S,
        how: Walk,
        at: &Pointers,
        rows: &Axis,
        [column, lanes]: [usize; 2],
    ) {
        /// Taps are combined in blocks of this many, since one long sum of floats would drift.
        const BLOCK: usize = 256;
        /// In points.
        const LOOKAHEAD: isize = 14;
        let reduction = if let Walk::Reduced(reduction) = how {
            reduction
        } else {
            Reduction::Sum
        };
        let identities = [simd.splat(reduction.identity() as f32); N];
        let mut totals = identities;
        let mut earlier = identities;
        let mut taken = 0;
        let start = |operand: usize, offset: isize| {
            at.f32(operand)
                .wrapping_add(column)
                .wrapping_byte_offset(offset)
        };
        let [_, to_next_tap, to_next_weight, ..] = self.line.strides;
        if let (true, Some(&[last_line, _])) = (N > 1 && self.fetches, self.lines.last()) {
            // Only the last line of taps is new to the cache.
            for point in LOOKAHEAD..LOOKAHEAD + N as isize {
                let x = last_line + point * rows.strides[1];
                prefetch_near(start(1, x).cast());
                if !matches!(how, Walk::Sliding { step: 1, .. }) {
                    prefetch_near(start(1, x + to_next_tap).cast());
                }
                prefetch_near(start(0, point * rows.strides[0]).cast());
            }
        }
        // SAFETY: each access is `lanes` floats at one of the `N` points, moved by the offset of a
        // tap.
        unsafe {
            for &[x_offset, weight_offset] in &self.lines {
                let x = start(1, x_offset);
                let weights = start(2, weight_offset);
                if let Walk::Sliding { taps, step } = how {
                    slide(
                        simd,
                        &mut totals,
                        [(x, to_next_tap), (weights, to_next_weight)],
                        [taps, step, lanes],
                    );
                    continue;
                }
                for tap in 0..self.line.len as isize {
                    for (point, total) in (0..).zip(&mut totals) {
                        let x = simd.load_upto(
                            x.byte_offset(tap * to_next_tap + point * rows.strides[1]),
                            lanes,
                        );
                        *total = match how {
                            Walk::Reduced(_) => combine(reduction, *total, x),
                            _ => x.mul_add(
                                simd.load_upto(weights.byte_offset(tap * to_next_weight), lanes),
                                *total,
                            ),
                        };
                    }
                    taken += 1;
                    if matches!(how, Walk::Reduced(_)) && taken % BLOCK == 0 {
                        for (earlier, total) in earlier
                            .iter_mut()
                            .zip(std::mem::replace(&mut totals, identities))
                        {
                            *earlier = combine(reduction, *earlier, total);
                        }
                    }
                }
            }
            if let Walk::Reduced(_) = how {
                for (total, earlier) in totals.iter_mut().zip(earlier) {
                    *total = combine(reduction, earlier, *total);
                }
            }
            macro_rules! for_each_total {
                ($operand:expr, row: |$total:ident, $at:ident| $body:expr) => {
                    for (point, $total) in (0..).zip(&mut totals) {
                        let $at = at.f32($operand).byte_offset(point * rows.strides[$operand]);
                        $body;
                    }
                };
                ($operand:expr, |$total:ident, $at:ident, $lanes:ident| $body:expr) => {
                    for (point, $total) in (0..).zip(&mut totals) {
                        let ($at, $lanes) =
                            (start($operand, point * rows.strides[$operand]), lanes);
                        $body;
                    }
                };
            }
            for &stage in &self.epilogue.stages {
                with_stage!(simd, stage, for_each_total);
            }
            for_each_total!(0, |total, at, lanes| simd.store_upto(at, lanes, *total));
        }
    }
}

/// Adds a line of [`Walk::Sliding`] to the `totals`, each in the order of its taps. The input and
/// the weights come with the bytes between their taps. `taps` and `step` should be constants.
///
/// # Safety
/// Each tap of each point must have so many `lanes`.
#[inline(always)]
unsafe fn slide<S: Simd, const N: usize>(
    simd: S,
    totals: &mut [S::F32; N],
    [(x, to_next_tap), (weights, to_next_weight)]: [(*mut f32, isize); 2],
    [taps, step, lanes]: [usize; 3],
) {
    const MAX_TAPS: usize = 7;
    let mut held = [simd.splat(0.0); MAX_TAPS];
    // SAFETY: these are the taps of the points.
    unsafe {
        for (tap, weight) in (0..).zip(&mut held[..taps]) {
            *weight = simd.load_upto(weights.byte_offset(tap * to_next_weight), lanes);
        }
        for (point, total) in totals.iter_mut().enumerate() {
            // The compiler sees that the taps of neighbours coincide, and loads each once.
            for (tap, &weight) in (point * step..).zip(&held[..taps]) {
                *total = simd
                    .load_upto(x.byte_offset(tap as isize * to_next_tap), lanes)
                    .mul_add(weight, *total);
            }
        }
    }
}
