//! Fused expressions: chains of elementwise operators that run as one kernel, or as the epilogue of
//! a matmul, a convolution or a reduction.

use schwann_ir::ops::{Binary, BinaryFn, Cast, Unary, UnaryFn};
use schwann_ir::{DType, Op, Tensor};

/// Instructions whose last gives the result. An empty epilogue leaves the kernel's result as it is.
pub type Expression = Vec<Instruction>;

/// What an [`Instruction`] reads.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Source {
    /// An operand of the step. In an epilogue, operand 0 is the kernel's raw result.
    Operand(usize),
    /// A tensor of one element.
    Constant(Tensor),
    /// The result of the earlier instruction with this index.
    Result(usize),
}

impl Source {
    /// An `f32` constant.
    pub fn f32(value: f64) -> Self {
        Self::Constant(Tensor::from_floats(DType::F32, &[], [value]))
    }
}

/// One elementwise operator of an [`Expression`].
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Instruction {
    /// The operator.
    pub op: Op,
    /// The operator's operands, with their element types.
    pub sources: Vec<(Source, DType)>,
}

impl Instruction {
    /// `function(x)`, for an `x` of type `dtype`.
    pub fn unary(function: UnaryFn, dtype: DType, x: Source) -> Self {
        Self {
            op: Unary { function }.into(),
            sources: vec![(x, dtype)],
        }
    }

    /// `function(a, b)`, for operands of type `dtype`.
    pub fn binary(function: BinaryFn, dtype: DType, a: Source, b: Source) -> Self {
        Self {
            op: Binary { function }.into(),
            sources: vec![(a, dtype), (b, dtype)],
        }
    }

    /// Converts `x` from one element type to another.
    pub fn cast(x: Source, from: DType, to: DType) -> Self {
        Self {
            op: Cast { to }.into(),
            sources: vec![(x, from)],
        }
    }
}

/// The name of a kernel with an epilogue, such as `matmul+add+gelu`. `kernel` may be empty.
pub(crate) fn name_with(kernel: &str, epilogue: &[Instruction]) -> String {
    let mut name = kernel.to_owned();
    for instruction in epilogue {
        if !name.is_empty() {
            name.push('+');
        }
        name.push_str(instruction.op.mnemonic());
    }
    name
}
