//! Sums of products.

use super::movement::window_count;
use super::{Context, Primitive, exactly};
use crate::requirement::Requirements;
use crate::tensor::for_each_index;
use crate::text::attrs;
use crate::types::ensure;
use crate::{DType, Dim, EvalError, Tensor, Type, TypeError};

/// Multiplies `[.., m, k]` by `[.., k, n]`, with equal leading axes.
#[derive(Clone, Debug, PartialEq)]
pub struct MatMul {}
attrs!(MatMul "matmul" {});

impl Primitive for MatMul {
    fn infer(&self, operands: &[&Type], requirements: &mut Requirements) -> Result<Type, TypeError> {
        let [a, b] = exactly(operands)?;
        let ((batch, [m, k]), (other_batch, [other_k, n])) = (a.split_last()?, b.split_last()?);
        let fits = a.dtype == b.dtype && a.dtype != DType::Bool && requirements.equal(k, other_k).is_ok();
        ensure!(fits, "cannot multiply {a} by {b}");
        requirements.same_shape(batch, other_batch)?;
        Ok(a.with_shape([batch, &[m.clone(), n.clone()]].concat()))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let (a, b, rank) = (operands[0], operands[1], context.shape.len());
        let (m, n, k) = (context.shape[rank - 2], context.shape[rank - 1], a.shape()[rank - 1]);
        let pairs = |at: usize| (0..k).map(move |i| (at / n * k + i, (at / (m * n) * k + i) * n + at % n));
        let positions = 0..context.shape.iter().product();
        Ok(if a.dtype().is_float() {
            let (a, b) = (a.floats(), b.floats());
            context.floats(positions.map(|at| pairs(at).fold(0.0, |sum, (i, j)| sum + a[i] * b[j])))
        } else {
            let (a, b) = (a.ints(), b.ints());
            let add = |sum: i128, (i, j): (usize, usize)| sum.wrapping_add(a[i].wrapping_mul(b[j]));
            context.ints(positions.map(|at| pairs(at).fold(0, add)))
        })
    }
}

/// Correlates `[batch, channels, space..]` with filters `[filters, channels / groups, window..]`, without padding.
#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    /// For each spatial axis, the distance between windows.
    pub strides: Vec<usize>,
    /// For each spatial axis, the distance between the entries of a window.
    pub dilations: Vec<usize>,
    /// Channels and filters split into this many groups, which do not mix.
    pub groups: usize,
}
attrs!(Conv "conv" { strides, dilations, groups });

impl Primitive for Conv {
    fn infer(&self, operands: &[&Type], requirements: &mut Requirements) -> Result<Type, TypeError> {
        let [x, filters] = exactly(operands)?;
        x.expect_float()?;
        filters.expect_dtype(x.dtype)?;
        let ranks = [x.rank(), filters.rank(), self.dilations.len() + 2];
        ensure!(ranks == [self.strides.len() + 2; 3], "{x}, filters {filters} and the strides differ in rank");
        let Some(sizes) = filters.static_shape() else {
            return Err(TypeError(format!("filters must have a fixed shape, not {filters}")));
        };
        let divides = self.groups > 0 && sizes[0].is_multiple_of(self.groups);
        ensure!(divides, "{} filters do not split into {} groups", sizes[0], self.groups);
        let fits = requirements.equal(&x.shape[1], &(Dim::from(sizes[1]) * self.groups.into())).is_ok();
        ensure!(fits, "filters {filters} in {} groups do not match the channels of {x}", self.groups);
        let mut shape = vec![x.shape[0].clone(), sizes[0].into()];
        for (axis, (&stride, &dilation)) in (2..).zip(self.strides.iter().zip(&self.dilations)) {
            shape.push(window_count(&x.shape[axis], [sizes[axis], stride, dilation], requirements)?);
        }
        Ok(x.with_shape(shape))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let (x, filters) = (operands[0], operands[1]);
        let (x_values, filter_values) = (x.floats(), filters.floats());
        let mut sums = Vec::new();
        for_each_index(&context.shape, |out| {
            let first_channel = out[1] / (filters.shape()[0] / self.groups) * filters.shape()[1];
            let mut sum = 0.0;
            for_each_index(&filters.shape()[1..], |tap| {
                let space =
                    (0..self.strides.len()).map(|i| out[i + 2] * self.strides[i] + tap[i + 1] * self.dilations[i]);
                sum += x_values[x.position([out[0], first_channel + tap[0]].into_iter().chain(space))]
                    * filter_values[filters.position([out[1]].into_iter().chain(tap.iter().copied()))];
            });
            sums.push(sum);
        });
        Ok(context.floats(sums))
    }
}
