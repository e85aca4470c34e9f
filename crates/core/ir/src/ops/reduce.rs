//! Primitives that combine the entries of an axis.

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
    /// The function that takes in one more number.
    pub fn step(self) -> BinaryFn {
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
        let step = self.reduction.step();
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
                totals[at] = step.of_floats(totals[at], x);
            }
            return Ok(context.floats(totals));
        }
        let mut totals = start.ints();
        for (at, x) in targets.into_iter().zip(x.ints()) {
            totals[at] = step.of_ints(totals[at], x)?;
        }
        Ok(context.ints(totals))
    }
}

keywords! {
    /// What a running total keeps.
    pub enum Running {
        /// The sum.
        Sum = "sum",
        /// The product.
        Product = "product",
        /// The logarithm of the sum of the exponentials.
        LogSumExp = "log_sum_exp",
    }
}

/// The running total along one axis, each entry included.
#[derive(Clone, Debug, PartialEq)]
pub struct Scan {
    /// The total.
    pub running: Running,
    /// The axis.
    pub axis: usize,
}
attrs!(Scan "scan" { running, axis });

impl Primitive for Scan {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        x.dim(self.axis)?;
        let accepted =
            x.dtype.is_float() || x.dtype.is_integer() && self.running != Running::LogSumExp;
        ensure!(
            accepted,
            "a running `{}` is not defined for {}",
            self.running,
            x.dtype
        );
        Ok(x.clone())
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        fn accumulate<T: Copy>(
            mut values: Vec<T>,
            [len, stride]: [usize; 2],
            step: impl Fn(T, T) -> T,
        ) -> Vec<T> {
            for at in (0..values.len()).filter(|at| !(at / stride).is_multiple_of(len)) {
                values[at] = step(values[at - stride], values[at]);
            }
            values
        }
        let x = operands[0];
        let axis = [
            context.shape[self.axis],
            context.shape[self.axis + 1..].iter().product(),
        ];
        // Equal infinities have no difference.
        let log_sum_exp =
            |a: f64, b: f64| a.max(b) + if a == b { 0.0 } else { -(a - b).abs() }.exp().ln_1p();
        Ok(match (self.running, x.dtype().is_float()) {
            (Running::Sum, true) => context.floats(accumulate(x.floats(), axis, |a, b| a + b)),
            (Running::Sum, false) => context.ints(accumulate(x.ints(), axis, i128::wrapping_add)),
            (Running::Product, true) => context.floats(accumulate(x.floats(), axis, |a, b| a * b)),
            (Running::Product, false) => {
                context.ints(accumulate(x.ints(), axis, i128::wrapping_mul))
            }
            (Running::LogSumExp, _) => context.floats(accumulate(x.floats(), axis, log_sum_exp)),
        })
    }
}
