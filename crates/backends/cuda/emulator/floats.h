// The 16-bit float formats.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulator {

template <class To, class From> To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

template <int FRACTION_BITS> struct Float16 {
    static constexpr int BIAS = (1 << (14 - FRACTION_BITS)) - 1;
    static constexpr uint32_t SIGN = 0x8000;
    static constexpr uint32_t INFINITE = (2 * BIAS + 1) << FRACTION_BITS;
    static constexpr uint32_t CANONICAL_NAN = 0x7fff;

    static float widen(uint16_t bits) {
        uint32_t magnitude = bits & ~SIGN;
        uint32_t wide = (bits & SIGN) << 16 | magnitude << (23 - FRACTION_BITS);
        if (magnitude >= INFINITE) {
            return bit_cast<float>(wide | 0x7f800000);
        }
        // The product corrects the exponent's bias, and normalizes subnormals.
        return bit_cast<float>(wide) * bit_cast<float>((254 - BIAS) << 23);
    }

    // Rounds to the nearest, ties to even.
    static uint16_t round(double value) {
        if (std::isnan(value)) {
            return CANONICAL_NAN;
        }
        uint32_t sign = std::signbit(value) ? SIGN : 0;
        int exponent = std::max(std::ilogb(value), 1 - BIAS);
        if (exponent > BIAS) {
            return sign | INFINITE;
        }
        uint32_t units = std::rint(std::ldexp(std::fabs(value), FRACTION_BITS - exponent));
        // The leading one of `units` carries into the exponent.
        return sign | (((exponent + BIAS - 1) << FRACTION_BITS) + units);
    }
};

using BFloat = Float16<7>;
using Half = Float16<10>;

} // namespace emulator
