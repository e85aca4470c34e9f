//! What a step can compute.

use schwann_ir::ops::{self, Reduction};
use schwann_ir::{DType, Dim, Op, Type};

use crate::fused::name_with;
use crate::{
    ByteBlocks, Communication, Contraction, Conv, Expression, Grid, MatMul, PackedMatMul,
    QuantizeMode,
};

/// A computation with everything decided except the sizes. Operand 0 is the output.
///
/// A back end gets only the variants that its own lowering emits, with the layouts that it asked
/// for, and those of the compiler's shared lowering: `Copy`, `Fused`, and the variant for each
/// operator that it supports and does not lower itself.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Compute {
    /// Copies the one input, which has the output's shape.
    Copy,
    /// Computes each element from the elements of the inputs at the same index.
    Fused(Expression),
    /// A matmul on strided operands.
    MatMul(MatMul),
    /// An [`ops::GroupedMatMul`]. The operands are those of a matmul by all matrices, with an output
    /// as wide as one of them, and then the group of each row.
    GroupedMatMul(Contraction),
    /// A convolution on strided operands.
    Conv(Conv),
    /// A reduction over trailing axes.
    Reduce(Reduce),
    /// Attention. The inputs are those of the operator.
    Attention(ops::Attention),
    /// The gradients of attention. The inputs are those of [`ops::AttentionBackward`].
    AttentionBackward(ops::Attention),
    /// The softmax of each row of the one input.
    Softmax,
    /// A layer norm or RMS norm. The inputs are `x`, the gain and the bias, in the output's shape.
    Norm(ops::Norm),
    /// The gradient of a norm. The inputs are `x`, the gain and the result's gradient, in the
    /// output's shape.
    NormBackward(ops::Norm),
    /// Cross entropy. The inputs are the logits and the labels.
    CrossEntropy,
    /// Turns block-quantized codes into `f32`. The output, the codes, the scales and the zero
    /// points each have a row for every block.
    Dequantize(ops::Dequantize),
    /// Gives a byte for each code of the one input, which has a row for every block.
    UnpackCodes {
        /// How the codes are stored.
        codes: ops::Dequantize,
        /// How far each level is shifted up in its byte.
        shift: usize,
    },
    /// Looks elements up by index. The table and the `int64` indices have the output's shape, and
    /// the table has one more axis at the end, which the indices select from.
    Gather,
    /// Writes the updates `[m, ..]`, operand 2, into the output `[n, ..]` at the entries that
    /// operand 1, `int64[m]`, names. With a reduction it combines them with what is there.
    Scatter(Option<Reduction>),
    /// Keeps a running total along the last axis.
    Scan(Reduction),
    /// Gives the stable order of the elements along the last axis, with NaN as the largest. In a
    /// top-k the output's rows are shorter than the input's, and get the start of that order.
    ArgSort {
        /// Whether the largest comes first.
        descending: bool,
    },
    /// Non-maximum suppression. The inputs are those of the operator.
    NonMaxSuppression,
    /// Random bits. The inputs are the seed and the counter.
    Random,
    /// Counts from 0, in `int64`.
    Iota,
    /// Gives the values of these symbolic sizes, in `int64`.
    Sizes(Vec<Dim>),
    /// A collective, a send or a receive.
    Communication(Communication),

    /// A matmul or convolution on packed panels.
    PackedMatMul(PackedMatMul),
    /// An [`ops::GroupedMatMul`] on packed panels. The inputs are those of a packed matmul with the
    /// groups as its batch axis, and then the group of each row. The output has no batch axis.
    PackedGroupedMatMul(PackedMatMul),
    /// Rounds the rows of a packed matmul's operand to integers.
    Quantize(QuantizeMode, Grid),
    /// Rounds the rows of a packed matmul's left operand to blocks of bytes.
    QuantizeBlocks(ByteBlocks),
    /// Attention over a paged KV cache, up to its last division. The inputs are those of the
    /// operator, and the output holds partial results for [`Compute::AttentionCombine`].
    PagedAttention {
        /// The operator.
        op: ops::Attention,
        /// Whether queries and probabilities may be rounded to the type of a `bfloat16` cache.
        may_round: bool,
    },
    /// Merges the partial results of [`Compute::PagedAttention`], and normalizes them.
    AttentionCombine(ops::EmptyRows),
    /// Applies [`ops::Hadamard`]. The inputs are those of the operator.
    Hadamard,
    /// Applies [`ops::QuantizeRows`] to the one input.
    QuantizeRows,
    /// Reduces `[points.., taps.., channels]` to `[points.., channels]`.
    Pool(Reduction),
    /// Sums the products of two inputs `[points.., taps.., channels]` over the taps, and applies
    /// an epilogue.
    DepthwiseConv(Expression),
    /// Winograd's input transform, from `[batch, height, width, channels]` to
    /// `[batch, tiles down, tiles across, points, channels]`.
    WinogradInput,
    /// Winograd's output transform, with an epilogue. After the transformed sums come the
    /// convolution's input and its filters, `[3, 3, inputs, outputs]`.
    WinogradOutput(Expression),
    /// Runs the IR's reference evaluator, for an operator or a type that has no kernel. All
    /// operands are dense.
    Reference {
        /// The operator.
        op: Op,
        /// The types of its operands.
        operands: Vec<Type>,
    },
}

// A computation with NaN for an attribute differs from itself, which only keeps steps from sharing
// it.
impl Eq for Compute {}

