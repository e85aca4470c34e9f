//! Constant folding of a node as it is added: small constants by the reference evaluator, and shape
//! arithmetic symbolically.
//!
//! Arithmetic on weights is not folded here. The plan hoists it out of the run and uses real
//! kernels for it.

use std::collections::BTreeMap;

use crate::ops::{self, BinaryFn, Class, Comparison, UnaryFn};
use crate::{
    DType, Datum, Dim, Graph, Op, Relation, Requirement, Sizes, Tensor, Type, Value, eval,
};

/// The most elements in a folded result.
const MAX_ELEMENTS: usize = 256;

/// Arithmetic on more complex symbolic dims is left to run time, so that they cannot grow without
/// bound.
const MAX_COMPLEXITY: usize = 100;

/// An operator without operands that gives the same result as `op`.
pub(crate) fn fold(graph: &Graph, op: &Op, operands: &[Value], results: &[Type]) -> Option<Op> {
    let [result] = results else { return None };
    let shape = result.static_shape()?;
    // An empty tensor can still have an axis that is too long to walk.
    let is_small =
        result.count().as_size()? <= MAX_ELEMENTS && shape.iter().all(|&size| size <= MAX_ELEMENTS);
    if !is_small
        || matches!(op, Op::Const(_) | Op::Param(_))
        || matches!(op.class(), Class::Dynamic(_))
    {
        return None;
    }
    let constant = |&operand: &Value| match &graph.producer(operand)?.op {
        Op::Const(constant) => Some(constant.value.clone()),
        _ => None,
    };
    if let Some(constants) = operands.iter().map(constant).collect() {
        return Some(
            ops::Const {
                value: run(op, constants, result)?,
            }
            .into(),
        );
    }
    if result.dtype.is_float() {
        return None;
    }
    let dims: Vec<Vec<Dim>> = operands
        .iter()
        .map(|&operand| known_sizes(graph, operand))
        .collect::<Option<_>>()?;
    let types: Vec<&Type> = operands.iter().map(|&operand| graph.ty(operand)).collect();
    let computed = if dims.iter().flatten().all(is_simple) {
        arithmetic(op, &dims, result)
    } else {
        None
    };
    let values = computed.or_else(|| movement(op, &dims, &types, result))?;
    Some(
        ops::SizeValues {
            dtype: result.dtype,
            shape,
            values,
        }
        .into(),
    )
}

fn is_simple(size: &Dim) -> bool {
    size.complexity() <= MAX_COMPLEXITY
}

/// The elements of `value`, if they are integers that follow from the sizes alone.
pub(crate) fn known_sizes(graph: &Graph, value: Value) -> Option<Vec<Dim>> {
    match &graph.producer(value)?.op {
        Op::SizeValues(sizes) => Some(sizes.values.clone()),
        Op::Const(ops::Const { value }) if !value.dtype().is_float() => value
            .ints()
            .into_iter()
            .map(|value| i64::try_from(value).ok().map(Dim::from))
            .collect(),
        _ => None,
    }
}

impl Graph {
    /// The one number that all elements of `value` are known to hold.
    pub fn scalar(&self, value: Value) -> Option<f64> {
        let node = self.producer(value)?;
        match &node.op {
            Op::Broadcast(_) => self.scalar(node.operands[0]),
            Op::Const(ops::Const { value }) => {
                let uniform =
                    (1..value.len()).all(|position| value.element(position) == value.element(0));
                let first = value.floats().first().copied().filter(|_| uniform)?;
                // Beyond 2^53 an `f64` would not stand for the integer exactly.
                (value.dtype().is_float() || first.abs() < 2_f64.powi(53)).then_some(first)
            }
            _ => None,
        }
    }
}

/// Evaluates `op` with no sizes bound. A fault is left for the run to report, which may never reach
/// this node.
fn run(op: &Op, operands: Vec<Tensor>, result: &Type) -> Option<Tensor> {
    let types: Vec<Type> = operands.iter().map(Tensor::ty).collect();
    let mut requirements = Default::default();
    op.infer(&types.iter().collect::<Vec<_>>(), &mut requirements)
        .ok()
        .filter(|_| requirements.0.is_empty())?;
    let operands: Vec<Datum> = operands.into_iter().map(Datum::Tensor).collect();
    let results = eval::evaluate_op(
        op,
        &operands,
        &[result],
        &mut Sizes::default(),
        &BTreeMap::new(),
    )
    .ok()?;
    results.first()?.tensor().ok().cloned()
}

