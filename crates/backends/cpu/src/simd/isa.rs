//! Choosing an instruction set at run time.

use std::fmt;

use super::Target;
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub struct Isa(pub(crate) Token, pub(crate) Target);

#[derive(Clone, Copy)]
pub(crate) enum Token {
    Portable(Portable<4, 2>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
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
            #[cfg(target_arch = "aarch64")]
            Token::Neon($simd) => $simd.vectorize(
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
    const PORTABLE: Self = Self(Token::Portable(Portable), Target::Portable);

    /// Every instruction set of this CPU, from the slowest to the fastest.
    pub fn available() -> Vec<Isa> {
        Target::ALL.into_iter().filter_map(Self::detect).collect()
    }

    fn detect(target: Target) -> Option<Isa> {
        #[cfg(target_arch = "x86_64")]
        {
            let vnni = is_x86_feature_detected!("avx512vnni");
            let bf16 = is_x86_feature_detected!("avx512bf16");
            let avx2 = Avx2::detect().map(Token::Avx2);
            let avx512 = Avx512::detect().map(Token::Avx512);
            let token = match target {
                Target::Portable | Target::Neon | Target::NeonDot | Target::NeonI8mm => None,
                Target::Avx2 => avx2,
                Target::Avx2Vnni => avx2.filter(|_| is_x86_feature_detected!("avxvnni")),
                Target::Avx512 => avx512,
                Target::Avx512Vnni => avx512.filter(|_| vnni),
                Target::Avx512Bf16 => avx512.filter(|_| vnni && bf16),
            };
            if let Some(token) = token {
                return Some(Self(token, target));
            }
        }
        #[cfg(target_arch = "aarch64")]
        {
            let has_extensions = match target {
                Target::Neon => true,
                Target::NeonDot => std::arch::is_aarch64_feature_detected!("dotprod"),
                Target::NeonI8mm => std::arch::is_aarch64_feature_detected!("i8mm"),
                _ => false,
            };
            if let Some(neon) = Neon::detect().filter(|_| has_extensions) {
                return Some(Self(Token::Neon(neon), target));
            }
        }
        (target == Target::Portable).then_some(Self::PORTABLE)
    }

    /// The fastest instruction set of this CPU that is no faster than `cap`.
    pub fn best_within(cap: Target) -> Isa {
        Self::available()
            .into_iter()
            .rfind(|isa| isa.1 as u8 <= cap as u8)
            .unwrap_or(Self::PORTABLE)
    }

    /// The target whose plans run with this instruction set.
    pub fn target(self) -> Target {
        self.1
    }
}

impl fmt::Debug for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.target().name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Simd;

    #[test]
    fn targets_describe_their_vectors() {
        fn tile<S: Simd>(_: S) -> [usize; 2] {
            [S::LANES, S::LANES * S::TILE_VECTORS]
        }
        for isa in Isa::available() {
            assert_eq!(
                dispatch!(isa, |simd| tile(simd)),
                [isa.target().lanes(), isa.target().panel_width()]
            );
        }
    }
}
