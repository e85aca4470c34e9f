//! Choosing an instruction set at run time.

use std::fmt;
use std::sync::LazyLock;

use super::Simd;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};

/// A family of CPUs, whether or not this machine belongs to it. It decides how weights are packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Plain Rust, for any CPU.
    Portable,
    /// 64-bit Arm, which runs the portable kernels.
    Neon,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// x86-64 with AVX-512 F and DQ.
    Avx512,
}

impl Target {
    /// Every target, from the narrowest vectors to the widest.
    pub const ALL: [Target; 4] = [Self::Portable, Self::Neon, Self::Avx2, Self::Avx512];

    /// The name that users write.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    /// The inverse of [`Target::name`].
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|target| target.name() == name)
    }

    /// The `f32` in a vector.
    pub fn lanes(self) -> usize {
        match self {
            Self::Portable | Self::Neon => 4,
            Self::Avx2 => 8,
            Self::Avx512 => 16,
        }
    }

    /// The columns in a panel of a product's right operand: the width of the register tile.
    pub fn panel_width(self) -> usize {
        self.lanes() * if self == Self::Avx512 { 4 } else { 2 }
    }
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub struct Isa(pub(crate) Token);

#[derive(Clone, Copy)]
pub(crate) enum Token {
    Portable(Portable<4, 2>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

/// Evaluates `$body` with `$simd` bound to the token of `$isa`, and with its instructions enabled.
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {{
        use $crate::simd::{Simd as _, Token};
        match $isa.0 {
            Token::Portable($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
        }
    }};
}
pub(crate) use dispatch;

impl Isa {
    /// Every instruction set of this CPU, from the slowest to the fastest.
    pub fn available() -> Vec<Isa> {
        let tokens = [
            Some(Token::Portable(Portable)),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Token::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Token::Avx512),
        ];
        tokens.into_iter().flatten().map(Isa).collect()
    }

    /// The fastest instruction set of this CPU whose vectors are no wider than those of `cap`.
    pub fn best_within(cap: Target) -> Isa {
        let allowed = Self::available().into_iter().rfind(|isa| isa.target().lanes() <= cap.lanes());
        allowed.unwrap_or(Isa(Token::Portable(Portable)))
    }

    /// The target that packs for it.
    pub fn target(self) -> Target {
        fn checked<S: Simd>(_: S, target: Target) -> Target {
            assert_eq!((S::LANES, S::LANES * S::TILE_VECTORS), (target.lanes(), target.panel_width()));
            target
        }
        match self.0 {
            Token::Portable(simd) => checked(simd, Target::Portable),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(simd) => checked(simd, Target::Avx2),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(simd) => checked(simd, Target::Avx512),
        }
    }
}

impl fmt::Debug for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.target().name())
    }
}

/// The size of one core's second cache.
pub(crate) fn second_cache_bytes() -> usize {
    const MODEST: usize = 512 << 10;
    // Asked once, since under a hypervisor the question takes microseconds.
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        if let kilobytes @ 128.. = std::arch::x86_64::__cpuid(0x8000_0006).ecx >> 16 {
            return kilobytes as usize * 1024;
        }
        MODEST
    });
    *BYTES
}

/// Runs `work` with subnormal floats taken as zero, then restores the thread's mode. Many x86 cores are a hundred
/// times slower on subnormals, which real weights do hold.
pub fn with_subnormals_flushed<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    let _mode = super::x86::FlushSubnormals::enter();
    work()
}
