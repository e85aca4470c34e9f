//! Brings what JAX and Flax spell in their own way into the forms that the compiler knows.
//!
//! As in the compiler, a rule sees an expression whose operands are final, and may change results
//! by rounding.

use std::collections::HashMap;

use schwann_ir::ops::{BinaryFn, Compare, Reduction, Reshape, Select, UnaryFn};
use schwann_ir::{Dim, Expr, Op, Value};

pub fn restore(expr: Expr<'_>) -> Expr<'_> {
    let rules = [
        keep_row_axis,
        centered_variance,
        scale_before_gain,
        gate_by_erf,
    ];
    rules.iter().find_map(|rule| rule(expr)).unwrap_or(expr)
}

/// A reduction drops its axis, and JAX brings it back only after the arithmetic on the statistics.
fn keep_row_axis(expr: Expr<'_>) -> Option<Expr<'_>> {
    fn kept<'g>(expr: Expr<'g>, shape: &[Dim], depth: usize) -> Option<Expr<'g>> {
        if let Some(value) = expr.as_scalar() {
            return Some(expr.scalar(value).broadcast(shape));
        }
        match expr.definition()? {
            (Op::Reshape(_), source) => Some(source[0]).filter(|source| source.shape() == shape),
            (op, operands) if op.is_elementwise() && depth > 0 => {
                let operands: Option<Vec<_>> = operands
                    .iter()
                    .map(|&x| kept(x, shape, depth - 1))
                    .collect();
                Some(restore(expr.builder().apply(op, &operands?)))
            }
            _ => None,
        }
    }
    let (Reshape { shape }, [statistic]) = expr.matches()?;
    kept(statistic, &shape, 6).filter(|_| shape.last().is_some_and(|size| size.is(1)))
}

/// What `expr` is the mean of, along the last axis.
fn row_mean(expr: Expr<'_>) -> Option<Expr<'_>> {
    let [sum, count] = expr.as_binary(BinaryFn::Div)?;
    let (x, axis) = sum.as_reduced(Reduction::Sum)?;
    (axis == x.last_axis() && count.as_scalar()? == x.dim(axis).as_const()? as f64).then_some(x)
}

/// Flax takes `max(0, mean(x * x) - mean(x)^2)` for the variance.
fn centered_variance(expr: Expr<'_>) -> Option<Expr<'_>> {
    let [_, difference] = expr
        .as_either_order(BinaryFn::Max)
        .find(|[zero, _]| zero.as_scalar() == Some(0.0))?;
    let [power, square] = difference.as_binary(BinaryFn::Sub)?;
    let [mean, _] = square.as_binary(BinaryFn::Mul).filter(|[a, b]| a == b)?;
    let x = row_mean(mean).filter(|x| x.dtype().is_float())?;
    (row_mean(power)?.as_binary(BinaryFn::Mul)? == [x, x])
        .then(|| ((x - mean) * (x - mean)).mean(&[x.last_axis()]))
}

/// Flax multiplies the gain of a norm into each row's scale.
fn scale_before_gain(expr: Expr<'_>) -> Option<Expr<'_>> {
    let is_row_scale = |scale: Expr| {
        let root = scale
            .as_binary(BinaryFn::Div)
            .and_then(|[_, root]| root.as_unary(UnaryFn::Sqrt));
        root.is_some() && scale.shape().last().is_some_and(|size| size.is(1))
    };
    expr.as_either_order(BinaryFn::Mul).find_map(|[x, factor]| {
        let [scale, gain] = factor
            .as_either_order(BinaryFn::Mul)
            .find(|[scale, _]| is_row_scale(scale.unbroadcast()))?;
        (scale.shape() == x.shape() && gain.shape() == x.shape()).then(|| x * scale * gain)
    })
}

/// JAX's exact GELU is `x / 2 * erfc(-x * c)`, and `jax.export` expands that `erfc` into
/// polynomials. They differ by release and type, so the gate is known by its outer form and by its
/// values.
fn gate_by_erf(expr: Expr<'_>) -> Option<Expr<'_>> {
    expr.as_either_order(BinaryFn::Mul)
        .find_map(|[half, gate]| {
            let (Select {}, [is_small, _, _]) = gate.matches()?;
            let (Compare { .. }, [magnitude, _]) = is_small.matches()?;
            let argument = magnitude.as_unary(UnaryFn::Abs)?;
            let (x, scale) =
                argument
                    .as_either_order(BinaryFn::Mul)
                    .find_map(|[negated, scale]| {
                        Some((negated.as_unary(UnaryFn::Neg)?, scale.as_scalar()?))
                    })?;
            half.as_either_order(BinaryFn::Mul)
                .find(|[own, by]| *own == x && by.as_scalar() == Some(0.5))?;
            let agrees = |step: i32| {
                let at = f64::from(step) * 0.23;
                let found = value_of(gate, &mut HashMap::from([(argument.value(), at)]), 64);
                found.is_some_and(|found| (found + UnaryFn::Erf.of_float(at) - 1.0).abs() < 1e-6)
            };
            (-45..=45)
                .all(agrees)
                .then(|| half * ((x * scale).unary(UnaryFn::Erf) + 1.0))
        })
}

/// An element of `expr`, if it follows from those in `known` by at most `depth` steps of float
/// arithmetic.
fn value_of(expr: Expr, known: &mut HashMap<Value, f64>, depth: usize) -> Option<f64> {
    if let Some(value) = known
        .get(&expr.value())
        .copied()
        .or_else(|| expr.as_scalar())
    {
        return Some(value);
    }
    let (op, operands) = expr.definition()?;
    let depth = depth.checked_sub(1)?;
    let operands: Vec<f64> = operands
        .iter()
        .map(|&operand| value_of(operand, known, depth))
        .collect::<Option<_>>()?;
    let value = match (op, &operands[..]) {
        (Op::Unary(unary), &[x]) => unary.function.of_float(x),
        (Op::Binary(binary), &[a, b]) if expr.dtype().is_float() => binary.function.of_floats(a, b),
        (Op::Compare(compare), &[a, b]) => compare.comparison.holds(a, b).into(),
        (Op::Select(_), &[condition, a, b]) => [a, b][usize::from(condition == 0.0)],
        _ => return None,
    };
    known.insert(expr.value(), value);
    Some(value)
}
