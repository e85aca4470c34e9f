//! Random numbers in a model that is trained. They all follow from one input, so a step can be
//! repeated exactly.

use std::cell::Cell;
use std::f64::consts::TAU;

use schwann_ir::ops::{Comparison, Random, UnaryFn};
use schwann_ir::{Builder, DType, Dim, Expr, Type};

/// The name of that input, an `int64[]`.
pub const KEY: &str = "%key";

/// A standard normal number from two uniform ones.
pub fn box_muller([radius, angle]: [Expr<'_>; 2]) -> Expr<'_> {
    ((-radius + 1.0).unary(UnaryFn::Log) * -2.0).unary(UnaryFn::Sqrt)
        * (angle * TAU).unary(UnaryFn::Cos)
}

/// Hands out independent random numbers.
pub struct Draws<'g> {
    key: Expr<'g>,
    count: Cell<usize>,
}

impl<'g> Draws<'g> {
    /// Those from number `first` on of the input `key`, which is added to `builder` unless it has
    /// it.
    pub fn new(builder: &'g Builder, key: &str, first: usize) -> Self {
        let key = builder
            .input_named(key)
            .unwrap_or_else(|| builder.input(key, Type::new(DType::I64, [])));
        Self {
            key,
            count: Cell::new(first),
        }
    }

    /// `float32` from 0 up to 1.
    pub fn uniform(&self, shape: &[Dim]) -> Expr<'g> {
        let builder = self.key.builder();
        let turn = self.count.replace(self.count.get() + 1);
        builder.apply(
            Random {
                shape: shape.to_vec(),
            },
            &[self.key, builder.size(&turn.into())],
        )
    }

    /// Standard normal `float32`.
    pub fn normal(&self, shape: &[Dim]) -> Expr<'g> {
        box_muller([self.uniform(shape), self.uniform(shape)])
    }

    /// Booleans that hold with `probability`.
    pub fn coins(&self, probability: Expr<'g>, shape: &[Dim]) -> Expr<'g> {
        self.uniform(shape)
            .compare(Comparison::Less, probability.cast(DType::F32))
    }

    /// `x` with a share `rate` of its elements zeroed and the others raised to make up for them;
    /// and which those others are.
    pub fn dropout(&self, x: Expr<'g>, rate: f64) -> [Expr<'g>; 2] {
        if rate == 0.0 {
            return [
                x,
                x.builder().scalar(DType::Bool, 1.0).broadcast(&x.shape()),
            ];
        }
        let is_kept = self.coins(x.builder().scalar(DType::F32, 1.0 - rate), &x.shape());
        [
            is_kept.select(
                x * if rate < 1.0 {
                    (1.0 - rate).recip()
                } else {
                    0.0
                },
                x.scalar(0.0),
            ),
            is_kept,
        ]
    }
}
