// The float types of cuBLASLt's matrices and cuDNN's tensors.

#pragma once

#include "../floats.h"

namespace emulator {

enum class Element { F32, Bf16, Fp16 };

inline size_t size_of(Element element) { return element == Element::F32 ? 4 : 2; }

inline float load(Element element, const void* base, int64_t index) {
    if (element == Element::F32) {
        return ((const float*)base)[index];
    }
    uint16_t bits = ((const uint16_t*)base)[index];
    return element == Element::Bf16 ? BFloat::widen(bits) : Half::widen(bits);
}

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
