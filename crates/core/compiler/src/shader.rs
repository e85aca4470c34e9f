//! What a plan asks of a GPU. The back end writes the code.
//!
//! Operand 0 is the output. Every operand may have any strides.

use schwann_cpu::Instruction;
use schwann_ir::ops::{self, BinaryFn, Reduction, ScanReduction, UnaryFn, Update};
use schwann_ir::{DType, Dim, Graph, Node, Op, Value};

use crate::Format;

/// What a GPU has, of the things that differ between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Abilities {
    /// Arithmetic on `int64`. Moving those, and using them as indices, needs none.
    pub int64: bool,
    /// Units that multiply tiles of `float16`.
    pub tensor_cores: bool,
}

/// A computation for a GPU, with everything but the sizes decided.
#[derive(Clone, Debug)]
pub enum Shader {
    /// Copies its input.
    Copy,
    /// Computes each element from those of its inputs at the same index.
    Map(Vec<Instruction>),
    /// See there.
    Reduce(Reduce),
    /// See there.
    Product(Product),
    /// Of each row of its input.
    Softmax,
    /// The inputs are `x`, the gain and the bias, in the shape of the output.
    Norm(ops::Norm),
    /// The inputs are `x`, the gain and the gradient, in the shape of the output.
    NormBackward(ops::Norm),
    /// The inputs are those of the operator.
    CrossEntropy,
    /// Likewise.
    Attention(ops::Attention),
    /// Likewise.
    Dequantize(ops::Dequantize),
    /// Likewise.
    Random,
    /// The operands are those of [`schwann_cpu::Gather`].
    Gather,
    /// The operands are those of [`schwann_cpu::Scatter`].
    Scatter(Option<Reduction>),
    /// Keeps a running total along the last axis.
    Scan(Reduction),
    /// Counts from 0.
    Iota,
    /// Gives the values of these sizes.
    Sizes(Vec<Dim>),
}

/// Reduces `[kept.., reduced..]` to `[kept..]`.
#[derive(Clone, Debug)]
pub struct Reduce {
    /// How.
    pub reduction: Reduction,
    /// The type of the terms and of their totals.
    pub dtype: DType,
    /// The number of terms in each.
    pub len: Dim,
    /// Gives the terms, from operands in their shape. If it is empty, they are operand 1.
    pub prologue: Vec<Instruction>,
    /// Finishes each total, which is its operand 0, with operands in the shape of the output.
    pub epilogue: Vec<Instruction>,
    /// If there is one, the output has one more axis, with a total for each stretch of so many
    /// terms.
    pub stretch: Option<usize>,
}

/// Makes `[batch.., rows.., columns]` of `[batch.., rows.., depth..]` and
/// `[batch.., columns, depth..]`.
#[derive(Clone, Debug)]
pub struct Product {
    /// `matmul`, `conv` or `depthwise_conv`.
    pub label: &'static str,
    /// The number of batch axes.
    pub batch_axes: usize,
    /// What the factors are rounded to: one of the formats of floats.
    pub format: Format,
    /// Whether the format was chosen for speed alone, so that factors beyond its range have to be
    /// scaled into it.
    pub keeps_range: bool,
    /// If the right factor is stored in fewer bits, how many. Below 16 it is the three operands of
    /// a [`Dequantize`](ops::Dequantize) that gives `[columns, at least the depth]`.
    pub weight_bits: Option<usize>,
    /// Finishes each sum, which is its operand 0, with operands in the shape of the output.
    pub epilogue: Vec<Instruction>,
    /// The first instructions of the epilogue that only undo a scaling, and are left out of its
    /// name.
    pub unnamed: usize,
}

