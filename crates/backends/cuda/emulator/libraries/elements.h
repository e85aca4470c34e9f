// The float types of cuBLASLt's matrices and cuDNN's tensors.

#pragma once

#include "../floats.h"

namespace emulator {

enum class Element { F32, Bf16, Fp16, Fp8 };

inline size_t size_of(Element element) {
    return element == Element::F32 ? 4 : element == Element::Fp8 ? 1 : 2;
}

// E4M3 has no infinities, and one NaN of each sign.
inline float widen_fp8(uint8_t bits) {
    int exponent = bits >> 3 & 15;
    int fraction = bits & 7;
    if (exponent == 15 && fraction == 7) {
        return NAN;
    }
    float magnitude = std::ldexp(exponent ? 8 + fraction : fraction, std::max(exponent, 1) - 10);
    return bits & 0x80 ? -magnitude : magnitude;
}

inline float load(Element element, const void* base, int64_t index) {
    if (element == Element::F32) {
        return ((const float*)base)[index];
    }
    if (element == Element::Fp8) {
        return widen_fp8(((const uint8_t*)base)[index]);
    }
    uint16_t bits = ((const uint16_t*)base)[index];
    return element == Element::Bf16 ? BFloat::widen(bits) : Half::widen(bits);
}

// No output is emulated in FP8.
inline void store(Element element, void* base, int64_t index, float value) {
    if (element == Element::F32) {
        ((float*)base)[index] = value;
        return;
    }
    uint16_t bits = element == Element::Bf16 ? BFloat::round(value) : Half::round(value);
    ((uint16_t*)base)[index] = bits;
}

// Rounds to 10 bits of fraction, ties away from zero, as `cvt.rna.tf32.f32` does.
inline float round_to_tf32(float value) {
    if (!std::isfinite(value)) {
        return value;
    }
    return bit_cast<float>((bit_cast<uint32_t>(value) + 0x1000) & ~0x1fffu);
}

} // namespace emulator
