//! Random numbers in a model that is trained. They all follow from one input, the RNG key, so a
//! training step can be repeated exactly.

use std::cell::Cell;
use std::f64::consts::TAU;

use schwann_ir::ops::{Comparison, Random, UnaryFn};
use schwann_ir::{Builder, DType, Dim, Expr, Type};

/// The name of the RNG key input, an `int64[]`.
pub const KEY: &str = "%key";

/// A standard normal number from two uniform ones.
pub fn box_muller<'g>(radius: Expr<'g>, angle: Expr<'g>) -> Expr<'g> {
    ((-radius + 1.0).unary(UnaryFn::Log) * -2.0).unary(UnaryFn::Sqrt)
        * (angle * TAU).unary(UnaryFn::Cos)
}

/// Makes independent random tensors from one key, by giving each the next counter.
pub struct RandomSource<'g> {
    key: Expr<'g>,
    count: Cell<usize>,
}

impl<'g> RandomSource<'g> {
    /// A source whose counters start at `first`. The input named `key` is added to `builder` if it
    /// is not there yet.
    pub fn new(builder: &'g Builder, key: &str, first: usize) -> Self {
        let key = builder
            .input_named(key)
            .unwrap_or_else(|| builder.input(key, Type::new(DType::I64, [])));
        Self {
            key,
            count: Cell::new(first),
        }
    }

    /// Uniform `float32` in [0, 1).
    pub fn uniform(&self, shape: &[Dim]) -> Expr<'g> {
        let builder = self.key.builder();
        let counter = self.count.replace(self.count.get() + 1);
        builder.apply(
            Random {
                shape: shape.to_vec(),
            },
            &[self.key, builder.size(&counter.into())],
        )
    }

    /// Standard normal `float32`.
    pub fn normal(&self, shape: &[Dim]) -> Expr<'g> {
        box_muller(self.uniform(shape), self.uniform(shape))
    }

    /// Booleans that hold with `probability`.
    pub fn bernoulli(&self, probability: Expr<'g>, shape: &[Dim]) -> Expr<'g> {
        self.uniform(shape)
            .compare(Comparison::Less, probability.cast(DType::F32))
    }

    /// Inverted dropout of `x` with probability `rate`, and the mask of the kept elements.
    pub fn dropout(&self, x: Expr<'g>, rate: f64) -> [Expr<'g>; 2] {
        if rate == 0.0 {
            return [
                x,
                x.builder().scalar(DType::Bool, 1.0).broadcast(&x.shape()),
            ];
        }
        let is_kept = self.bernoulli(x.builder().scalar(DType::F32, 1.0 - rate), &x.shape());
        let scale = if rate < 1.0 {
            (1.0 - rate).recip()
        } else {
            0.0
        };
        [is_kept.select(x * scale, x.scalar(0.0)), is_kept]
    }
}
