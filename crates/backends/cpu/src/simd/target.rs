//! The families of CPUs that plans are made for.

use crate::DotType;

/// A family of CPUs, whether or not this machine belongs to it. It decides how weights are packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Plain Rust, for any CPU.
    Portable,
    /// 64-bit Arm.
    Neon,
    /// NEON with the dot product extension (`sdot`).
    NeonDot,
    /// NEON with the int8 matrix multiply extension (`usmmla`).
    NeonI8mm,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// AVX2 with AVX-VNNI.
    Avx2Vnni,
    /// x86-64 with AVX-512 F, DQ and BW.
    Avx512,
    /// AVX-512 with VNNI.
    Avx512Vnni,
    /// AVX-512 with VNNI and BF16.
    Avx512Bf16,
}

impl Target {
    /// Every target, from the slowest to the fastest.
    pub const ALL: [Target; 9] = [
        Self::Portable,
        Self::Neon,
        Self::NeonDot,
        Self::NeonI8mm,
        Self::Avx2,
        Self::Avx2Vnni,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Avx512Bf16,
    ];

    /// The name that users write.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::NeonDot => "neon-dotprod",
            Self::NeonI8mm => "neon-i8mm",
            Self::Avx2 => "avx2",
            Self::Avx2Vnni => "avx2-vnni",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Avx512Bf16 => "avx512-bf16",
        }
    }

    /// The inverse of [`Target::name`].
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|target| target.name() == name)
    }

    /// The number of `f32` in a vector.
    pub fn lanes(self) -> usize {
        match self {
            Self::Portable | Self::Neon | Self::NeonDot | Self::NeonI8mm => 4,
            Self::Avx2 | Self::Avx2Vnni => 8,
            Self::Avx512 | Self::Avx512Vnni | Self::Avx512Bf16 => 16,
        }
    }

    /// NR: the columns in a panel of a GEMM's right operand, and in the microkernel's tile.
    pub fn panel_width(self) -> usize {
        // AVX2 has 16 registers, and the others 32.
        let has_16_registers = matches!(self, Self::Portable | Self::Avx2 | Self::Avx2Vnni);
        self.lanes() * if has_16_registers { 2 } else { 4 }
    }

    /// Whether GEMM is faster in `i16` than in `f32`. NEON multiplies four of either
    /// at a time.
    pub fn has_fast_int16(self) -> bool {
        self.lanes() > 4
    }

    /// The form of 8-bit operands that its GEMM takes, if any.
    pub fn int8_dot_type(self) -> Option<DotType> {
        [DotType::Bytes, DotType::SignedBytes]
            .into_iter()
            .find(|&dot_type| self.multiplies(dot_type))
    }

    /// The dot product for [`ByteBlocks`](schwann_plan::ByteBlocks), if it has one.
    pub(crate) fn block_dot(self) -> Option<Dot> {
        let exact = self.int8_dot_type().and_then(|dot_type| self.dot(dot_type));
        exact.or(matches!(self, Self::Avx2 | Self::Avx512).then_some(Dot::U6I8))
    }

    /// Whether its GEMM takes operands of this form.
    pub fn multiplies(self, dot_type: DotType) -> bool {
        self.dot(dot_type).is_some()
    }

    pub(crate) fn dot(self, dot_type: DotType) -> Option<Dot> {
        let has_vnni = matches!(self, Self::Avx2Vnni | Self::Avx512Vnni | Self::Avx512Bf16);
        match dot_type {
            DotType::F32 => Some(Dot::F32),
            DotType::Bf16 => (self == Self::Avx512Bf16).then_some(Dot::Bf16),
            DotType::I16 => Some(if has_vnni { Dot::I16Vnni } else { Dot::I16 }),
            DotType::Bytes if self == Self::NeonI8mm => Some(Dot::I8mm),
            DotType::SignedBytes => {
                matches!(self, Self::NeonDot | Self::NeonI8mm).then_some(Dot::I8)
            }
            // Without VNNI there is only `vpmaddubsw`, which saturates.
            DotType::Bytes => has_vnni.then_some(Dot::U8I8),
        }
    }
}

/// The instruction that multiplies two words and adds the result to a sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Dot {
    /// A fused multiply-add.
    F32,
    /// [`DotType::I16`], by `vpmaddwd` and `vpaddd`, or by `smlal` on Arm.
    I16,
    /// [`DotType::I16`], by `vpdpwssd`.
    I16Vnni,
    /// [`DotType::Bytes`], by `vpdpbusd`, or by `usdot` on Arm.
    U8I8,
    /// Unsigned bytes below 64 times signed ones, by `vpmaddubsw`, two words at a time. With so few
    /// bits, four products add up in an `i16`.
    U6I8,
    /// [`DotType::SignedBytes`], by `sdot`.
    I8,
    /// [`DotType::Bytes`], by `usmmla`, which takes two words each of two rows and of two columns.
    /// The lanes hold the first row's two sums, and then the second's. A CPU that has it has `U8I8`
    /// too.
    I8mm,
    /// [`DotType::Bf16`], by `vdpbf16ps`.
    Bf16,
}
