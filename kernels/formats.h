/* Number formats, and conversions that give the same bits on the host and in kernels. */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/numbers.h"

typedef enum {
    LKS_BF16,
    LKS_F32,
    /* Quantised, as kernels/matrix.h describes. */
    LKS_FP8,
    LKS_FP8_BLOCKS,
    LKS_INT4,
    LKS_MXFP4,
    LKS_NVFP4,
} lks_dtype;

typedef uint16_t lks_bf16;
typedef uint8_t lks_fp8; /* E4M3: no infinity, and 0x7F is NaN */

#define LKS_FP8_MAX 448.0f

/* Of one value, its scales aside. */
LKS_INLINE int lks_dtype_bits(lks_dtype dtype) {
    if (dtype == LKS_FP8 || dtype == LKS_FP8_BLOCKS) {
        return 8;
    }
    return dtype == LKS_F32 ? 32 : dtype == LKS_BF16 ? 16 : 4;
}

/* For the formats of a byte or more. */
LKS_INLINE size_t lks_dtype_bytes(lks_dtype dtype) {
    return lks_dtype_bits(dtype) / 8;
}

LKS_INLINE uint32_t lks_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

LKS_INLINE float lks_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

LKS_INLINE float lks_from_bf16(lks_bf16 value) {
    return lks_float_from_bits((uint32_t)value << 16);
}

/* Rounds to nearest, ties to even. Every NaN becomes 0x7FFF, as on the GPU. */
LKS_INLINE lks_bf16 lks_to_bf16(float value) {
    uint32_t bits = lks_float_bits(value);
    uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return (lks_bf16)((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : rounded);
}

LKS_INLINE float lks_from_fp8(lks_fp8 value) {
    if ((value & 0x7F) == 0x7F) {
        return NAN;
    }
    uint32_t fields = value & 0x7F;
    float magnitude = fields < 8 ? (float)fields * 0x1p-9f
                                 : lks_float_from_bits((fields + ((127 - 7) << 3)) << 20);
    return value & 0x80 ? -magnitude : magnitude;
}

/* Rounds to nearest, ties to even, and saturates, infinities too. */
LKS_INLINE lks_fp8 lks_to_fp8(float value) {
    if (value != value) { /* NOLINT(misc-redundant-expression): true for NaN */
        return 0x7F;
    }
    uint32_t sign = (lks_float_bits(value) >> 24) & 0x80;
    float magnitude = fabsf(value) < LKS_FP8_MAX ? fabsf(value) : LKS_FP8_MAX;
    /* Below 2^-6 the codes count steps of 2^-9, which is the last place of 2^14. */
    uint32_t subnormal = lks_float_bits(magnitude + 16384.0f) & 15;
    uint32_t bits = lks_float_bits(magnitude);
    uint32_t normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3);
    return (lks_fp8)(sign | (magnitude < 0.015625f ? subnormal : normal));
}

/* E2M1: codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign. */
LKS_INLINE float lks_from_fp4(unsigned code) {
    float magnitude = 0.5f * (float)(0xC8643210u >> 4 * (code & 7) & 15);
    return code & 8 ? -magnitude : magnitude;
}

/* Rounds to nearest, ties to the even code, and saturates. NaN gives zero. */
LKS_INLINE unsigned lks_to_fp4(float value) {
    float x = fabsf(value);
    unsigned code = (x > 0.25f) + (x >= 0.75f) + (x > 1.25f) + (x >= 1.75f) + (x > 2.5f) +
                    (x >= 3.5f) + (x > 5.0f);
    return code | (value < 0 ? 8 : 0);
}
