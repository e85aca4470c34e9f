//! Measures the arithmetic limit of a core.

use std::hint::black_box;
use std::time::Instant;

use crate::simd::{Isa, Simd, Vector, dispatch};

/// The `f32` operations per second of one core that does nothing but multiply-adds with `isa`, each
/// counting as two. Takes a few tens of milliseconds.
pub fn peak_flops(isa: Isa) -> f64 {
    let trial = |_| {
        let start = Instant::now();
        let flops = dispatch!(isa, |simd| multiply_add(simd));
        flops as f64 / start.elapsed().as_secs_f64()
    };
    (0..20).map(trial).fold(0.0, f64::max)
}

#[inline(always)]
fn multiply_add<S: Simd>(simd: S) -> usize {
    /// Enough independent sums to fill two pipelines of latency 5.
    const CHAINS: usize = 12;
    const ROUNDS: usize = 500_000;
    let (factor, addend) = black_box((simd.splat(0.5), simd.splat(1.0)));
    let mut sums = black_box([addend; CHAINS]);
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = sum.mul_add(factor, addend);
        }
    }
    let mut total = addend;
    for sum in sums {
        total = total + sum;
    }
    black_box(total);
    2 * S::LANES * CHAINS * ROUNDS
}
