//! Tries a graph out: seeded inputs, and the measure of error that artifacts store and tests share.

use fastrand::Rng;

use crate::{DType, Datum, Graph, Sizes, Tensor};

/// Floats between -2 and 2; booleans and integers that are 0 or 1, and so valid as masks and
/// indices.
pub fn random_tensor(dtype: DType, shape: &[usize], rng: &mut Rng) -> Tensor {
    let draw = |_| {
        if dtype.is_float() {
            rng.f64() * 4.0 - 2.0
        } else {
            f64::from(rng.bool())
        }
    };
    Tensor::from_floats(dtype, shape, (0..shape.iter().product()).map(draw))
}

/// Random tensors for the inputs of `graph`. `size` picks the value of each symbol.
pub fn random_inputs(graph: &Graph, rng: &mut Rng, size: impl Fn(&mut Rng) -> usize) -> Vec<Datum> {
    let mut sizes = Sizes::default();
    let input = |port: &crate::Port| {
        let ty = graph.ty(port.value);
        for symbol in ty.shape.iter().flat_map(|dim| dim.symbols()) {
            sizes.set(
                symbol,
                sizes.get(symbol).unwrap_or_else(|| size(rng) as i64),
            );
        }
        Datum::Tensor(random_tensor(
            ty.dtype,
            &ty.eval_shape(&sizes).expect("a possible shape"),
            rng,
        ))
    };
    graph.inputs().iter().map(input).collect()
}

/// The relative L2 distance of `actual` from `expected` (absolute where that is zero). It is
/// infinite if the two differ in type, in any integer, or in any element that is not finite.
pub fn distance(actual: &Datum, expected: &Datum) -> f64 {
    let pair = |(actual, expected): (&Tensor, &Tensor)| {
        if actual.ty() != expected.ty() || !expected.dtype().is_float() {
            return if actual == expected {
                0.0
            } else {
                f64::INFINITY
            };
        }
        let mut error = 0.0;
        let mut norm = 0.0;
        for (a, e) in actual.floats().into_iter().zip(expected.floats()) {
            if a.is_finite() && e.is_finite() {
                error += (a - e) * (a - e);
                norm += e * e;
            } else if a != e && !(a.is_nan() && e.is_nan()) {
                return f64::INFINITY;
            }
        }
        f64::sqrt(if norm > 0.0 { error / norm } else { error })
    };
    let actual = actual.contents();
    let expected = expected.contents();
    if actual.len() == expected.len() {
        actual.iter().zip(expected).map(pair).fold(0.0, f64::max)
    } else {
        f64::INFINITY
    }
}
