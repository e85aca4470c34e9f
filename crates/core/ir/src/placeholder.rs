//! What a [`Builder`] yields after a type error.
//!
//! The code that builds a graph goes on until it next checks for an error, and it indexes the
//! shapes that it expects. So a placeholder has the rank that was asked for. Its sizes are all 1,
//! which no arithmetic can overflow.

use crate::{Builder, DType, Dim, Expr, Op, Type};

impl Builder {
    pub(crate) fn placeholder(&self, rank: usize) -> Expr<'_> {
        Expr::new(
            self,
            self.state
                .borrow_mut()
                .graph
                .define(Type::new(DType::F32, vec![Dim::ONE; rank]), None),
        )
    }
}

/// The rank of the one result of `op`, had its operands suited it.
pub(crate) fn intended_rank(op: &Op, operands: &[Expr]) -> usize {
    let rank = |index: usize| operands.get(index).map_or(0, |operand| operand.rank());
    match op {
        Op::Const(op) => op.value.shape().len(),
        Op::Param(op) => op.ty.rank(),
        Op::Receive(op) => op.ty.rank(),
        Op::SequenceConstruct(op) => op.ty.rank(),
        Op::SizeValues(op) => op.shape.len(),
        Op::Reshape(op) => op.shape.len(),
        Op::Broadcast(op) => op.shape.len(),
        Op::Random(op) => op.shape.len(),
        Op::ConcatFromSequence(op) => op.shape.len(),
        Op::Iota(_) | Op::NonZero(_) => 1,
        Op::SequenceLength(_) => 0,
        Op::Windows(_) => rank(0) + 1,
        Op::Gather(_) => rank(0).saturating_sub(1) + rank(1),
        Op::SplitToSequence(op) => rank(0).saturating_sub(op.unstacks.into()),
        Op::NonMaxSuppression(_) | Op::Dequantize(_) => rank(1),
        _ => rank(0),
    }
}
