// What every shader has: indices, and each element type as the bits that are stored.

// The entry that an int64 names among `size`. A negative one counts from the end. If there is none,
// it gives `size`.
fn entry_of(index: vec2u, size: u32) -> u32 {
    let entry = select(index.x, index.x + size, index.y != 0u);
    if entry < size && (index.y == 0u || index.y == 0xffffffffu) {
        return entry;
    }
    fail(INDEX_OUT_OF_RANGE, index, size);
    return size;
}

// A back end whose compiler uses fast math redefines this, so that the compiler cannot tell what it
// returns. It then finds no infinity to assume away, and no constants to regroup.
fn opaque(bits: u32) -> u32 { return bits; }

// By the bits, since a driver may assume that no float is NaN.
fn is_nan(x: f32) -> bool { return (opaque(bitcast<u32>(x)) & 0x7fffffffu) > 0x7f800000u; }
fn nan() -> f32 { return from_float32(0x7fc00000u); }
fn infinity() -> f32 { return from_float32(0x7f800000u); }

// A narrow type has its bits at the low end, and anything above them.
fn from_float32(bits: u32) -> f32 { return bitcast<f32>(opaque(bits)); }
fn from_float16(bits: u32) -> f32 { return unpack2x16float(bits).x; }
fn from_bfloat16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }
fn from_bool(bits: u32) -> bool { return (bits & 0xffu) != 0u; }
fn from_int8(bits: u32) -> i32 { return extractBits(bitcast<i32>(bits), 0u, 8u); }
fn from_int16(bits: u32) -> i32 { return extractBits(bitcast<i32>(bits), 0u, 16u); }
fn from_int32(bits: u32) -> i32 { return bitcast<i32>(bits); }
fn from_uint8(bits: u32) -> u32 { return bits & 0xffu; }
fn from_uint16(bits: u32) -> u32 { return bits & 0xffffu; }
fn from_uint32(bits: u32) -> u32 { return bits; }
fn from_uint64(bits: vec2u) -> vec2u { return bits; }

fn to_float32(x: f32) -> u32 { return bitcast<u32>(x); }
fn to_bool(x: bool) -> u32 { return u32(x); }
fn to_int8(x: i32) -> u32 { return bitcast<u32>(x); }
fn to_int16(x: i32) -> u32 { return bitcast<u32>(x); }
fn to_int32(x: i32) -> u32 { return bitcast<u32>(x); }
fn to_uint8(x: u32) -> u32 { return x; }
fn to_uint16(x: u32) -> u32 { return x; }
fn to_uint32(x: u32) -> u32 { return x; }
fn to_uint64(x: vec2u) -> vec2u { return x; }

// Both round to the nearest, ties to even, which the built-in conversion does not promise.
fn to_float16(x: f32) -> u32 {
    let magnitude = bitcast<u32>(x) & 0x7fffffffu;
    let normal = min((magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13u) & 1u)) >> 13u, 0x7c00u);
    let number = select(normal, u32(round(abs(x) * 16777216.0)), magnitude < 0x38800000u);
    return ((bitcast<u32>(x) >> 16u) & 0x8000u) | select(number, 0x7e00u, is_nan(x));
}

fn to_bfloat16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(bits + 0x7fffu + ((bits >> 16u) & 1u), bits | 0x400000u, is_nan(x)) >> 16u;
}

// To the nearest, ties to even. What is too large becomes NaN.
fn to_float8_e4m3fn(x: f32) -> u32 {
    let magnitude = bitcast<u32>(x) & 0x7fffffffu;
    let normal = min((magnitude - 0x3c000000u + 0x7ffffu + ((magnitude >> 20u) & 1u)) >> 20u, 0x7fu);
    let number = select(normal, u32(round(abs(x) * 512.0)), magnitude < 0x3c800000u);
    return ((bitcast<u32>(x) >> 24u) & 0x80u) | number;
}

fn from_float8_e4m3fn(bits: u32) -> f32 {
    let code = bits & 0x7fu;
    let number = select((code << 20u) + 0x3c000000u, bitcast<u32>(f32(code) * 0.001953125), code < 8u);
    return bitcast<f32>(((bits & 0x80u) << 24u) | select(number, 0x7fc00000u, code == 0x7fu));
}

// To the nearest, ties away from zero, as NVIDIA's `cvt.rna.tf32.f32`.
fn round_to_tf32(x: f32) -> f32 {
    return select(bitcast<f32>((bitcast<u32>(x) + 0x1000u) & 0xffffe000u), x, is_nan(x));
}

fn larger(a: f32, b: f32) -> f32 { return select(max(a, b), nan(), is_nan(a) | is_nan(b)); }
fn smaller(a: f32, b: f32) -> f32 { return select(min(a, b), nan(), is_nan(a) | is_nan(b)); }

// A driver may make anything of a division by zero.
fn quotient(a: f32, b: f32) -> f32 {
    return select(a / b, a * from_float32(bitcast<u32>(b) | 0x7f800000u), (bitcast<u32>(b) << 1u) == 0u);
}

// e^x for x <= 0, where only the large results need to be accurate.
fn exp_nonpositive(x: f32) -> f32 { return select(exp(x), 0.0, x < -87.0); }
