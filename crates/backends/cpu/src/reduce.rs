//! Reductions of `f32` along contiguous rows. Reductions across rows are a
//! [`Stencil`](crate::Stencil).

use schwann_ir::ops::Reduction;
use schwann_ir::{DType, EvalError};

use crate::loop_nest::{Axis, Pointers, Space};
use crate::simd::{Isa, MAX_LANES, Simd, Vector, dispatch};
use crate::{Context, Job, Kernel, Layout, Split, Work};

/// Reduces the axes that the input, operand 1, has beyond those of the output. Its rows must be
/// contiguous.
#[derive(Debug)]
pub struct Reduce(pub Reduction);

impl Kernel for Reduce {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let [output, x] = operands else {
            panic!("a reduction has two operands")
        };
        x.assert_f32_rows();
        assert!(output.dtype == DType::F32 && x.rank() > output.rank());
        let results = Space::of(operands, 0..output.rank());
        let rows =
            Space::new((output.rank()..x.rank() - 1).map(|axis| Axis::only(operands, 1, axis)));
        let len = x.size_from_end(1);
        let chunks = Split::for_threads(
            results.len(),
            30 + rows.len() * (4 + len / 8),
            context.threads,
        );
        Box::new(ReduceJob {
            reduction: self.0,
            isa: context.isa,
            results,
            rows,
            len,
            chunks,
        })
    }
}

struct ReduceJob {
    reduction: Reduction,
    isa: Isa,
    results: Space,
    /// The rows that go into one result.
    rows: Space,
    len: usize,
    chunks: Split,
}

/// Adds `x` to `total` by `reduction`, which should be a constant, so that the choice compiles
/// away.
#[inline(always)]
pub(crate) fn combine<V: Vector>(reduction: Reduction, total: V, x: V) -> V {
    match reduction {
        Reduction::Sum => total + x,
        Reduction::Product => total * x,
        Reduction::Max => total.at_least(x).or_nan_of(x),
        Reduction::Min => total.at_most(x).or_nan_of(x),
    }
}

/// Evaluates `$body` with `$constant` bound to `$reduction` as a constant.
macro_rules! specialize {
    ($reduction:expr, |$constant:ident| $body:expr) => {
        specialize!($reduction, |$constant| $body, [Sum, Product, Max, Min])
    };
    ($reduction:expr, |$constant:ident| $body:expr, [$($variant:ident),*]) => {
        match $reduction {
            $(Reduction::$variant => {
                let $constant = Reduction::$variant;
                $body
            })*
        }
    };
}
pub(crate) use specialize;

impl Job for ReduceJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: 0,
            flops: 0,
        }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, _: *mut u8) -> Result<(), EvalError> {
        let points = self.chunks.range(chunk);
        dispatch!(self.isa, |simd| {
            let mut cursor = self.results.cursor(*operands, points.start);
            for _ in points {
                let at = cursor.step();
                // SAFETY: the cursor is at one result and at the first of its rows.
                unsafe {
                    let total = specialize!(self.reduction, |how| self.total(simd, how, at));
                    at.f32(0).write_unaligned(total);
                }
            }
        });
        Ok(())
    }
}

impl ReduceJob {
    #[inline(always)]
    unsafe fn total<S: Simd>(&self, simd: S, how: Reduction, first: Pointers) -> f32 {
        const GROUP: usize = 4;
        let identity = simd.splat(how.identity() as f32);
        let grouped = self.len - self.len % (GROUP * S::LANES);
        let mut totals = [identity; GROUP];
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: every read stays within a row, and `lanes` holds a vector.
        unsafe {
            let mut cursor = self.rows.cursor(first, 0);
            for _ in 0..self.rows.len() {
                let row = cursor.step().f32(1);
                for at in (0..grouped).step_by(GROUP * S::LANES) {
                    for (member, total) in totals.iter_mut().enumerate() {
                        *total = combine(how, *total, simd.load(row.add(at + member * S::LANES)));
                    }
                }
                for at in (grouped..self.len).step_by(S::LANES) {
                    let rest = simd.load_first(row.add(at), S::LANES.min(self.len - at), identity);
                    totals[0] = combine(how, totals[0], rest);
                }
            }
            let total = combine(
                how,
                combine(how, totals[0], totals[1]),
                combine(how, totals[2], totals[3]),
            );
            simd.store(lanes.as_mut_ptr(), total);
        }
        for half in (0..S::LANES.ilog2()).rev().map(|level| 1 << level) {
            for lane in 0..half {
                lanes[lane] = combine(how, lanes[lane], lanes[lane + half]);
            }
        }
        lanes[0]
    }
}
