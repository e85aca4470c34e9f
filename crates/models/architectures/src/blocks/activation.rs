//! The functions between the two halves of a feed-forward layer.

use schwann_ir::Expr;
use schwann_ir::ops::{Gelu, Swish};

use schwann_checkpoint::Config;
use schwann_checkpoint::Result;

#[derive(Clone, Copy)]
pub enum Activation {
    Gelu,
    TanhGelu,
    Relu,
    Swish,
}

impl Activation {
    /// By the names that transformers has for them.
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
