//! What passes and back ends need to know of an operator, so that they keep no lists of their own.
//!
//! The matches here have no wildcard: a new operator does not compile until it has its properties.

use super::{BinaryFn, Op, UnaryFn};
use crate::DType;

/// What kind of work an operator is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A constant or a weight, which only names some memory.
    Data,
    /// Its result is a strided view of its operand.
    View,
    /// Its result is assembled by copying.
    Copy,
    /// Each element of its result depends only on the operands' elements at the same index.
    Elementwise,
    /// It sums products over an axis. These operators hold most of a model's arithmetic.
    Contraction,
    /// It sends or receives, so it must happen exactly once in each run.
    Communication,
    /// It holds regions, works on containers, gives sizes that depend on data, or is the user's
    /// own.
    Dynamic,
    /// Any other kernel: a reduction, a lookup, a sort or a generator.
    Kernel,
}

/// What an operator does with `float16` and `bfloat16` operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HalfFloats {
    /// It moves or converts them, and does no arithmetic.
    Moves,
    /// It does arithmetic, which only gains if the operands come unrounded.
    Computes,
    /// It makes a decision, so it has to see the rounded values.
    Decides,
}

impl Op {
    /// What kind of work the operator is.
    pub fn kind(&self) -> Kind {
        use Op::*;
        match self {
            Const(_) | Param(_) => Kind::Data,
            Reshape(_) | Transpose(_) | Broadcast(_) | Slice(_) | Windows(_) => Kind::View,
            Reinterpret(_) | Detach(_) | CopyToParallelRegion(_) => Kind::View,
            Pad(_) | Concat(_) => Kind::Copy,
            Unary(_) | Binary(_) | Compare(_) | Select(_) | Cast(_) => Kind::Elementwise,
            Gelu(_) | GeluDerivative(_) | Swish(_) => Kind::Elementwise,
            MatMul(_) | Conv(_) | Attention(_) | AttentionBackward(_) => Kind::Contraction,
            GroupedMatMul(_) => Kind::Contraction,
            AllReduce(_) | AllGather(_) | ReduceScatter(_) | AllToAll(_) => Kind::Communication,
            CollectiveBroadcast(_) | SendTo(_) | Receive(_) => Kind::Communication,
            If(_) | Loop(_) | NonZero(_) | BindDims(_) | RngCounter(_) | Custom(_) => Kind::Dynamic,
            SequenceConstruct(_) | SequenceAppend(_) | SequenceInsert(_) | SequenceErase(_) => {
                Kind::Dynamic
            }
            SequenceAt(_) | SequenceLength(_) | ConcatFromSequence(_) | SplitToSequence(_) => {
                Kind::Dynamic
            }
            SizeValues(_) | Iota(_) | Random(_) | Assert(_) => Kind::Kernel,
            Gather(_) | Scatter(_) | ArgSort(_) | NonMaxSuppression(_) => Kind::Kernel,
            Reduce(_) | Scan(_) | Softmax(_) | Norm(_) | NormBackward(_) => Kind::Kernel,
            CrossEntropy(_) | Dequantize(_) | Hadamard(_) | QuantizeRows(_) => Kind::Kernel,
        }
    }

    /// Whether the operator is of [`Kind::Elementwise`].
    pub fn is_elementwise(&self) -> bool {
        self.kind() == Kind::Elementwise
    }

    /// Whether the operator is of [`Kind::Communication`].
    pub fn communicates(&self) -> bool {
        self.kind() == Kind::Communication
    }

    /// Whether the operator is of [`Kind::Dynamic`].
    pub fn is_dynamic(&self) -> bool {
        self.kind() == Kind::Dynamic
    }

    /// What the operator does with 16-bit floats.
    pub fn half_floats(&self) -> HalfFloats {
        use HalfFloats::{Computes, Decides, Moves};
        use Op::*;
        match self {
            Unary(unary) => match unary.function {
                UnaryFn::Floor | UnaryFn::Ceil | UnaryFn::Round => Decides,
                _ => Computes,
            },
            Compare(_) | ArgSort(_) => Decides,
            Binary(_) | Select(_) | Gelu(_) | GeluDerivative(_) | Swish(_) => Computes,
            MatMul(_) | Conv(_) | Attention(_) | AttentionBackward(_) => Computes,
            Reduce(_) | Scan(_) | Softmax(_) | Norm(_) | NormBackward(_) => Computes,
            CrossEntropy(_) | AllReduce(_) | ReduceScatter(_) => Computes,
            GroupedMatMul(_) | Hadamard(_) | QuantizeRows(_) => Computes,
            Const(_) | Param(_) | SizeValues(_) | Iota(_) | Random(_) | Assert(_) => Moves,
            Cast(_) | Reinterpret(_) | Dequantize(_) | Detach(_) | CopyToParallelRegion(_) => Moves,
            Reshape(_) | Transpose(_) | Broadcast(_) | Slice(_) | Windows(_) => Moves,
            Pad(_) | Concat(_) | Gather(_) | Scatter(_) | NonMaxSuppression(_) => Moves,
            AllGather(_) | AllToAll(_) | CollectiveBroadcast(_) | SendTo(_) | Receive(_) => Moves,
            If(_) | Loop(_) | NonZero(_) | BindDims(_) | RngCounter(_) | Custom(_) => Moves,
            SequenceConstruct(_) | SequenceAppend(_) | SequenceInsert(_) | SequenceErase(_) => {
                Moves
            }
            SequenceAt(_) | SequenceLength(_) | ConcatFromSequence(_) | SplitToSequence(_) => Moves,
        }
    }

    /// Whether some values make the operator fail, if its first operand has type `dtype`.
    pub fn can_fail(&self, dtype: DType) -> bool {
        use Op::*;
        match self {
            Binary(binary) => {
                dtype.is_integer() && matches!(binary.function, BinaryFn::Div | BinaryFn::Rem)
            }
            Gather(_) | Scatter(_) | CrossEntropy(_) | Attention(_) | Assert(_) => true,
            GroupedMatMul(_) => true,
            AllReduce(_) | AllGather(_) | ReduceScatter(_) | AllToAll(_) => true,
            CollectiveBroadcast(_) | SendTo(_) | Receive(_) => true,
            If(_) | Loop(_) | NonZero(_) | BindDims(_) | RngCounter(_) | Custom(_) => true,
            SequenceConstruct(_) | SequenceAppend(_) | SequenceInsert(_) | SequenceErase(_) => true,
            SequenceAt(_) | SequenceLength(_) | ConcatFromSequence(_) | SplitToSequence(_) => true,
            Const(_) | Param(_) | SizeValues(_) | Iota(_) | Random(_) => false,
            Reshape(_) | Transpose(_) | Broadcast(_) | Slice(_) | Windows(_) => false,
            Reinterpret(_) | Detach(_) | CopyToParallelRegion(_) | Pad(_) | Concat(_) => false,
            Unary(_) | Compare(_) | Select(_) | Cast(_) | Dequantize(_) => false,
            Gelu(_) | GeluDerivative(_) | Swish(_) | Softmax(_) | Norm(_) | NormBackward(_) => {
                false
            }
            MatMul(_) | Conv(_) | AttentionBackward(_) | Reduce(_) | Scan(_) => false,
            ArgSort(_) | NonMaxSuppression(_) | Hadamard(_) | QuantizeRows(_) => false,
        }
    }
}
