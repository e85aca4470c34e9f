//! Primitives that move elements without changing them.

use super::{Context, Primitive, exactly};
use crate::requirement::Requirements;
use crate::tensor::for_each_index;
use crate::text::attrs;
use crate::types::ensure;
use crate::{DType, Dim, EvalError, List, Relation, Tensor, Type, TypeError};

impl Context<'_> {
    /// The result whose element at each index has the bytes that `element` gives.
    pub(super) fn pick<'a>(&self, mut element: impl FnMut(&[usize]) -> &'a [u8]) -> Tensor {
        let mut bytes = Vec::new();
        for_each_index(&self.shape, |index| bytes.extend_from_slice(element(index)));
        Tensor::from_bytes(self.dtype, &self.shape, bytes).expect("one element for each index")
    }

    /// The result whose element at each index comes from `x`, at the index that `source` makes of
    /// it.
    fn remap(&self, x: &Tensor, source: impl Fn(&mut Vec<usize>)) -> Tensor {
        let mut at = Vec::new();
        self.pick(|index| {
            index.clone_into(&mut at);
            source(&mut at);
            x.element(x.position(at.iter().copied()))
        })
    }
}

/// The same elements, in the same row-major order, in another shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Reshape {
    /// The new shape.
    pub shape: Vec<Dim>,
}
attrs!(Reshape "reshape" { shape });

impl Primitive for Reshape {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        let fits = requirements
            .equal(&x.count(), &Dim::product(&self.shape))
            .is_ok();
        ensure!(fits, "cannot reshape {x} to {}", List(&self.shape));
        Ok(x.with_shape(self.shape.clone()))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        Tensor::from_bytes(context.dtype, &context.shape, operands[0].bytes().clone())
            .map_err(|error| EvalError::SizeMismatch(error.to_string()))
    }
}

/// The identity with a stop-gradient. It is also a barrier to common subexpression elimination:
/// work on the result is not shared with work on the operand.
#[derive(Clone, Debug, PartialEq)]
pub struct Detach {}
attrs!(Detach "detach" {});

impl Primitive for Detach {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        Ok(x.clone())
    }

    fn eval(&self, operands: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        Ok(operands[0].clone())
    }
}

/// Reorders the axes.
#[derive(Clone, Debug, PartialEq)]
pub struct Transpose {
    /// Axis `i` of the result is axis `perm[i]` of the operand.
    pub perm: Vec<usize>,
}
attrs!(Transpose "transpose" { perm });

impl Transpose {
    /// The permutation that undoes this one.
    pub fn inverse(&self) -> Vec<usize> {
        let mut inverse = vec![0; self.perm.len()];
        for (place, &axis) in self.perm.iter().enumerate() {
            inverse[axis] = place;
        }
        inverse
    }
}

impl Primitive for Transpose {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        let is_permutation =
            self.perm.len() == x.rank() && (0..x.rank()).all(|axis| self.perm.contains(&axis));
        ensure!(
            is_permutation,
            "{} is not an order of the axes of {x}",
            List(&self.perm)
        );
        Ok(x.with_shape(self.perm.iter().map(|&axis| x.shape[axis].clone())))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let x = operands[0];
        let inverse = self.inverse();
        Ok(context.pick(|index| x.element(x.position(inverse.iter().map(|&place| index[place])))))
    }
}

/// Repeats the operand along new leading axes and along its axes of size 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Broadcast {
    /// The shape to fill.
    pub shape: Vec<Dim>,
}
attrs!(Broadcast "broadcast" { shape });

impl Primitive for Broadcast {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        let mut pairs = x.shape.iter().rev().zip(self.shape.iter().rev());
        let fits = pairs.all(|(from, to)| {
            requirements
                .require(from, Relation::BroadcastsTo, to)
                .is_ok()
        });
        ensure!(
            fits && x.rank() <= self.shape.len(),
            "cannot broadcast {x} to {}",
            List(&self.shape)
        );
        Ok(x.with_shape(self.shape.clone()))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let x = operands[0];
        Ok(context.remap(x, |index| {
            index.drain(..index.len() - x.shape().len());
            for (at, size) in index.iter_mut().zip(x.shape()) {
                *at %= size;
            }
        }))
    }
}

/// Takes evenly spaced entries of one axis. All of them must exist.
#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    /// The axis.
    pub axis: usize,
    /// The first entry.
    pub start: Dim,
    /// The number of entries.
    pub len: Dim,
    /// The distance between them, which may be negative.
    pub step: i64,
}
attrs!(Slice "slice" { axis, start, len, step });

impl Primitive for Slice {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        let size = x.dim(self.axis)?;
        ensure!(self.step != 0, "the step of a slice cannot be 0");
        let last = &self.start + &((&self.len - &Dim::ONE) * self.step.into());
        let (low, high) = if self.step > 0 {
            (&self.start, &last)
        } else {
            (&last, &self.start)
        };
        // An empty slice may start anywhere.
        let if_any = self.len.smaller(&Dim::ONE);
        requirements.at_most(&Dim::ZERO, &(low * &if_any))?;
        requirements.at_most(&((high + &Dim::ONE) * if_any), size)?;
        let mut result = x.clone();
        result.shape[self.axis] = self.len.clone();
        Ok(result)
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let start = context.value_of(&self.start)?;
        Ok(context.remap(operands[0], |index| {
            index[self.axis] = (start + index[self.axis] as i64 * self.step) as usize
        }))
    }
}

