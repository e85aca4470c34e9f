// Functions of floats, to a few units in the last place. The built-in ones may be off by 2^-11, or
// overflow on the way. The polynomials are those of the CPU's kernels.

const LOG2_E = 1.442695;
const CUBIC = 0.044715;
// Twice the square root of 2 / π.
const GATE_SCALE = 1.5957692;

// 2^x for x from 0 to 1.
fn exp2_of_fraction(x: f32) -> f32 {
    return 1.0 + x * (0.6931513 + x * (0.24016444 + x * (0.05579994 + x * (0.009016997 + x * 0.0018671459))));
}

fn math_exp(x: f32) -> f32 {
    let within = clamp(x, -88.0, 89.0);
    let whole = floor(within * LOG2_E);
    // ln 2 in two parts; the first has so few bits that its product with a whole exponent is exact.
    // Going through the bits keeps fast math from adding the parts first.
    let coarse = from_float32(to_float32(fma(whole, -0.693359375, within)));
    let rest = fma(whole, 2.1219444e-4, coarse);
    return select(exp2_of_fraction(rest * LOG2_E) * from_float32(u32(whole + 127.0) << 23u), x, is_nan(x));
}

fn math_log(x: f32) -> f32 {
    // x is 2^exponent times a mantissa between the square roots of a half and of two.
    // The bits of a subnormal, which a GPU may take for zero, count its multiples of 2^-149.
    let magnitude = bitcast<u32>(x) & 0x7fffffffu;
    let is_subnormal = magnitude < 0x800000u;
    let bits = select(magnitude, bitcast<u32>(f32(magnitude)), is_subnormal);
    let scaled = bitcast<i32>(bits - 0x3f3504f3u) >> 23u;
    let exponent = scaled - select(0, 149, is_subnormal);
    let mantissa = bitcast<f32>(bitcast<i32>(bits) - (scaled << 23u));
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let z = s * s;
    let series = s * (2.0 + z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0)))));
    let positive = select(f32(exponent) * 0.6931472 + series, x, magnitude >= 0x7f800000u);
    return select(select(positive, nan(), bitcast<i32>(x) < 0), -infinity(), magnitude == 0u);
}

fn math_sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + math_exp(-x)); }

fn math_tanh(x: f32) -> f32 {
    let z = x * x;
    let small = x * (1.0 + z * (-0.3333315 + z * (0.13325986 + z * (-0.0530529 + z * 0.017256863))));
    return select(1.0 - 2.0 / (math_exp(x + x) + 1.0), small, abs(x) < 0.5);
}

// The probability that a standard normal exceeds x, for x from 0 to 16.
fn normal_tail(x: f32) -> f32 {
    let high = 0.0078235 + x * (-6.893401e-4 + x * 2.386148e-5);
    let power = max(-1.0 + x * (-1.1511219 + x * (-0.45904154 + x * (-0.05302766 + x * high))), -127.0);
    return exp2_of_fraction(fract(power)) * from_float32(u32(floor(power) + 127.0) << 23u);
}

fn math_erf(x: f32) -> f32 {
    let z = x * x;
    let high = -0.026835432 + z * (0.0051159775 + z * -6.761063e-4);
    let small = x * (1.1283792 + z * (-0.3761262 + z * (0.11283393 + z * high)));
    let large = sign(x) * (1.0 - 2.0 * normal_tail(min(abs(x) * 1.4142135, 16.0)));
    return select(large, small, (abs(x) < 0.75) | is_nan(x));
}

fn gelu(x: f32) -> f32 {
    let distance = min(abs(x), 16.0);
    return larger(x, 0.0) - distance * normal_tail(distance);
}

fn gelu_derivative(x: f32) -> f32 {
    let distance = min(abs(x), 16.0);
    let on_the_left = normal_tail(distance) - distance * 0.3989423 * exp_nonpositive(-0.5 * distance * distance);
    return select(select(1.0 - on_the_left, on_the_left, x < 0.0), x, is_nan(x));
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
fn gelu_gate(x: f32) -> f32 { return math_sigmoid(x * (GATE_SCALE + x * x * (GATE_SCALE * CUBIC))); }
fn gelu_tanh(x: f32) -> f32 { return x * gelu_gate(x); }

fn gelu_tanh_derivative(x: f32) -> f32 {
    let gate = gelu_gate(x);
    return gate + x * gate * (1.0 - gate) * (GATE_SCALE + x * x * (3.0 * GATE_SCALE * CUBIC));
}

fn swish(x: f32) -> f32 { return x * math_sigmoid(x); }
fn hard_swish(x: f32) -> f32 { return x * saturate((x + 3.0) / 6.0); }

// The bits of 1 / π, after 64 zeros.
const INVERSE_PI = array(
    0u, 0u, 0x517cc1b7u, 0x27220a94u, 0xfe13abe8u, 0xfa9a6ee0u, 0x6db14accu, 0x9e21c820u, 0xff28b1d5u,
);

fn bits_of_inverse_pi(first: u32) -> u32 {
    let word = first / 32u;
    return (INVERSE_PI[word] << (first % 32u)) | ((INVERSE_PI[word + 1u] >> 1u) >> (31u - first % 32u));
}

// The upper word of a product, whose first factor has 24 bits.
fn carried(short: u32, full: u32) -> u32 {
    let middle = (short >> 16u) * (full & 0xffffu) + (((short & 0xffffu) * (full & 0xffffu)) >> 16u);
    let across = (short & 0xffffu) * (full >> 16u) + (middle & 0xffffu);
    return (short >> 16u) * (full >> 16u) + (middle >> 16u) + (across >> 16u);
}

// Taylor's series, for angles up to π / 2.
fn small_sine(x: f32) -> f32 {
    let z = x * x;
    let high = -1.0 / 5040.0 + z * (1.0 / 362880.0 + z * (-1.0 / 39916800.0));
    return x * (1.0 + z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * high)));
}

// The sine of |x| plus so many quarter turns. The turns are counted in integers, which is exact for
// any x.
fn sine(x: f32, quarters: u32) -> f32 {
    let bits = max(bitcast<u32>(abs(x)), 0x30000000u);
    let mantissa = (bits & 0x7fffffu) | 0x800000u;
    let first = min(bits >> 23u, 254u) - 87u;
    let middle = bits_of_inverse_pi(first + 32u);
    // 64 bits of the fraction of a turn.
    let low = mantissa * middle + carried(mantissa, bits_of_inverse_pi(first + 64u));
    let carry = carried(mantissa, middle) + u32(low < mantissa * middle);
    let high = mantissa * bits_of_inverse_pi(first) + carry + (quarters << 30u);
    // The second and the fourth quarter mirror the others.
    let mirror = select(0u, 0xffffffffu, (high & 0x40000000u) != 0u);
    let angle = (f32((high ^ mirror) & 0x3fffffffu) + f32(low ^ mirror) * 0x1p-32) * (6.283185307179586 * 0x1p-32);
    return select(small_sine(select(angle, -angle, high >= 0x80000000u)), nan(), bits >= 0x7f800000u);
}

fn math_sin(x: f32) -> f32 { return select(sine(x, select(0u, 2u, x < 0.0)), small_sine(x), abs(x) < 1.0); }
fn math_cos(x: f32) -> f32 { return sine(x, 1u); }