/// Reduces `[kept.., reduced..]` to `[kept..]`.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Reduce {
    /// How the terms are combined.
    pub reduction: Reduction,
    /// The type of the terms and of their totals.
    pub dtype: DType,
    /// The number of terms in each total.
    pub len: Dim,
    /// Computes the terms, from operands in their shape. If it is empty, the terms are operand 1.
    pub prologue: Expression,
    /// Finishes each total, which is its operand 0. Its other operands have the output's shape.
    pub epilogue: Expression,
    /// If set, the output has one more axis, with a partial total for every so many terms.
    pub split: Option<usize>,
}

impl Reduce {
    /// A reduction of `len` terms of operand 1, with nothing fused into it.
    pub fn new(reduction: Reduction, dtype: DType, len: Dim) -> Self {
        Self {
            reduction,
            dtype,
            len,
            prologue: Expression::new(),
            epilogue: Expression::new(),
            split: None,
        }
    }

    fn name(&self) -> String {
        let mut name = format!("reduce_{}", self.reduction);
        if !self.prologue.is_empty() {
            name += &format!("({})", name_with("", &self.prologue));
        }
        name_with(&name, &self.epilogue)
    }
}

impl Compute {
    /// A short description for profiles, such as `matmul+add+gelu`.
    pub fn name(&self) -> String {
        match self {
            Self::Copy => "copy".into(),
            Self::Fused(expression) => name_with("", expression),
            Self::MatMul(MatMul { contraction, .. }) => {
                contraction.name_as("matmul", contraction.format.name())
            }
            Self::Conv(conv) => {
                let arithmetic = conv.contraction.format.name();
                conv.contraction.name_as(conv.label(), arithmetic)
            }
            Self::Reduce(reduce) => reduce.name(),
            Self::Attention(_) | Self::PagedAttention { .. } => "attention".into(),
            Self::AttentionCombine(_) => "attention_combine".into(),
            Self::Hadamard => "hadamard".into(),
            Self::QuantizeRows => "quantize_rows".into(),
            Self::AttentionBackward(_) => "attention_backward".into(),
            Self::Softmax => "softmax".into(),
            Self::Norm(norm) => norm_name(norm).into(),
            Self::NormBackward(norm) => format!("{}_backward", norm_name(norm)),
            Self::CrossEntropy => "cross_entropy".into(),
            Self::Dequantize(_) => "dequantize".into(),
            Self::UnpackCodes { .. } => "unpack_codes".into(),
            Self::Gather => "gather".into(),
            Self::Scatter(_) => "scatter".into(),
            Self::Scan(reduction) => format!("scan_{reduction}"),
            Self::ArgSort { .. } => "argsort".into(),
            Self::NonMaxSuppression => "non_max_suppression".into(),
            Self::Random => "random".into(),
            Self::Iota => "iota".into(),
            Self::Sizes(_) => "sizes".into(),
            Self::Communication(communication) => communication.name(),
            Self::PackedMatMul(matmul) | Self::PackedGroupedMatMul(matmul) => matmul.name(),
            Self::GroupedMatMul(contraction) => {
                contraction.name_as("grouped_matmul", contraction.format.name())
            }
            Self::Quantize(QuantizeMode::NormalizedRows(norm), _) => {
                format!("{}+quantize", norm_name(norm))
            }
            Self::Quantize(QuantizeMode::Scales, _) => "row_scales".into(),
            Self::Quantize(..) | Self::QuantizeBlocks(_) => "quantize".into(),
            Self::Pool(reduction) => format!("pool_{reduction}"),
            Self::DepthwiseConv(epilogue) => name_with("depthwise_conv", epilogue),
            Self::WinogradInput => "winograd_input".into(),
            Self::WinogradOutput(epilogue) => name_with("winograd_output", epilogue),
            Self::Reference { op, .. } => format!("reference {}", op.mnemonic()),
        }
    }

    /// Whether an input may be the very elements of the output.
    pub fn works_in_place(&self) -> bool {
        matches!(self, Self::Fused(_))
    }

    /// Whether the result depends only on the operands, so that frozen operands give a frozen one.
    pub fn is_pure(&self) -> bool {
        !matches!(
            self,
            Self::Sizes(_)
                | Self::Communication(_)
                | Self::Reference {
                    op: Op::SizeValues(_),
                    ..
                }
        )
    }

    /// Whether some values of the operands make the step fail, such as an index out of range.
    pub fn can_fail(&self) -> bool {
        match self {
            Self::Fused(expression) => expression
                .iter()
                .any(|instruction| instruction.op.can_fail(instruction.sources[0].1)),
            Self::Gather
            | Self::GroupedMatMul(_)
            | Self::PackedGroupedMatMul(_)
            | Self::Scatter(_)
            | Self::CrossEntropy
            | Self::Attention(_)
            | Self::PagedAttention { .. }
            | Self::Communication(_)
            | Self::Reference { .. } => true,
            Self::Copy
            | Self::MatMul(_)
            | Self::Conv(_)
            | Self::Reduce(_)
            | Self::AttentionBackward(_)
            | Self::AttentionCombine(_)
            | Self::Hadamard
            | Self::QuantizeRows
            | Self::Softmax
            | Self::Norm(_)
            | Self::NormBackward(_)
            | Self::Dequantize(_)
            | Self::UnpackCodes { .. }
            | Self::Scan(_)
            | Self::ArgSort { .. }
            | Self::NonMaxSuppression
            | Self::Random
            | Self::Iota
            | Self::Sizes(_)
            | Self::PackedMatMul(_)
            | Self::Quantize(..)
            | Self::QuantizeBlocks(_)
            | Self::Pool(_)
            | Self::DepthwiseConv(_)
            | Self::WinogradInput
            | Self::WinogradOutput(_) => false,
        }
    }
}

fn norm_name(norm: &ops::Norm) -> &'static str {
    if norm.centered {
        "layer_norm"
    } else {
        "rms_norm"
    }
}