fn arithmetic(op: &Op, operands: &[Vec<Dim>], result: &Type) -> Option<Vec<Dim>> {
    let decide = |left: &Dim, relation, right: &Dim| {
        let holds = Requirement {
            left: left.clone(),
            relation,
            right: right.clone(),
        }
        .decide()?;
        Some(Dim::from(i64::from(holds)))
    };
    let element = |at: usize| match (op, operands) {
        (Op::Cast(_), [x]) => match result.dtype {
            DType::I64 => Some(x[at].clone()),
            DType::I32 => unless_overflowing(x[at].clone(), DType::I32),
            _ => None,
        },
        (Op::Unary(ops::Unary { function }), [x]) => match function {
            UnaryFn::Neg => unless_overflowing(-&x[at], result.dtype),
            UnaryFn::Abs => Some(x[at].larger(&unless_overflowing(-&x[at], result.dtype)?)),
            _ => None,
        },
        (Op::Binary(ops::Binary { function }), [a, b]) => {
            binary(*function, &a[at], &b[at], result.dtype)
        }
        (Op::Compare(ops::Compare { comparison }), [a, b]) => match comparison {
            Comparison::Equal => decide(&a[at], Relation::Equal, &b[at]),
            Comparison::Less => decide(&(&a[at] + &Dim::ONE), Relation::AtMost, &b[at]),
            Comparison::AtMost => decide(&a[at], Relation::AtMost, &b[at]),
        },
        (Op::Select(_), [condition, a, b]) => {
            Some(if condition[at].as_const()? != 0 { a } else { b }[at].clone())
        }
        (Op::Reduce(ops::Reduce { reduction, .. }), [x]) if result.count().is(1) => {
            let combine = |a: Option<Dim>, b: Option<Dim>| {
                binary(reduction.combiner(), &a?, &b?, result.dtype)
            };
            x.iter().cloned().map(Some).reduce(combine)?
        }
        _ => None,
    };
    (0..result.count().as_size()?).map(element).collect()
}

/// `size`, unless its numbers are so large that `dtype` may wrap around at the smallest sizes. A
/// symbolic dim never wraps, so such arithmetic is left to run time.
fn unless_overflowing(size: Dim, dtype: DType) -> Option<Dim> {
    // In 64 bits the largest number is also what an overflow saturates to.
    let largest = if dtype == DType::I32 {
        i32::MAX.into()
    } else {
        i64::MAX - 1
    };
    (size.magnitude() <= largest as u64).then_some(size)
}

fn binary(function: BinaryFn, a: &Dim, b: &Dim, dtype: DType) -> Option<Dim> {
    if !is_simple(a) || !is_simple(b) {
        return None;
    }
    // Integer division truncates, which is rounding down only for these signs.
    let quotient = || match a.exact_div(b) {
        Some(exact) => Some(exact),
        None => (!b.is(0) && Dim::ZERO.is_at_most(b))
            .then(|| a.larger(&Dim::ZERO).floor_div(b) - (-a).larger(&Dim::ZERO).floor_div(b)),
    };
    match function {
        BinaryFn::Add => unless_overflowing(a + b, dtype),
        BinaryFn::Sub => unless_overflowing(a - b, dtype),
        BinaryFn::Mul => unless_overflowing(a * b, dtype),
        BinaryFn::Div => quotient(),
        BinaryFn::Rem => Some(a - &(&quotient()? * b)),
        BinaryFn::Max => Some(a.larger(b)),
        BinaryFn::Min => Some(a.smaller(b)),
        _ => None,
    }
}

/// Folds a data movement operator over symbolic elements: evaluates it on the elements' positions,
/// and then looks up the dim at each resulting position.
fn movement(op: &Op, operands: &[Vec<Dim>], types: &[&Type], result: &Type) -> Option<Vec<Dim>> {
    let moved = match op {
        Op::Concat(_) => operands.len(),
        Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice(_) | Op::Gather(_) => 1,
        _ => return None,
    };
    let mut table: Vec<&Dim> = Vec::new();
    let mut placeholders = Vec::new();
    for (index, (dims, ty)) in operands.iter().zip(types).enumerate() {
        let values: Vec<i128> = if index < moved {
            table.extend(dims);
            (table.len() - dims.len()..table.len())
                .map(|position| position as i128)
                .collect()
        } else {
            dims.iter()
                .map(|dim| dim.as_const().map(i128::from))
                .collect::<Option<_>>()?
        };
        placeholders.push(Tensor::from_ints(DType::I64, &ty.static_shape()?, values));
    }
    let positions = run(op, placeholders, &result.with_dtype(DType::I64))?.ints();
    Some(
        positions
            .into_iter()
            .map(|position| table[position as usize].clone())
            .collect(),
    )
}
