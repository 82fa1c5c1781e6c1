/* Floating-point formats of 16 bits and fewer. */
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace emulator {

struct small_float {
    int exponent_bits, mantissa_bits;
    bool has_infinity; /* without it, only the last code is NaN */

    constexpr int bits() const {
        return 1 + exponent_bits + mantissa_bits;
    }

    float decode(uint32_t code) const {
        if (exponent_bits == 8) {
            return std::bit_cast<float>(code << 16);
        }
        uint32_t size = code & not_a_number();
        int exponent = (int)(size >> mantissa_bits);
        uint32_t mantissa = (size & (one() - 1)) | (exponent ? one() : 0);
        float value =
            (float)mantissa * power_of_two(std::max(exponent, 1) - bias() - mantissa_bits);
        if (size > largest()) {
            value = has_infinity && size == largest() + 1 ? INFINITY : NAN;
        }
        return code >> (bits() - 1) & 1 ? -value : value;
    }

    /* To the nearest, and ties to even. */
    uint32_t encode(float value, bool saturating = false) const {
        auto word = std::bit_cast<uint32_t>(value);
        if (std::isnan(value)) {
            return not_a_number();
        }
        if (exponent_bits == 8 && !saturating) {
            return (word + 0x7FFF + (word >> 16 & 1)) >> 16;
        }
        int exponent = std::max((int)(word >> 23 & 0xFF) - 127, 1 - bias());
        double steps = std::nearbyint(std::ldexp(std::fabs(value), mantissa_bits - exponent));
        double size = steps + (double)(exponent + bias() - 1) * one();
        return (uint32_t)std::min<double>(size, largest() + !saturating) |
               word >> 31 << (bits() - 1);
    }

  private:
    static float power_of_two(int exponent) {
        return std::bit_cast<float>((127 + exponent) << 23);
    }

    constexpr int bias() const {
        return (1 << (exponent_bits - 1)) - 1;
    }

    constexpr uint32_t one() const {
        return 1U << mantissa_bits;
    }

    constexpr uint32_t not_a_number() const {
        return (1U << (bits() - 1)) - 1;
    }

    constexpr uint32_t largest() const {
        return not_a_number() - (has_infinity ? one() : 1);
    }
};

inline constexpr small_float BF16 = {8, 7, true};
inline constexpr small_float F16 = {5, 10, true};
inline constexpr small_float E4M3 = {4, 3, false};
inline constexpr small_float E5M2 = {5, 2, true};

} // namespace emulator