/// Slides a window along one axis. That axis then counts the windows, and a new last axis runs
/// through each.
#[derive(Clone, Debug, PartialEq)]
pub struct Windows {
    /// The axis.
    pub axis: usize,
    /// The entries in a window.
    pub size: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between the entries of a window.
    pub dilation: usize,
}
attrs!(Windows "windows" { axis, size, stride, dilation });

/// How many windows fit in `len` entries. At least one must.
pub(super) fn window_count(
    len: &Dim,
    size: usize,
    stride: usize,
    dilation: usize,
    requirements: &mut Requirements,
) -> Result<Dim, TypeError> {
    let valid = [size, stride, dilation]
        .iter()
        .all(|value| (1..=crate::MAX_SIZE as usize).contains(value));
    ensure!(
        valid,
        "a window cannot have size {size}, stride {stride} and dilation {dilation}"
    );
    let span = Dim::from((size - 1) * dilation + 1);
    ensure!(
        requirements.at_most(&span, len).is_ok(),
        "a window that spans {span} does not fit in {len}"
    );
    Ok((len - &span).floor_div(&stride.into()) + Dim::ONE)
}

impl Primitive for Windows {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        let count = window_count(
            x.dim(self.axis)?,
            self.size,
            self.stride,
            self.dilation,
            requirements,
        )?;
        let mut result = x.clone();
        result.shape[self.axis] = count;
        result.shape.push(self.size.into());
        Ok(result)
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        Ok(context.remap(operands[0], |index| {
            let entry = index.pop().unwrap_or_default();
            index[self.axis] = index[self.axis] * self.stride + entry * self.dilation;
        }))
    }
}

/// Surrounds the operand with a constant.
#[derive(Clone, Debug, PartialEq)]
pub struct Pad {
    /// For each axis, the entries to add in front. Never negative.
    pub before: Vec<Dim>,
    /// For each axis, the entries to add behind. Never negative.
    pub after: Vec<Dim>,
    /// The constant, converted as by a cast.
    pub fill: f64,
}
attrs!(Pad "pad" { before, after, fill });

impl Primitive for Pad {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        ensure!(
            [self.before.len(), self.after.len()] == [x.rank(); 2],
            "expected padding for each axis of {x}"
        );
        self.before
            .iter()
            .chain(&self.after)
            .try_for_each(|amount| requirements.at_most(&Dim::ZERO, amount))?;
        Ok(x.with_shape(
            (0..x.rank()).map(|axis| &(&self.before[axis] + &x.shape[axis]) + &self.after[axis]),
        ))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let x = operands[0];
        let fill = Tensor::from_floats(context.dtype, &[], [self.fill]);
        let before = self
            .before
            .iter()
            .map(|dim| context.value_of(dim))
            .collect::<Result<Vec<_>, _>>()?;
        Ok(context.pick(|index| {
            let source = || {
                index
                    .iter()
                    .zip(&before)
                    .map(|(&at, &before)| at.wrapping_sub(before as usize))
            };
            let is_inside = source().zip(x.shape()).all(|(at, &size)| at < size);
            if is_inside {
                x.element(x.position(source()))
            } else {
                fill.element(0)
            }
        }))
    }
}

/// Concatenates the operands along one axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Concat {
    /// The axis.
    pub axis: usize,
}
attrs!(Concat "concat" { axis });

impl Primitive for Concat {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        ensure!(!operands.is_empty(), "there is nothing to join");
        let mut result = operands[0].clone();
        let mut total = Dim::ZERO;
        for part in operands {
            result.dim(self.axis)?;
            result.shape[self.axis] = part.dim(self.axis)?.clone();
            requirements.same_type(&result, part)?;
            total = &total + &part.shape[self.axis];
        }
        result.shape[self.axis] = total;
        Ok(result)
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let entries = operands
            .iter()
            .flat_map(|&part| (0..part.shape()[self.axis]).map(move |at| (part, at)));
        let entries: Vec<(&Tensor, usize)> = entries.collect();
        Ok(context.pick(|index| {
            let (part, entry) = entries[index[self.axis]];
            let source = index
                .iter()
                .enumerate()
                .map(|(axis, &at)| if axis == self.axis { entry } else { at });
            part.element(part.position(source))
        }))
    }
}

/// Picks entries of one axis by `int64` indices, whose axes take its place. A negative index counts
/// from the end.
#[derive(Clone, Debug, PartialEq)]
pub struct Gather {
    /// The axis.
    pub axis: usize,
}
attrs!(Gather "gather" { axis });

/// The entry that `index` names in an axis of `size`.
pub(super) fn resolve_index(index: i128, size: usize) -> Result<usize, EvalError> {
    let entry = usize::try_from(if index < 0 {
        index + size as i128
    } else {
        index
    })
    .ok();
    entry
        .filter(|&entry| entry < size)
        .ok_or(EvalError::IndexOutOfRange {
            index: index as i64,
            size,
        })
}

impl Primitive for Gather {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x, indices] = exactly(operands)?;
        x.dim(self.axis)?;
        indices.expect_dtype(DType::I64)?;
        Ok(x.with_shape(
            [
                &x.shape[..self.axis],
                &indices.shape,
                &x.shape[self.axis + 1..],
            ]
            .concat(),
        ))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let x = operands[0];
        let indices = operands[1];
        let entries = indices
            .ints()
            .into_iter()
            .map(|index| resolve_index(index, x.shape()[self.axis]));
        let entries = entries.collect::<Result<Vec<_>, _>>()?;
        Ok(context.remap(x, |index| {
            let position =
                indices.position(index.drain(self.axis..self.axis + indices.shape().len()));
            index.insert(self.axis, entries[position]);
        }))
    }
}