impl Shader {
    /// A short description for profiles.
    pub fn name(&self) -> String {
        match self {
            Self::Map(formula) => mnemonics(formula).collect::<Vec<_>>().join("+"),
            Self::Reduce(Reduce {
                reduction,
                prologue,
                epilogue,
                ..
            }) => {
                let terms = (!prologue.is_empty())
                    .then(|| format!("({})", Self::Map(prologue.clone()).name()));
                followed_by(
                    format!("reduce_{reduction}{}", terms.unwrap_or_default()),
                    epilogue,
                )
            }
            Self::Product(product) => product.name_as(product.label, product.format.name()),
            Self::Norm(norm) => if norm.centered {
                "layer_norm"
            } else {
                "rms_norm"
            }
            .into(),
            Self::NormBackward(norm) => Self::Norm(norm.clone()).name() + "_gradient",
            Self::Scan(reduction) => format!("running_{reduction}"),
            Self::Copy => "copy".into(),
            Self::Softmax => "softmax".into(),
            Self::CrossEntropy => "cross_entropy".into(),
            Self::Attention(_) => "attention".into(),
            Self::Dequantize(_) => "dequantize".into(),
            Self::Random => "random".into(),
            Self::Gather => "gather".into(),
            Self::Scatter(_) => "scatter".into(),
            Self::Iota => "iota".into(),
            Self::Sizes(_) => "sizes".into(),
        }
    }
}

impl Product {
    /// Its name, if `kernel` computes it in `arithmetic`.
    pub fn name_as(&self, kernel: &str, arithmetic: &str) -> String {
        let arithmetic = (arithmetic != Format::F32.name()).then(|| arithmetic.into());
        let parts = [
            Some(kernel.into()),
            arithmetic,
            self.weight_bits.map(|bits| format!("w{bits}")),
        ];
        followed_by(
            parts
                .into_iter()
                .flatten()
                .collect::<Vec<String>>()
                .join("_"),
            &self.epilogue[self.unnamed..],
        )
    }
}

fn mnemonics(formula: &[Instruction]) -> impl Iterator<Item = &'static str> {
    formula.iter().map(|instruction| instruction.op.mnemonic())
}

fn followed_by(kernel: String, epilogue: &[Instruction]) -> String {
    mnemonics(epilogue).fold(kernel, |name, next| name + "+" + next)
}

impl Abilities {
    /// Whether `node` can be lowered to shaders.
    pub(crate) fn can_run(self, graph: &Graph, node: &Node) -> bool {
        use DType::*;
        let dtype = |value: &Value| graph.ty(*value).dtype;
        let mut values = node.operands.iter().chain(&node.results);
        let Some(result) = node.results.first().map(dtype) else {
            return false;
        };
        let has_totals = matches!(result, F32 | I32 | Bool) || result == I64 && self.int64;
        match &node.op {
            Op::Const(_)
            | Op::Param(_)
            | Op::Iota(_)
            | Op::Dequantize(_)
            | Op::Detach(_)
            | Op::CopyToParallelRegion(_) => true,
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Broadcast(_)
            | Op::Slice(_)
            | Op::Windows(_) => true,
            Op::Pad(_) | Op::Concat(_) | Op::Gather(_) | Op::Reinterpret(_) => true,
            Op::SizeValues(_) => result == I64,
            Op::Random(_) => self.int64,
            // The built-in forms of these are too rough.
            Op::Unary(unary)
                if matches!(
                    unary.function,
                    UnaryFn::Asin | UnaryFn::Acos | UnaryFn::Atan
                ) =>
            {
                false
            }
            Op::Binary(binary) if binary.function == BinaryFn::Pow => false,
            Op::Binary(binary) if binary.function == BinaryFn::Rem && result.is_float() => false,
            op if op.is_elementwise() => values.all(|value| match dtype(value) {
                F32 | F16 | BF16 | Bool | I8 | U8 | I16 | U16 | I32 | U32 => true,
                other => other == I64 && self.int64,
            }),
            Op::Scatter(scatter) => scatter.update == Update::Replace || has_totals,
            Op::Scan(scan) => scan.reduction != ScanReduction::LogSumExp && has_totals,
            Op::Reduce(_) => has_totals,
            Op::MatMul(_) | Op::Conv(_) => matches!(result, F32 | I32),
            Op::Softmax(_)
            | Op::Norm(_)
            | Op::NormBackward(_)
            | Op::CrossEntropy(_)
            | Op::Attention(_) => result == F32,
            _ => false,
        }
    }
}
