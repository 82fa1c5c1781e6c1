/* Vectors of LANES floats. The file that includes this has defined LANES, TILE_TOKENS and TARGET,
 * and goes on to define the three functions that are only declared here. */
#pragma once

#include "kernels/cpu/simd/simd.h"

#define ROUTINE static TARGET
#define INLINE static inline TARGET __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t masks __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t octets __attribute__((vector_size(LANES)));

enum {
    SUMS_AT_ONCE = 8
};

/* a * b + c. It is spelled out so that the compiler never chooses what to fuse. */
INLINE floats multiply_add(floats a, floats b, floats c);

INLINE words zero_extend(halves value);

/* target[i] = the sum of the lanes of vectors[i] */
INLINE void store_sums(float *target, const floats vectors[SUMS_AT_ONCE]);

INLINE floats splat(float value) {
    return value - (floats){0};
}

INLINE floats choose(masks condition, floats yes, floats no) {
    return (floats)((condition & (masks)yes) | (~condition & (masks)no));
}

/* Keeps `kept` where the candidate is NaN. */
INLINE floats larger(floats kept, floats candidate) {
    return choose(candidate > kept, candidate, kept);
}

INLINE float sum_lanes(floats value) {
    float sum = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        sum += value[lane];
    }
    return sum;
}

INLINE float largest_lane(floats value) {
    float peak = value[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) {
        peak = value[lane] > peak ? value[lane] : peak;
    }
    return peak;
}

INLINE floats load(const float *source) {
    floats value;
    memcpy(&value, source, sizeof value);
    return value;
}

INLINE words load_words(const void *source) {
    words value;
    memcpy(&value, source, sizeof value);
    return value;
}

INLINE masks lane_numbers(void) {
    masks lane;
    UNROLLED for (int i = 0; i < LANES; i++) {
        lane[i] = i;
    }
    return lane;
}

/* The value of a small float whose sign, exponent and mantissa lead each word. A subnormal is read
 * as if it had a leading one, which is then taken off: FP32's own subnormals are slow. */
INLINE floats from_small_float(words code, int exponent_bits, int mantissa_bits) {
    uint32_t bias = (1u << (exponent_bits - 1)) - 1;
    uint32_t fields = ((1u << (exponent_bits + mantissa_bits)) - 1) << (23 - mantissa_bits);
    floats normal = (floats)((code >> (8 - exponent_bits) & fields) + ((127 - bias) << 23));
    floats smallest = splat(2.0f / (float)(1u << bias));
    floats shortfall = (floats)((normal < smallest) & (masks)(smallest - normal));
    return (floats)((words)(normal - shortfall) | (code & 0x80000000));
}

INLINE floats from_fp8(words code) {
    words is_nan = (words)((code & 0x7F000000) == 0x7F000000) & 0x7FFF0000;
    return (floats)((words)from_small_float(code, 4, 3) | is_nan);
}

INLINE floats from_fp4(words code) {
    return from_small_float(code, 2, 1);
}

/* As lks_to_bf16, into the low halves. */
INLINE words round_to_bf16(floats value) {
    words bits = (words)value;
    words is_nan = (words)((masks)(bits & 0x7FFFFFFF) > 0x7F800000);
    words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return (rounded & ~is_nan) | (is_nan & 0x7FFF);
}

INLINE void store(float *target, floats value) {
    memcpy(target, &value, sizeof value);
}

/* The next four take the number of elements that are `left`, and touch no more than that. */

INLINE floats load_padded(const float *source, int left, float padding) {
    if (__builtin_expect(left >= LANES, 1)) {
        return load(source);
    }
    floats value = splat(padding);
    memcpy(&value, source, sizeof(float) * left);
    return value;
}

INLINE words load_bytes(const uint8_t *source, int left) {
    octets whole;
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy(&whole, source, sizeof whole);
    } else {
        octets part = {0};
        memcpy(&part, source, left);
        whole = part;
    }
    return zero_extend(__builtin_convertvector(whole, halves));
}

INLINE floats load_bf16(const lks_bf16 *source, int left) {
    halves whole;
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy(&whole, source, sizeof whole);
    } else {
        halves part = {0};
        memcpy(&part, source, sizeof(lks_bf16) * left);
        whole = part;
    }
    return (floats)(zero_extend(whole) << 16);
}

/* Returns the rounded values. */
INLINE floats store_bf16(lks_bf16 *target, floats value, int left) {
    words rounded = round_to_bf16(value);
    halves whole = __builtin_convertvector(rounded, halves);
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy(target, &whole, sizeof whole);
    } else {
        halves part = whole;
        memcpy(target, &part, sizeof(lks_bf16) * left);
    }
    return (floats)(rounded << 16);
}

/* exp(x) for x <= 0, to about 2e-7. Results near the subnormals, which are slow, become 0. */
INLINE floats exponential(floats x) {
    /* x = n ln 2 + r. Adding 1.5 * 2^23 rounds n and leaves it in the low bits. */
    floats shifted = multiply_add(x, splat((float)M_LOG2E), splat(0x1.8p23f));
    floats n = shifted - 0x1.8p23f;
    floats r = multiply_add(n, splat(-0x1.62e4p-1f), x);
    r = multiply_add(n, splat(-0x1.7f7d1cp-20f), r);

    static const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    floats series = splat(1.0f / 720);
    UNROLLED for (int i = 0; i < 6; i++) {
        series = multiply_add(series, r, splat(taylor[i]));
    }
    words power = (((words)shifted + 127) << 23) & ~(words)(x < -80);
    return choose(x < -80, splat(0), series * (floats)power);
}
