//! Reductions and scans.

use super::{BinaryFn, Context, Primitive, exactly};
use crate::requirement::Requirements;
use crate::tensor::for_each_index;
use crate::text::{attrs, keywords};
use crate::types::ensure;
use crate::{DType, Dim, EvalError, List, Tensor, Type, TypeError};

keywords! {
    /// A way to combine many numbers into one.
    pub enum Reduction {
        /// The sum; 0 for none.
        Sum = "sum",
        /// The product; 1 for none.
        Product = "product",
        /// The largest; the lowest value of the type for none.
        Max = "max",
        /// The smallest; the highest value of the type for none.
        Min = "min",
    }
}

impl Reduction {
    /// The binary function that combines the accumulator with one more number.
    pub fn combiner(self) -> BinaryFn {
        match self {
            Self::Sum => BinaryFn::Add,
            Self::Product => BinaryFn::Mul,
            Self::Max => BinaryFn::Max,
            Self::Min => BinaryFn::Min,
        }
    }

    /// The result for no numbers, for a type that has infinities.
    pub fn identity(self) -> f64 {
        match self {
            Self::Sum => 0.0,
            Self::Product => 1.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        }
    }
}

/// Reduces some axes to size 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Reduce {
    /// How entries are combined.
    pub reduction: Reduction,
    /// The axes, ascending.
    pub axes: Vec<usize>,
}
attrs!(Reduce "reduce" { reduction, axes });

impl Primitive for Reduce {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        ensure!(
            self.axes.is_sorted_by(|a, b| a < b),
            "the axes {} must be distinct and ascending",
            List(&self.axes)
        );
        let is_order = matches!(self.reduction, Reduction::Max | Reduction::Min);
        ensure!(
            is_order || x.dtype != DType::Bool,
            "`{}` is not defined for bool",
            self.reduction
        );
        let mut result = x.clone();
        for &axis in &self.axes {
            x.dim(axis)?;
            result.shape[axis] = Dim::ONE;
        }
        Ok(result)
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let x = operands[0];
        let combiner = self.reduction.combiner();
        let identity = match (context.dtype, self.reduction) {
            (DType::Bool, Reduction::Max) => 0.0,
            _ => self.reduction.identity(),
        };
        let start = context.floats(std::iter::repeat_n(
            identity,
            context.shape.iter().product(),
        ));
        let mut targets = Vec::with_capacity(x.len());
        for_each_index(x.shape(), |index| {
            targets
                .push(start.position(index.iter().zip(&context.shape).map(|(at, size)| at % size)));
        });
        if x.dtype().is_float() {
            let mut totals = start.floats();
            for (at, x) in targets.into_iter().zip(x.floats()) {
                totals[at] = combiner.of_floats(totals[at], x);
            }
            return Ok(context.floats(totals));
        }
        let mut totals = start.ints();
        for (at, x) in targets.into_iter().zip(x.ints()) {
            totals[at] = combiner.of_ints(totals[at], x)?;
        }
        Ok(context.ints(totals))
    }
}

keywords! {
    /// How a [`Scan`] accumulates.
    pub enum ScanReduction {
        /// The sum.
        Sum = "sum",
        /// The product.
        Product = "product",
        /// The logarithm of the sum of the exponentials.
        LogSumExp = "log_sum_exp",
    }
}

/// An inclusive scan along one axis, such as a cumulative sum.
#[derive(Clone, Debug, PartialEq)]
pub struct Scan {
    /// How entries are accumulated.
    pub reduction: ScanReduction,
    /// The axis.
    pub axis: usize,
}
attrs!(Scan "scan" { reduction, axis });

impl Primitive for Scan {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        x.dim(self.axis)?;
        let accepted = x.dtype.is_float()
            || x.dtype.is_integer() && self.reduction != ScanReduction::LogSumExp;
        ensure!(
            accepted,
            "a cumulative `{}` is not defined for {}",
            self.reduction,
            x.dtype
        );
        Ok(x.clone())
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        fn accumulate<T: Copy>(
            mut values: Vec<T>,
            len: usize,
            stride: usize,
            combiner: impl Fn(T, T) -> T,
        ) -> Vec<T> {
            for at in (0..values.len()).filter(|at| !(at / stride).is_multiple_of(len)) {
                values[at] = combiner(values[at - stride], values[at]);
            }
            values
        }
        let x = operands[0];
        let len = context.shape[self.axis];
        let stride = context.shape[self.axis + 1..].iter().product();
        // The difference of equal infinities would be NaN.
        let log_sum_exp =
            |a: f64, b: f64| a.max(b) + if a == b { 0.0 } else { -(a - b).abs() }.exp().ln_1p();
        Ok(match (self.reduction, x.dtype().is_float()) {
            (ScanReduction::Sum, true) => {
                context.floats(accumulate(x.floats(), len, stride, |a, b| a + b))
            }
            (ScanReduction::Sum, false) => {
                context.ints(accumulate(x.ints(), len, stride, i128::wrapping_add))
            }
            (ScanReduction::Product, true) => {
                context.floats(accumulate(x.floats(), len, stride, |a, b| a * b))
            }
            (ScanReduction::Product, false) => {
                context.ints(accumulate(x.ints(), len, stride, i128::wrapping_mul))
            }
            (ScanReduction::LogSumExp, _) => {
                context.floats(accumulate(x.floats(), len, stride, log_sum_exp))
            }
        })
    }
}
