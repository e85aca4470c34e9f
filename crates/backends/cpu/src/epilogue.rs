//! Splits a kernel's epilogue into post-ops, which run on its sums in registers, and a tail, which
//! the interpreter of fused expressions runs on the stored output.

use std::sync::Arc;

use schwann_ir::ops::{Attention, BinaryFn};
use schwann_ir::{DType, Op};

use crate::simd::Vector;
use crate::{F32, FusedExpression, Instruction, Layout, Source};

/// Work on the finished sums while they are still in registers. An operand is named by its index,
/// and has contiguous rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PostOp {
    Add(usize),
    /// Adds an attention bias. Where the bias is below [`Attention::MASKED`] it replaces the sum.
    Mask(usize),
    Mul(usize),
    /// Multiplies each row by its one element of the operand.
    ScaleRows(usize),
    Scale(f32),
    AtLeast(f32),
    AtMost(f32),
    /// Adds an operand of `i32` to sums of `i32`.
    AddIntegers(usize),
    /// Converts the sums from `i32` to `f32`.
    Convert,
}

/// Carries out a post-op. `$each!(operand, |sum, at, lanes| ..)` must visit each sum, with the
/// place of its vector in that operand and the number of its valid lanes;
/// `$each!(operand, row: |sum, at| ..)` with the start of its row.
macro_rules! apply_post_op {
    ($simd:ident, $post_op:expr, $each:ident) => {{
        use $crate::simd::Vector as _;
        match $post_op {
            PostOp::Add(operand) => $each!(operand, |sum, at, lanes| {
                *sum = *sum + $simd.load_upto(at, lanes)
            }),
            PostOp::Mul(operand) => $each!(operand, |sum, at, lanes| {
                *sum = *sum * $simd.load_upto(at, lanes)
            }),
            PostOp::Mask(operand) => $each!(operand, |sum, at, lanes| {
                *sum = $crate::epilogue::mask(*sum, $simd.load_upto(at, lanes))
            }),
            PostOp::ScaleRows(operand) => $each!(operand, row: |sum, at| {
                *sum = *sum * $simd.splat(at.read_unaligned())
            }),
            PostOp::Scale(by) => $each!(0, row: |sum, _at| *sum = *sum * $simd.splat(by)),
            PostOp::AtLeast(floor) => $each!(0, row: |sum, _at| {
                *sum = sum.at_least($simd.splat(floor))
            }),
            PostOp::AtMost(ceiling) => $each!(0, row: |sum, _at| {
                *sum = sum.at_most($simd.splat(ceiling))
            }),
            PostOp::AddIntegers(operand) => $each!(operand, |sum, at, lanes| {
                *sum = sum.add_integers($simd.load_upto(at, lanes))
            }),
            PostOp::Convert => $each!(0, row: |sum, _at| *sum = sum.integers_as_floats()),
        }
    }};
}
pub(crate) use apply_post_op;

/// The result of [`PostOp::Mask`].
#[inline(always)]
pub(crate) fn mask<V: Vector>(sum: V, bias: V) -> V {
    bias.if_less(bias.splat(Attention::MASKED as f32), bias, sum + bias)
}

/// One way to split an epilogue: a chain of post-ops, and the fused expression that finishes it.
#[derive(Debug)]
pub(crate) struct Epilogue {
    pub post_ops: Vec<PostOp>,
    pub tail: Arc<FusedExpression>,
}

/// Every split of an epilogue, from the one with no post-ops to the one with the most.
#[derive(Debug)]
pub(crate) struct EpilogueSplits(Vec<Epilogue>);

impl EpilogueSplits {
    pub fn new(expression: &FusedExpression) -> Self {
        let instructions = expression.instructions();
        let mut post_ops = Vec::new();
        let mut splits = vec![Epilogue {
            post_ops: Vec::new(),
            tail: expression.clone().into(),
        }];
        for (index, instruction) in instructions.iter().enumerate() {
            let sums = index
                .checked_sub(1)
                .map_or(Source::Operand(0), Source::Result);
            let rest = &instructions[index + 1..];
            // A post-op overwrites the sums, so nothing later may need them.
            let overwrites = rest
                .iter()
                .flat_map(|later| &later.sources)
                .any(|(source, _)| *source == sums);
            if overwrites {
                break;
            }
            let Some(post_op) = as_post_op(instruction, &sums) else {
                break;
            };
            post_ops.push(post_op);
            let tail =
                FusedExpression::new(rest.iter().map(|later| renumbered(later, index)).collect());
            splits.push(Epilogue {
                post_ops: post_ops.clone(),
                tail: tail.into(),
            });
        }
        Self(splits)
    }

    /// The split with the most post-ops that suit the layouts of their operands.
    pub fn best_for(&self, operands: &[Layout]) -> Epilogue {
        self.0[0].tail.assert_fits(operands);
        let has_rows = |operand: usize| {
            operands[operand].stride_from_end(1) == F32 || operands[operand].size_from_end(1) == 1
        };
        let fitted = |post_op: &PostOp| match *post_op {
            PostOp::Mul(operand) if operands[operand].stride_from_end(1) == 0 => {
                Some(PostOp::ScaleRows(operand))
            }
            PostOp::Add(operand) | PostOp::Mul(operand) | PostOp::AddIntegers(operand)
                if !has_rows(operand) =>
            {
                None
            }
            post_op => Some(post_op),
        };
        let post_ops: Vec<PostOp> = self.0[self.0.len() - 1]
            .post_ops
            .iter()
            .map_while(fitted)
            .collect();
        Epilogue {
            tail: self.0[post_ops.len()].tail.clone(),
            post_ops,
        }
    }
}

/// `instruction` as a post-op on `sums`, if there is one for it.
fn as_post_op(instruction: &Instruction, sums: &Source) -> Option<PostOp> {
    let (binary, a, b, dtype) = match (&instruction.op, &instruction.sources[..]) {
        (Op::Cast(cast), [(x, DType::I32)]) if x == sums && cast.to == DType::F32 => {
            return Some(PostOp::Convert);
        }
        (Op::Binary(binary), [(a, dtype), (b, _)]) => (binary, a, b, *dtype),
        _ => return None,
    };
    let other = if a == sums {
        b
    } else if b == sums {
        a
    } else {
        return None;
    };
    match (binary.function, other) {
        (_, Source::Operand(0) | Source::Result(_)) => None,
        (BinaryFn::Add, &Source::Operand(operand)) if dtype == DType::I32 => {
            Some(PostOp::AddIntegers(operand))
        }
        _ if dtype != DType::F32 => None,
        (BinaryFn::Add, &Source::Operand(operand)) => Some(PostOp::Add(operand)),
        (BinaryFn::Mul, &Source::Operand(operand)) => Some(PostOp::Mul(operand)),
        (function, Source::Constant(value)) => {
            let value = value.floats()[0] as f32;
            match function {
                _ if value.is_nan() => None,
                BinaryFn::Mul => Some(PostOp::Scale(value)),
                BinaryFn::Max => Some(PostOp::AtLeast(value)),
                BinaryFn::Min => Some(PostOp::AtMost(value)),
                _ => None,
            }
        }
        _ => None,
    }
}

/// `instruction` in an expression that starts after instruction `last`, whose result is then in the
/// output.
fn renumbered(instruction: &Instruction, last: usize) -> Instruction {
    let mut renumbered = instruction.clone();
    for (source, _) in &mut renumbered.sources {
        if let Source::Result(index) = *source {
            *source = index
                .checked_sub(last + 1)
                .map_or(Source::Operand(0), Source::Result);
        }
    }
    renumbered
}
