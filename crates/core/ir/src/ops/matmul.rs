//! Matmul and convolution.

use super::movement::window_count;
use super::{Context, Primitive, exactly};
use crate::requirement::Requirements;
use crate::tensor::for_each_index;
use crate::text::attrs;
use crate::types::ensure;
use crate::{DType, Dim, EvalError, Tensor, Type, TypeError};

/// The element type that products of `a` and `b` are summed in: `int32` for any mix of `uint8`,
/// `int8` and `int16`, and otherwise the one type of both.
fn accumulator_type(a: &Type, b: &Type) -> Option<DType> {
    let is_narrow = |ty: &Type| matches!(ty.dtype, DType::U8 | DType::I8 | DType::I16);
    if is_narrow(a) && is_narrow(b) {
        return Some(DType::I32);
    }
    (a.dtype == b.dtype && a.dtype != DType::Bool).then_some(a.dtype)
}

/// A result in which each element is the dot product over the operand positions that `pairs` lists
/// for it. Integers wrap.
fn dot_products<Pairs: Iterator<Item = (usize, usize)>>(
    operands: &[&Tensor],
    context: &Context,
    pairs: impl Fn(usize) -> Pairs,
) -> Tensor {
    let a = operands[0];
    let b = operands[1];
    let positions = 0..context.shape.iter().product();
    if a.dtype().is_float() {
        let a = a.floats();
        let b = b.floats();
        return context
            .floats(positions.map(|at| pairs(at).fold(0.0, |sum, (i, j)| sum + a[i] * b[j])));
    }
    let a = a.ints();
    let b = b.ints();
    let add = |sum: i128, (i, j): (usize, usize)| sum.wrapping_add(a[i].wrapping_mul(b[j]));
    context.ints(positions.map(|at| pairs(at).fold(0, add)))
}

/// Multiplies `[.., m, k]` by `[.., k, n]`, with equal leading axes. Narrow integers are summed in
/// `int32`.
#[derive(Clone, Debug, PartialEq)]
pub struct MatMul {}
attrs!(MatMul "matmul" {});

impl Primitive for MatMul {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [a, b] = exactly(operands)?;
        let (batch, [m, k]) = a.split_last()?;
        let (other_batch, [other_k, n]) = b.split_last()?;
        let dtype = accumulator_type(a, b).filter(|_| requirements.equal(k, other_k).is_ok());
        let dtype = dtype.ok_or_else(|| TypeError(format!("cannot multiply {a} by {b}")))?;
        requirements.same_shape(batch, other_batch)?;
        Ok(Type::new(dtype, [batch, &[m.clone(), n.clone()]].concat()))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let a = operands[0];
        let rank = context.shape.len();
        let m = context.shape[rank - 2];
        let n = context.shape[rank - 1];
        let k = a.shape()[rank - 1];
        Ok(dot_products(operands, context, |at| {
            (0..k).map(move |i| (at / n * k + i, (at / (m * n) * k + i) * n + at % n))
        }))
    }
}

/// Correlates `[batch, channels, space..]` with filters `[filters, channels / groups, window..]`,
/// without padding. Narrow integers are summed in `int32`.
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
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x, filters] = exactly(operands)?;
        let dtype = accumulator_type(x, filters)
            .ok_or_else(|| TypeError(format!("cannot filter {x} with {filters}")))?;
        let ranks = [x.rank(), filters.rank(), self.dilations.len() + 2];
        ensure!(
            ranks == [self.strides.len() + 2; 3],
            "{x}, filters {filters} and the strides differ in rank"
        );
        let Some(sizes) = filters.static_shape() else {
            return Err(TypeError(format!(
                "filters must have a fixed shape, not {filters}"
            )));
        };
        let divides = self.groups > 0 && sizes[0].is_multiple_of(self.groups);
        ensure!(
            divides,
            "{} filters do not split into {} groups",
            sizes[0],
            self.groups
        );
        let fits = requirements
            .equal(&x.shape[1], &(Dim::from(sizes[1]) * self.groups.into()))
            .is_ok();
        ensure!(
            fits,
            "filters {filters} in {} groups do not match the channels of {x}",
            self.groups
        );
        let mut shape = vec![x.shape[0].clone(), sizes[0].into()];
        for (axis, (&stride, &dilation)) in (2..).zip(self.strides.iter().zip(&self.dilations)) {
            shape.push(window_count(
                &x.shape[axis],
                sizes[axis],
                stride,
                dilation,
                requirements,
            )?);
        }
        Ok(Type::new(dtype, shape))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let x = operands[0];
        let filters = operands[1];
        // A window's entries lie at the same distances from its first, wherever that is.
        let mut taps = Vec::new();
        let mut windows = Vec::new();
        let spread = |index: &[usize], gaps: &[usize]| {
            index
                .iter()
                .zip(gaps)
                .map(|(at, gap)| at * gap)
                .collect::<Vec<_>>()
        };
        for_each_index(&filters.shape()[1..], |tap| {
            taps.push(
                x.position(
                    [0, tap[0]]
                        .into_iter()
                        .chain(spread(&tap[1..], &self.dilations)),
                ),
            );
        });
        for_each_index(&context.shape, |out| {
            let first_channel = out[1] / (filters.shape()[0] / self.groups) * filters.shape()[1];
            let first = x.position(
                [out[0], first_channel]
                    .into_iter()
                    .chain(spread(&out[2..], &self.strides)),
            );
            windows.push((first, out[1] * taps.len()));
        });
        Ok(dot_products(operands, context, |at| {
            let (first, filter) = windows[at];
            taps.iter().map(move |tap| first + tap).zip(filter..)
        }))
    }
}
