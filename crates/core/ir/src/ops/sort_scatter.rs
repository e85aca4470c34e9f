//! Primitives whose work is sequential: argsort, scatter and non-maximum suppression.

use super::movement::resolve_index;
use super::{BinaryFn, Context, Primitive, exactly};
use crate::requirement::Requirements;
use crate::text::{attrs, keywords};
use crate::types::ensure;
use crate::{DType, EvalError, Tensor, Type, TypeError};

/// For each row, along the last axis, the `int64` indices of its elements in sorted order. Equal
/// elements keep their order, and NaN is the largest.
#[derive(Clone, Debug, PartialEq)]
pub struct ArgSort {
    /// Whether the largest comes first.
    pub descending: bool,
}
attrs!(ArgSort "argsort" { descending });

impl Primitive for ArgSort {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        x.split_last::<1>()?;
        Ok(x.with_dtype(DType::I64))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        // The bits of a magnitude are in the order of its value.
        let rank = |x: f64| {
            if x.is_nan() {
                i128::MAX
            } else {
                i128::from(x.abs().to_bits()) * x.signum() as i128
            }
        };
        let x = operands[0];
        let keys = if x.dtype().is_float() {
            x.floats().into_iter().map(rank).collect()
        } else {
            x.ints()
        };
        let sorted = keys
            .chunks(x.shape()[x.shape().len() - 1].max(1))
            .flat_map(|row| {
                let mut indices: Vec<usize> = (0..row.len()).collect();
                indices.sort_by_key(|&index| {
                    if self.descending {
                        -row[index]
                    } else {
                        row[index]
                    }
                });
                indices
            });
        Ok(context.ints(sorted.map(|index| index as i128)))
    }
}

keywords! {
    /// How a scatter combines an update with the existing element.
    pub enum Update {
        /// Replaces it.
        Replace = "replace",
        /// Adds to it.
        Add = "add",
        /// Multiplies it.
        Mul = "mul",
        /// Keeps the larger.
        Max = "max",
        /// Keeps the smaller.
        Min = "min",
    }
}

/// Writes updates into data, one after another, at the entries of an axis that `int64[m]` indices
/// name. The operands are the data, the indices and the updates, which have `m` entries there. A
/// negative index counts from the end.
#[derive(Clone, Debug, PartialEq)]
pub struct Scatter {
    /// The axis.
    pub axis: usize,
    /// How updates are combined with the data.
    pub update: Update,
}
attrs!(Scatter "scatter" { axis, update });

impl Primitive for Scatter {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [data, indices, updates] = exactly(operands)?;
        data.dim(self.axis)?;
        ensure!(
            indices.dtype == DType::I64 && indices.rank() == 1,
            "expected a vector of int64, found {indices}"
        );
        let shape = [
            &data.shape[..self.axis],
            &indices.shape,
            &data.shape[self.axis + 1..],
        ]
        .concat();
        requirements.same_type(updates, &data.with_shape(shape))?;
        Ok(data.clone())
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let data = operands[0];
        let updates = operands[2];
        let len = context.shape[self.axis];
        let blocks: usize = context.shape[..self.axis].iter().product();
        let width: usize = context.shape[self.axis + 1..].iter().product();
        let entries = operands[1]
            .ints()
            .into_iter()
            .map(|index| resolve_index(index, len));
        let entries = entries.collect::<Result<Vec<_>, _>>()?;
        let rows =
            (0..blocks).flat_map(|block| entries.iter().map(move |entry| block * len + entry));
        let targets = rows.flat_map(|row| row * width..(row + 1) * width);
        let function = match self.update {
            Update::Replace => None,
            Update::Add => Some(BinaryFn::Add),
            Update::Mul => Some(BinaryFn::Mul),
            Update::Max => Some(BinaryFn::Max),
            Update::Min => Some(BinaryFn::Min),
        };
        if data.dtype().is_float() {
            let mut values = data.floats();
            for (at, update) in targets.zip(updates.floats()) {
                values[at] =
                    function.map_or(update, |function| function.of_floats(values[at], update));
            }
            return Ok(context.floats(values));
        }
        let mut values = data.ints();
        for (at, update) in targets.zip(updates.ints()) {
            values[at] =
                function.map_or(Ok(update), |function| function.of_ints(values[at], update))?;
        }
        Ok(context.ints(values))
    }
}

/// Non-maximum suppression: goes through each list of boxes in order, and keeps a candidate unless
/// it overlaps a box that was kept.
///
/// The operands are boxes `[.., n, 4]` as two opposite corners, which of them are candidates
/// (`bool[.., n]`), the largest intersection over union that is no overlap (`[]`), and the most
/// boxes to keep in a list (`int64[]`). The result says which are kept.
#[derive(Clone, Debug, PartialEq)]
pub struct NonMaxSuppression {}
attrs!(NonMaxSuppression "non_max_suppression" {});

impl Primitive for NonMaxSuppression {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [boxes, candidates, threshold, limit] = exactly(operands)?;
        boxes.expect_float()?;
        candidates.expect_dtype(DType::Bool)?;
        candidates.split_last::<1>()?;
        requirements.same_shape(
            &boxes.shape,
            &[&candidates.shape[..], &[4_i64.into()]].concat(),
        )?;
        requirements.same_type(threshold, &boxes.with_shape([]))?;
        requirements.same_type(limit, &Type::new(DType::I64, []))?;
        Ok(candidates.clone())
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let corners = operands[0].floats();
        let threshold = operands[2].floats()[0];
        let limit = operands[3].ints()[0];
        let len = context.shape[context.shape.len() - 1];
        let mut kept: Vec<Rectangle> = Vec::new();
        let mut decisions = Vec::new();
        for (at, (corners, candidate)) in corners.chunks(4).zip(operands[1].ints()).enumerate() {
            if at % len == 0 {
                kept.clear();
            }
            let rectangle = Rectangle::new(corners);
            // In the precision of the threshold, so that a ratio which equals it is no overlap.
            let overlaps = |other: &Rectangle| {
                f64::from(rectangle.intersection_over_union(other) as f32) > threshold
            };
            let keeps =
                candidate != 0 && (kept.len() as i128) < limit && !kept.iter().any(overlaps);
            if keeps {
                kept.push(rectangle);
            }
            decisions.push(i128::from(keeps));
        }
        Ok(context.ints(decisions))
    }
}

struct Rectangle {
    top: f64,
    left: f64,
    bottom: f64,
    right: f64,
}

impl Rectangle {
    /// `corners` are two opposite corners, in either order.
    fn new(corners: &[f64]) -> Self {
        Self {
            top: corners[0].min(corners[2]),
            left: corners[1].min(corners[3]),
            bottom: corners[0].max(corners[2]),
            right: corners[1].max(corners[3]),
        }
    }

    fn area(&self) -> f64 {
        (self.bottom - self.top).max(0.0) * (self.right - self.left).max(0.0)
    }

    fn intersection_over_union(&self, other: &Self) -> f64 {
        let intersection = Self {
            top: self.top.max(other.top),
            left: self.left.max(other.left),
            bottom: self.bottom.min(other.bottom),
            right: self.right.min(other.right),
        };
        let shared = intersection.area();
        shared / (self.area() + other.area() - shared)
    }
}
