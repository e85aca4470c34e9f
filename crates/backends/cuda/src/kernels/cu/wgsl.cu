// What printed WGSL needs: its composite type and its built-in functions. Then the functions of the
// shaders that are one instruction here.

template <class T, int N> struct Array {
    T v[N];
};

template <int N, class T> DEVICE Array<T, N> splat(T value) {
    Array<T, N> all;
#pragma unroll
    for (int i = 0; i < N; i++) {
        all.v[i] = value;
    }
    return all;
}

template <class To, class From> DEVICE To bitcast(From value) {
    union {
        From from;
        To to;
    } bits = {value};
    return bits.to;
}

template <class T> DEVICE T shuffle_xor(T value, u32 mask) {
    return __shfl_xor_sync(0xffffffffu, value, mask);
}

DEVICE bool shuffle_xor(bool value, u32 mask) { return shuffle_xor((u32)value, mask) != 0; }

// A divisor that has no quotient, or whose quotient could overflow, is set aside.
template <class T> DEVICE bool is_minus_one(T x) { return (T)-1 < 0 && x == (T)-1; }

template <class T> DEVICE T wgsl_divide(T a, T b) {
    return is_minus_one(b) ? (T)(0ull - (u64)a) : a / (b == 0 ? (T)1 : b);
}

template <class T> DEVICE T wgsl_modulo(T a, T b) {
    return is_minus_one(b) ? (T)0 : a % (b == 0 ? (T)1 : b);
}

template <class T> DEVICE T wgsl_abs(T x) { return x < 0 ? (T)(0ull - (u64)x) : x; }
template <class T> DEVICE T wgsl_min(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T wgsl_max(T a, T b) { return a < b ? b : a; }

DEVICE f32 wgsl_divide(f32 a, f32 b) { return a / b; }
DEVICE f32 wgsl_modulo(f32 a, f32 b) { return fmodf(a, b); }
DEVICE f32 wgsl_abs(f32 x) { return fabsf(x); }
DEVICE f32 wgsl_min(f32 a, f32 b) { return fminf(a, b); }
DEVICE f32 wgsl_max(f32 a, f32 b) { return fmaxf(a, b); }
DEVICE f32 wgsl_saturate(f32 x) { return fminf(fmaxf(x, 0.0f), 1.0f); }
DEVICE f32 wgsl_sign(f32 x) { return (f32)(x > 0.0f) - (f32)(x < 0.0f); }
DEVICE f32 wgsl_floor(f32 x) { return floorf(x); }
DEVICE f32 wgsl_ceil(f32 x) { return ceilf(x); }
DEVICE f32 wgsl_round(f32 x) { return rintf(x); }
DEVICE f32 wgsl_fract(f32 x) { return x - floorf(x); }
DEVICE f32 wgsl_fma(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
DEVICE f32 wgsl_sqrt(f32 x) { return sqrtf(x); }
DEVICE f32 wgsl_inversesqrt(f32 x) { return rsqrtf(x); }
DEVICE f32 wgsl_exp(f32 x) { return expf(x); }
DEVICE f32 wgsl_pow(f32 a, f32 b) { return powf(a, b); }
DEVICE f32 wgsl_asin(f32 x) { return asinf(x); }
DEVICE f32 wgsl_acos(f32 x) { return acosf(x); }
DEVICE f32 wgsl_atan(f32 x) { return atanf(x); }

template <class T> DEVICE T wgsl_clamp(T x, T low, T high) {
    return wgsl_min(wgsl_max(x, low), high);
}

// For a `count` from 1 to 32 that does not reach past the word.
template <class T> DEVICE T wgsl_extractbits(T x, u32 offset, u32 count) {
    return (T)((u32)x << (32 - offset - count)) >> (32 - count);
}

DEVICE f32 from_float16(u32 bits) { return unpack(Fp16(), bits); }
DEVICE u32 to_float16(f32 x) { return pack(Fp16(), x, 0.0f); }
DEVICE u32 to_bfloat16(f32 x) { return pack(Bf16(), x, 0.0f); }
DEVICE f32 quotient(f32 a, f32 b) { return a / b; }

// The bits of a load or a store of BYTES, as they are in memory and as the shaders take them.
template <int BYTES> struct Stored {
    struct alignas(BYTES) Bits : Array<u32, BYTES / 4> {};
    typedef Array<u32, BYTES / 4> Value;
    static DEVICE Value load(const u8* buffer, u32 i) {
        const Bits bits = ((const Bits*)buffer)[i];
        return bits;
    }
    static DEVICE void store(u8* buffer, u32 i, Value value) { ((Bits*)buffer)[i] = Bits{value}; }
};

template <class Bits> struct StoredScalar {
    typedef u32 Value;
    static DEVICE Value load(const u8* buffer, u32 i) { return ((const Bits*)buffer)[i]; }
    static DEVICE void store(u8* buffer, u32 i, Value value) { ((Bits*)buffer)[i] = (Bits)value; }
};

template <> struct Stored<1> : StoredScalar<u8> {};
template <> struct Stored<2> : StoredScalar<u16> {};
template <> struct Stored<4> : StoredScalar<u32> {};

// Counts a fault, and keeps the details of the first.
DEVICE void record_fault(u32* record, u32 step, u32 kind, Array<u32, 2> index, u32 size) {
    if (atomicAdd(record, 1u) == 0) {
        record[1] = step;
        record[2] = kind;
        record[3] = index.v[0];
        record[4] = index.v[1];
        record[5] = size;
    }
}
