//! Transcendental functions on vectors, accurate to a few units in the last place. NaN stays NaN.
//!
//! The polynomials are weighted minimax fits; each comment gives the interval and the largest error
//! of the fit.

use std::f32::consts::{FRAC_1_PI, FRAC_2_PI, FRAC_2_SQRT_PI, FRAC_PI_2, LOG2_E, SQRT_2};

use schwann_ir::ops::Gelu;

use crate::simd::Vector;

/// `coefficients[0] + coefficients[1] * x + ..`
#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = x.splat(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, x.splat(coefficients[power]));
    }
    sum
}

/// `2^fraction * 2^whole`. On [0, 1] the relative error is 8e-8.
#[inline(always)]
fn exp2_of_parts<V: Vector>(whole: V, fraction: V) -> V {
    polynomial(
        fraction,
        [
            1.0,
            0.693_151_3,
            0.240_164_44,
            0.055_799_94,
            0.009_016_997,
            0.001_867_145_9,
        ],
    )
    .scale(whole)
}

/// `2^x` for `x <= 0`, with zero in place of a subnormal result.
#[inline(always)]
pub(crate) fn exp2_of_negative<V: Vector>(x: V) -> V {
    let x = x.at_least(x.splat(-127.0));
    let whole = x.floor();
    exp2_of_parts(whole, x - whole)
}

/// A result that may be subnormal is first computed this many powers of two higher, and then
/// rounded once.
const HEADROOM: f32 = 24.0;
const WITHOUT_HEADROOM: f32 = 1.0 / (1 << 24) as f32;

/// `2^x` for `x <= 0`, down to the smallest subnormal.
#[inline(always)]
pub(crate) fn subnormal_exp2_of_negative<V: Vector>(x: V) -> V {
    let x = x.at_least(x.splat(-127.0 - HEADROOM));
    let whole = x.floor();
    exp2_of_parts(whole + x.splat(HEADROOM), x - whole) * x.splat(WITHOUT_HEADROOM)
}

/// The whole part and the fraction of `x / ln 2`.
#[inline(always)]
fn in_powers_of_two<V: Vector>(x: V) -> (V, V) {
    // ln 2 in two parts; the first has so few bits that its product with a whole exponent is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let whole = (x * x.splat(LOG2_E)).floor();
    let rest = whole.mul_add(x.splat(-LN_2[1]), whole.mul_add(x.splat(-LN_2[0]), x));
    (whole, rest * x.splat(LOG2_E))
}

#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    let (whole, fraction) = in_powers_of_two(x.at_least(x.splat(-104.5)).at_most(x.splat(89.0)));
    let zero = x.splat(0.0);
    let raised = exp2_of_parts(whole + x.if_less(zero, x.splat(HEADROOM), zero), fraction);
    raised * x.if_less(zero, x.splat(WITHOUT_HEADROOM), x.splat(1.0))
}

/// `1 + e^x`, in which a subnormal power would be lost anyway.
#[inline(always)]
fn one_plus_exp<V: Vector>(x: V) -> V {
    let (whole, fraction) = in_powers_of_two(x.at_least(x.splat(-88.0)).at_most(x.splat(89.0)));
    x.splat(1.0) + exp2_of_parts(whole, fraction)
}

#[inline(always)]
pub(crate) fn sigmoid<V: Vector>(x: V) -> V {
    x.splat(1.0) / one_plus_exp(x.splat(0.0) - x)
}

#[inline(always)]
pub(crate) fn swish<V: Vector>(x: V) -> V {
    x / one_plus_exp(x.splat(0.0) - x)
}

#[inline(always)]
pub(crate) fn hard_swish<V: Vector>(x: V) -> V {
    x * ((x + x.splat(3.0)) * x.splat(1.0 / 6.0))
        .at_least(x.splat(0.0))
        .at_most(x.splat(1.0))
}

#[inline(always)]
pub(crate) fn tanh<V: Vector>(x: V) -> V {
    // Near zero the quotient cancels. On [-0.5, 0.5] the relative error is 2e-8.
    let small = x * polynomial(
        x * x,
        [1.0, -0.333_331_5, 0.133_259_86, -0.053_052_9, 0.017_256_863],
    );
    let large = x.splat(1.0) - x.splat(2.0) / one_plus_exp(x + x);
    x.abs().if_less(x.splat(0.5), small, large)
}

/// Beyond this, [`normal_tail`] is zero, and further out its polynomial would rise again.
const TAIL_END: f32 = 16.0;

