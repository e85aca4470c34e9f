//! Matmuls and convolutions: on operands with any strides, or on packed panels.

use schwann_ir::ops;

use crate::fused::name_with;
use crate::{ByteBlocks, Expression};

/// What the operands of a matmul or a convolution are rounded to. Sums always have 32 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Format {
    /// No rounding.
    #[default]
    F32,
    /// `bfloat16`.
    Bf16,
    /// `float16`.
    Fp16,
    /// TensorFloat-32: `float32` with 10 bits of mantissa. Ties round away from zero.
    Tf32,
    /// `float8_e4m3fn`, with a scale for each row. The compiler puts the scaling and the rounding
    /// into the graph, so a back end finds `f32` operands that this type holds exactly.
    Fp8E4M3,
    /// 16-bit integers, with a scale for each row.
    Int16,
    /// 8-bit integers, with a scale for each row, after a rotation.
    Int8,
    /// Whatever the back end finds fastest for the layer, of the formats with at least 16 bits, or
    /// in blocks of bytes if its weights come so. It is a request, which no step holds.
    Auto,
}

impl Format {
    /// Every format.
    pub const ALL: [Format; 8] = [
        Self::F32,
        Self::Bf16,
        Self::Fp16,
        Self::Tf32,
        Self::Fp8E4M3,
        Self::Int16,
        Self::Int8,
        Self::Auto,
    ];

    /// The name that users write.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Fp16 => "fp16",
            Self::Tf32 => "tf32",
            Self::Fp8E4M3 => "fp8_e4m3",
            Self::Int16 => "int16",
            Self::Int8 => "int8",
            Self::Auto => "auto",
        }
    }

    /// The inverse of [`Format::name`].
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.name() == name)
    }
}

/// What a [`MatMul`] and a [`Conv`] have in common: their arithmetic and their epilogue.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Contraction {
    /// What the operands are rounded to, which is a format of floats.
    pub format: Format,
    /// Whether the format was chosen for speed alone, so that operands beyond its range have to be
    /// scaled into it.
    pub keeps_range: bool,
    /// If the right operand is stored in fewer bits, how many. Below 16 it comes as the three
    /// operands of a [`Dequantize`](ops::Dequantize) that gives `[N, at least K]`.
    pub weight_bits: Option<usize>,
    /// The table of levels of that dequantization, if it has one.
    pub weight_levels: Option<ops::Levels>,
    /// Finishes each sum, which is its operand 0. Its other operands have the output's shape.
    pub epilogue: Expression,
    /// How many instructions at the start of the epilogue only apply scales. Names leave them out.
    pub scaling_len: usize,
}

impl Contraction {
    /// The dequantization of the right operand, if that is quantized.
    pub fn weight_codes(&self) -> Option<ops::Dequantize> {
        let bits = self.weight_bits.filter(|&bits| bits < 16)?;
        let levels = self.weight_levels;
        Some(ops::Dequantize { bits, levels })
    }

    /// The name for profiles, if `kernel` computes it in `arithmetic`.
    pub fn name_as(&self, kernel: &str, arithmetic: &str) -> String {
        let mut name = kernel.to_owned();
        if arithmetic != Format::F32.name() {
            name += &format!("_{arithmetic}");
        }
        if let Some(bits) = self.weight_bits {
            name += &format!("_w{bits}");
        }
        name_with(&name, &self.epilogue[self.scaling_len..])
    }
}

/// Makes `[batch.., M.., N]` of `[batch.., M.., K..]` and `[batch.., N, K..]`, with any strides.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct MatMul {
    /// The number of batch axes.
    pub batch_axes: usize,
    /// The arithmetic and the epilogue.
    pub contraction: Contraction,
}

/// A convolution. The output and the first two inputs are those of the operator, with any strides.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Conv {
    /// The strides, dilations and groups.
    pub op: ops::Conv,
    /// Whether there are several groups, of one input channel each.
    pub is_depthwise: bool,
    /// For each spatial axis, the zeros that stand before and after the input. It is empty if the
    /// input comes padded.
    pub padding: Vec<[usize; 2]>,
    /// The arithmetic and the epilogue.
    pub contraction: Contraction,
}

impl Conv {
    /// What profiles call it, before its arithmetic and its epilogue.
    pub fn label(&self) -> &'static str {
        if self.is_depthwise {
            "depthwise_conv"
        } else {
            "conv"
        }
    }
}

/// A GEMM over 32-bit words, whose right operand is packed into panels. The operands are:
///
/// - the output, `[batch.., M.., N]`, of `f32` or `i32` with contiguous rows;
/// - the left operand, `[batch.., M.., K..]`, with any strides, so it may be windows of an image;
/// - the right operand, as [`RightLayout`] says;
/// - the operands of the epilogue, in the shape of the output.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct PackedMatMul {
    /// What profiles call it, such as `matmul` or `conv`.
    pub label: &'static str,
    /// How the right operand is stored.
    pub right: RightLayout,
    /// Finishes each sum, which is its operand 0.
    pub epilogue: Expression,
    /// How many instructions at the start of the epilogue only apply scales. Names leave them out.
    pub scaling_len: usize,
}

