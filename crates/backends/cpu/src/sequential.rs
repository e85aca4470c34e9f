//! Kernels that go through elements one at a time: reductions of integers, scans and sorting.
//!
//! They are plain loops over `float32`, `int32`, `int64` and `bool`, with any strides.

use std::cmp::Ordering;

use schwann_ir::ops::{BinaryFn, Reduction};
use schwann_ir::{DType, EvalError};

use crate::loop_nest::{Axis, Pointers, Space};
use crate::{Context, Job, Kernel, Layout, Split, Work};

/// Works along the last axis of operand 1, for each index of the other axes.
#[derive(Clone, Copy, Debug)]
pub enum Sequential {
    /// Reduces the last axis, which the output does not have.
    Reduce(Reduction),
    /// An inclusive scan, such as a cumulative sum.
    Scan(Reduction),
    /// Gives the `int64` indices of the elements in stable sorted order, with NaN as the largest.
    ArgSort {
        /// Whether the largest comes first.
        descending: bool,
    },
}

impl Sequential {
    /// Whether these kernels, and a [`Scatter`](crate::Scatter) that combines, take elements of
    /// this type.
    pub fn supports(dtype: DType) -> bool {
        matches!(dtype, DType::F32 | DType::I32 | DType::I64 | DType::Bool)
    }
}

/// An element type that these kernels and [`Scatter`](crate::Scatter) can combine.
pub(crate) trait Number: Copy + PartialOrd + Send + Sync + 'static {
    /// What a long total is kept in.
    type Total: Copy;

    fn widen(self) -> Self::Total;
    fn narrow(total: Self::Total) -> Self;
    fn identity(reduction: Reduction) -> Self;
    /// `function` is one of the steps of a [`Reduction`].
    fn combine(function: BinaryFn, total: Self::Total, next: Self) -> Self::Total;
}

impl Number for f32 {
    type Total = f64;

    fn widen(self) -> f64 {
        self.into()
    }

    fn narrow(total: f64) -> f32 {
        total as f32
    }

    fn identity(reduction: Reduction) -> f32 {
        reduction.identity() as f32
    }

    fn combine(function: BinaryFn, total: f64, next: f32) -> f64 {
        function.of_floats(total, next.into())
    }
}

macro_rules! integers {
    ($($ty:ty: $highest:expr),*) => {$(
        impl Number for $ty {
            type Total = Self;

            fn widen(self) -> Self {
                self
            }

            fn narrow(total: Self) -> Self {
                total.min($highest)
            }

            fn identity(reduction: Reduction) -> Self {
                reduction.identity() as Self
            }

            fn combine(function: BinaryFn, total: Self, next: Self) -> Self {
                match function {
                    BinaryFn::Add => total.wrapping_add(next),
                    BinaryFn::Mul => total.wrapping_mul(next),
                    BinaryFn::Max => total.max(next),
                    _ => total.min(next),
                }
            }
        }
    )*};
}

integers!(u8: 1, i32: i32::MAX, i64: i64::MAX);

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`.
macro_rules! typed {
    ($dtype:expr, |$T:ident| $body:expr) => {
        typed!($dtype, $T, $body, [F32 f32, I32 i32, I64 i64, Bool u8])
    };
    ($dtype:expr, $T:ident, $body:expr, [$($variant:ident $ty:ty),*]) => {
        match $dtype {
            $(DType::$variant => {
                type $T = $ty;
                $body
            })*
            other => unreachable!("{other} is not supported"),
        }
    };
}
pub(crate) use typed;

impl Kernel for Sequential {
    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let dtype = operands[1].dtype;
        let axis = operands[1].rank() - 1;
        let (line, result, cycles) = match self {
            Self::Reduce(_) => (Axis::only(operands, 1, axis), dtype, 2),
            Self::Scan(_) => (Axis::of(operands, axis, |_| true), dtype, 4),
            Self::ArgSort { .. } => {
                let mut line = Axis::only(operands, 1, axis);
                line.strides[0] = operands[0].strides[axis];
                (line, DType::I64, 100)
            }
        };
        assert!(Self::supports(dtype) && operands[0].dtype == result);
        let lines = Space::of(operands, 0..axis);
        let chunks = Split::for_threads(lines.len(), 10 + line.len * cycles, context.threads);
        Box::new(SequentialJob {
            kernel: *self,
            dtype,
            lines,
            line,
            results: operands[0].shape.get(axis).copied().unwrap_or(1),
            chunks,
        })
    }
}

struct SequentialJob {
    kernel: Sequential,
    dtype: DType,
    lines: Space,
    line: Axis,
    /// The results of each line.
    results: usize,
    chunks: Split,
}

impl Job for SequentialJob {
    fn work(&self) -> Work {
        Work {
            chunks: self.chunks.parts,
            scratch: 0,
            flops: 0,
        }
    }

    unsafe fn run(&self, chunk: usize, operands: &Pointers, _: *mut u8) -> Result<(), EvalError> {
        let points = self.chunks.range(chunk);
        let mut cursor = self.lines.cursor(*operands, points.start);
        for _ in points {
            // SAFETY: the cursor is at a line that no other chunk has, of elements of this type.
            typed!(self.dtype, |T| unsafe { self.line::<T>(&cursor.step()) });
        }
        Ok(())
    }
}

impl SequentialJob {
    unsafe fn line<T: Number>(&self, at: &Pointers) {
        let place = |operand: usize, index: usize| {
            at.0[operand].wrapping_offset(index as isize * self.line.strides[operand])
        };
        // SAFETY: each index lies within the line.
        unsafe {
            let elements =
                (0..self.line.len).map(|index| place(1, index).cast::<T>().read_unaligned());
            match self.kernel {
                Sequential::Reduce(how) => {
                    let total = elements.fold(T::identity(how).widen(), |total, next| {
                        T::combine(how.combiner(), total, next)
                    });
                    at.0[0].cast::<T>().write_unaligned(T::narrow(total));
                }
                Sequential::Scan(how) => {
                    let mut total = T::identity(how).widen();
                    for (index, next) in elements.enumerate() {
                        total = T::combine(how.combiner(), total, next);
                        place(0, index)
                            .cast::<T>()
                            .write_unaligned(T::narrow(total));
                    }
                }
                Sequential::ArgSort { descending } => {
                    let mut sorted: Vec<(T, i64)> = elements.zip(0..).collect();
                    let order = |(a, i): &(T, i64), (b, j): &(T, i64)| {
                        let (a, b) = if descending { (b, a) } else { (a, b) };
                        compare(a, b).then(i.cmp(j))
                    };
                    if self.results < sorted.len() {
                        sorted.select_nth_unstable_by(self.results, order);
                        sorted.truncate(self.results);
                    }
                    sorted.sort_unstable_by(order);
                    for (index, (_, origin)) in sorted.into_iter().enumerate() {
                        place(0, index).cast::<i64>().write_unaligned(origin);
                    }
                }
            }
        }
    }
}

fn compare<T: PartialOrd>(a: &T, b: &T) -> Ordering {
    let is_nan = |x: &T| x.partial_cmp(x).is_none();
    a.partial_cmp(b)
        .unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)))
}