/// The probability that a standard normal exceeds `x`, for `x` from 0 to [`TAIL_END`]. The absolute
/// error, even when multiplied by `x`, is 2e-7.
#[inline(always)]
fn normal_tail<V: Vector>(x: V) -> V {
    let log2 = [
        -1.0,
        -1.151_121_9,
        -0.459_041_54,
        -0.053_027_66,
        0.007_823_5,
        -6.893_401e-4,
        2.386_148e-5,
    ];
    exp2_of_negative(polynomial(x, log2))
}

#[inline(always)]
pub(crate) fn erf<V: Vector>(x: V) -> V {
    // On [-0.75, 0.75] the relative error is 2e-9.
    let series = [
        FRAC_2_SQRT_PI,
        -0.376_126_2,
        0.112_833_93,
        -0.026_835_432,
        0.005_115_977_5,
        -6.761_063e-4,
    ];
    let small = x * polynomial(x * x, series);
    let tail = normal_tail((x.abs() * x.splat(SQRT_2)).at_most(x.splat(TAIL_END)));
    let large = tail.mul_add(x.splat(-2.0), x.splat(1.0));
    x.abs().if_less(
        x.splat(0.75),
        small,
        x.if_less(x.splat(0.0), x.splat(0.0) - large, large),
    )
}

#[inline(always)]
pub(crate) fn gelu<V: Vector>(x: V) -> V {
    let distance = x.abs().at_most(x.splat(TAIL_END));
    x.at_least(x.splat(0.0)) - distance * normal_tail(distance)
}

#[inline(always)]
pub(crate) fn gelu_tanh<V: Vector>(x: V) -> V {
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    let slope = -2.0 * FRAC_2_PI.sqrt();
    x / one_plus_exp(x * polynomial(x * x, [slope, slope * Gelu::CUBIC as f32]))
}

#[inline(always)]
pub(crate) fn gelu_derivative<V: Vector>(x: V) -> V {
    const DENSITY_AT_ZERO: f32 = FRAC_2_SQRT_PI / (2.0 * SQRT_2);
    let distance = x.abs().at_most(x.splat(TAIL_END));
    let density =
        exp2_of_negative(distance * distance * x.splat(-LOG2_E / 2.0)) * x.splat(DENSITY_AT_ZERO);
    let on_the_left = normal_tail(distance) - distance * density;
    x.if_less(x.splat(0.0), on_the_left, x.splat(1.0) - on_the_left)
}

#[inline(always)]
pub(crate) fn gelu_tanh_derivative<V: Vector>(x: V) -> V {
    let scale = 2.0 * FRAC_2_PI.sqrt();
    let cubic = Gelu::CUBIC as f32;
    let gate = sigmoid(x * polynomial(x * x, [scale, scale * cubic]));
    gate + x * gate * (x.splat(1.0) - gate) * polynomial(x * x, [scale, 3.0 * scale * cubic])
}

/// Up to this magnitude [`sine`] is accurate.
pub(crate) const SINE_RANGE: f32 = 8192.0;

/// The sine of `x`, or its cosine if `is_cosine`.
#[inline(always)]
pub(crate) fn sine<V: Vector>(x: V, is_cosine: bool) -> V {
    // π in four parts; the first three have so few bits that their products with the turns are
    // exact.
    const PI: [f32; 4] = [
        201.0 / 64.0,
        2029.0 / 2_097_152.0,
        1297.0 / 8_589_934_592.0,
        5.126_688e-12,
    ];
    // Taylor's series. On [-π/2, π/2] the error is 6e-8.
    const SERIES: [f32; 6] = [
        1.0,
        -1.0 / 6.0,
        1.0 / 120.0,
        -1.0 / 5040.0,
        1.0 / 362_880.0,
        -1.0 / 39_916_800.0,
    ];
    let shift = if is_cosine { 0.5 } else { 0.0 };
    // The nearest zero is `half_turns - shift` times π.
    let half_turns = x.mul_add(x.splat(FRAC_1_PI), x.splat(0.5 + shift)).floor();
    let mut rest = x;
    for part in PI {
        rest = (half_turns - x.splat(shift)).mul_add(x.splat(-part), rest);
    }
    let is_odd = (half_turns * x.splat(0.5))
        .floor()
        .mul_add(x.splat(-2.0), half_turns);
    // Beyond this the sine rounds to 1, which the series misses by a bit.
    let at_peak = x.splat(FRAC_PI_2 - 1.0 / 4096.0);
    let peak = rest.if_less(x.splat(0.0), x.splat(-1.0), x.splat(1.0));
    let sine = at_peak.if_less(rest.abs(), peak, rest * polynomial(rest * rest, SERIES));
    sine * is_odd.mul_add(x.splat(-2.0), x.splat(1.0))
}