impl PackedMatMul {
    /// One on packed panels, without an epilogue.
    pub fn new(label: &'static str, dot_type: DotType) -> Self {
        Self {
            label,
            right: RightLayout::Panels(dot_type),
            epilogue: Expression::new(),
            scaling_len: 0,
        }
    }

    pub(crate) fn name(&self) -> String {
        use RightLayout::{Blocks, Encoded, Panels, Strided};
        let suffix = match self.right {
            Encoded(WeightEncoding::Bf16 | WeightEncoding::F16) => "_w16",
            Encoded(WeightEncoding::Codes { bits, .. }) => &format!("_w{bits}"),
            Encoded(WeightEncoding::Pairs { bits, .. }) => &format!("_int16_w{bits}"),
            Blocks { codes, .. } => &format!("_int8_w{}", codes.bits),
            Strided | Panels(DotType::F32) => "",
            Panels(DotType::Bf16) => "_bf16",
            Panels(DotType::I16) => "_int16",
            Panels(DotType::Bytes | DotType::SignedBytes) => "_int8",
        };
        let kernel = format!("{}{suffix}", self.label);
        name_with(&kernel, &self.epilogue[self.scaling_len..])
    }
}

/// How the right operand of a [`PackedMatMul`] is stored.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum RightLayout {
    /// As dense panels `[batch.., panels, K, width]` of words. The width is a whole number of
    /// vectors, and the last panel's spare columns may hold anything.
    Panels(DotType),
    /// As panels of narrow weights, which the kernel dequantizes. Their scales follow as operands.
    Encoded(WeightEncoding),
    /// As panels of block-quantized codes, for 8-bit dot products.
    Blocks {
        /// The layout of both operands.
        format: ByteBlocks,
        /// Whether the blocks have offsets.
        has_offsets: bool,
        /// How the codes are stored, in 4 to 8 bits.
        codes: ops::Dequantize,
    },
    /// As `[batch.., K, N]` of `f32` with any strides. The kernel packs one block at a time.
    Strided,
}

/// What the 32-bit words of a packed matmul's operands hold. A word's elements are neighbours along
/// K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DotType {
    /// One `f32`.
    F32,
    /// Two `bf16`, summed in `f32`.
    Bf16,
    /// Two `i16`, summed in `i32`, which wraps.
    I16,
    /// Four `u8` on the left and four `i8` on the right, summed in `i32`, which wraps.
    Bytes,
    /// Four `i8` on both sides, summed in `i32`, which wraps.
    SignedBytes,
}

impl DotType {
    /// The elements in a word.
    #[inline]
    pub fn per_word(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 | Self::I16 => 2,
            Self::Bytes | Self::SignedBytes => 4,
        }
    }
}

/// How weights that stay narrow in memory are stored in their panels.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum WeightEncoding {
    /// The panels hold `bfloat16`.
    Bf16,
    /// The panels hold `float16`.
    F16,
    /// The panels hold bytes, each with the codes of neighbours along K, as for
    /// [`ops::Dequantize`]. The scales and the zero points follow as two more operands,
    /// `[batch.., panels, blocks, width]`.
    Codes {
        /// The bits in each code.
        bits: usize,
        /// The codes that share a scale.
        block: usize,
    },
    /// For dot products of [`DotType::I16`]. Each entry of a panel is 32 bits of neighbouring
    /// codes, which stand for `(code / 2^(bits - 1) - 1) * scale + offset`. The scales and any
    /// offsets follow, as for `Codes` but in `int16`.
    Pairs {
        /// The bits in each code: 4 or 8.
        bits: usize,
        /// The words that share a scale. They make whole entries.
        block: usize,
        /// Whether there are offsets.
        has_offsets: bool,
    },
}

impl WeightEncoding {
    /// The number of operands that follow the panels.
    #[inline(always)]
    pub fn extra_operands(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 0,
            Self::Codes { .. } => 2,
            Self::Pairs { has_offsets, .. } => 1 + usize::from(has_offsets),
        }
    }

    /// What the weights are dequantized to.
    #[inline(always)]
    pub fn dot_type(self) -> DotType {
        match self {
            Self::Bf16 | Self::F16 | Self::Codes { .. } => DotType::F32,
            Self::Pairs { .. } => DotType::I16,
        }
    }

    /// The bits that are stored for each dequantized word.
    #[inline(always)]
    pub fn bits_per_word(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 16,
            Self::Codes { bits, .. } => bits,
            Self::Pairs { bits, .. } => 2 * bits,
        }
    }
}
