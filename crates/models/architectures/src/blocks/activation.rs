//! The activation functions of feed-forward layers.

use schwann_checkpoint::{Config, Result};
use schwann_ir::Expr;
use schwann_ir::ops::{Gelu, Swish};

#[derive(Clone, Copy)]
pub enum Activation {
    Gelu,
    TanhGelu,
    Relu,
    Swish,
}

impl Activation {
    /// The names that transformers has for the functions.
    const NAMES: [(&str, Self); 7] = [
        ("gelu", Self::Gelu),
        ("gelu_fast", Self::TanhGelu),
        ("gelu_new", Self::TanhGelu),
        ("gelu_pytorch_tanh", Self::TanhGelu),
        ("relu", Self::Relu),
        ("silu", Self::Swish),
        ("swish", Self::Swish),
    ];

    pub fn read(config: &Config, key: &str, default: &str) -> Result<Self> {
        config.choice(key, default, &Self::NAMES)
    }

    pub fn apply(self, x: Expr<'_>) -> Expr<'_> {
        match self {
            Self::Gelu => x.builder().apply(Gelu { tanh: false }, &[x]),
            Self::TanhGelu => x.builder().apply(Gelu { tanh: true }, &[x]),
            Self::Relu => x.max(x.scalar(0.0)),
            Self::Swish => x.builder().apply(Swish { hard: false }, &[x]),
        }
    }
}
