//! The families of CPUs that plans are made for.

/// What the 32-bit words of a product's operands hold. A word's elements are neighbours along the
/// depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factors {
    /// One `f32`.
    F32,
    /// Two `bf16`, summed in `f32`.
    Bf16,
    /// Two `i16`, summed in `i32`, which wraps.
    I16,
    /// Four `u8` on the left and four `i8` on the right, summed in `i32`, which wraps.
    Bytes,
    /// Likewise, with `i8` on both sides.
    SignedBytes,
}

impl Factors {
    /// The elements in a word.
    pub fn per_word(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 | Self::I16 => 2,
            Self::Bytes | Self::SignedBytes => 4,
        }
    }
}

/// A family of CPUs, whether or not this machine belongs to it. It decides how weights are packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Plain Rust, for any CPU.
    Portable,
    /// 64-bit Arm.
    Neon,
    /// With dot products of bytes.
    NeonDot,
    /// With matrix products of bytes.
    NeonI8mm,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// With AVX-VNNI as well.
    Avx2Vnni,
    /// x86-64 with AVX-512 F, DQ and BW.
    Avx512,
    /// With VNNI as well.
    Avx512Vnni,
    /// With VNNI and BF16 as well.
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

    /// The `f32` in a vector.
    pub fn lanes(self) -> usize {
        match self {
            Self::Portable | Self::Neon | Self::NeonDot | Self::NeonI8mm => 4,
            Self::Avx2 | Self::Avx2Vnni => 8,
            Self::Avx512 | Self::Avx512Vnni | Self::Avx512Bf16 => 16,
        }
    }

    /// The columns in a panel of a product's right operand: the width of the register tile.
    pub fn panel_width(self) -> usize {
        // AVX2 has 16 registers, and the others 32.
        self.lanes()
            * if matches!(self, Self::Portable | Self::Avx2 | Self::Avx2Vnni) {
                2
            } else {
                4
            }
    }

    /// Whether its products of `i16` are faster than those of `f32`. NEON multiplies four of either
    /// at a time.
    pub fn has_fast_pairs(self) -> bool {
        self.lanes() > 4
    }

    /// Whether they are twice as fast.
    pub fn has_fused_pairs(self) -> bool {
        self.dot(Factors::I16) == Some(Dot::FusedPairs)
    }

    /// The factors for bytes that its products take, if any.
    pub fn bytes(self) -> Option<Factors> {
        [Factors::Bytes, Factors::SignedBytes]
            .into_iter()
            .find(|&factors| self.multiplies(factors))
    }

    /// Whether its products take these factors.
    pub fn multiplies(self, factors: Factors) -> bool {
        self.dot(factors).is_some()
    }

    pub(crate) fn dot(self, factors: Factors) -> Option<Dot> {
        let has_vnni = matches!(self, Self::Avx2Vnni | Self::Avx512Vnni | Self::Avx512Bf16);
        match factors {
            Factors::F32 => Some(Dot::Floats),
            Factors::Bf16 => (self == Self::Avx512Bf16).then_some(Dot::BrainPairs),
            Factors::I16 => Some(if has_vnni {
                Dot::FusedPairs
            } else {
                Dot::Pairs
            }),
            Factors::Bytes if self == Self::NeonI8mm => Some(Dot::Blocks),
            Factors::SignedBytes => (self == Self::NeonDot).then_some(Dot::SignedQuads),
            // The older instruction for bytes saturates.
            Factors::Bytes => has_vnni.then_some(Dot::Quads),
        }
    }
}

/// The instructions that add the products of two words to a sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Dot {
    Floats,
    /// [`Factors::I16`], by a multiplication and an addition.
    Pairs,
    /// [`Factors::I16`], by VNNI.
    FusedPairs,
    Quads,
    SignedQuads,
    /// [`Factors::Bytes`], for two words each of two rows and of two columns. The lanes hold the
    /// first row's two sums, and then the second's. A CPU that has it has `Quads` too.
    Blocks,
    BrainPairs,
}
