/* Dummy weights in the quantised formats. They are not the quantised BF16 dummies, which would take
 * a pass over every group, but random codes under scales that give about the same deviation. */
#pragma once

#include "kernels/matrix.h"
#include "kernels/random.h"

LKS_INLINE uint32_t lks_dummy_bits(lks_dummy dummy, int plane, int row, int index) {
    return (uint32_t)(lks_random(dummy.key + plane, (uint64_t)row << 32 | (uint32_t)index) >> 32);
}

/* Between 0.75 and 1.25, so that a scale read from the wrong place changes the result. */
LKS_INLINE float lks_dummy_jitter(uint32_t bits) {
    return 0.75f + (float)(bits >> 24) * 0x1p-9f;
}

/* Byte `index` of a row's codes. */
LKS_INLINE uint8_t lks_dummy_code(lks_dummy dummy, lks_dtype dtype, int row, int index) {
    uint32_t bits = lks_dummy_bits(dummy, 0, row, index);
    if (lks_dtype_bits(dtype) == 8) {
        return lks_to_fp8((float)(int32_t)bits * 0x1p-23f); /* within +-256 */
    }
    return (uint8_t)bits;
}

/* Group `index` of a row; the entry is the low bytes of the result. */
LKS_INLINE uint32_t lks_dummy_group(lks_dummy dummy, lks_dtype dtype, int row, int index) {
    uint32_t bits = lks_dummy_bits(dummy, 1, row, index);
    float jitter = lks_dummy_jitter(bits);
    float spread = dummy.spread * jitter;
    if (dtype == LKS_FP8_BLOCKS) {
        return lks_float_bits(spread * 0x1p-8f);
    }
    if (dtype == LKS_INT4) {
        return lks_to_bf16(spread * 0.125f) | (uint32_t)lks_to_bf16((float)(7 + (bits & 1))) << 16;
    }
    /* Random FP4 codes deviate as uniform values within +-5 do; 0.28 also rounds the exponent. */
    return dtype == LKS_MXFP4 ? lks_float_bits(spread * 0.28f) >> 23 : lks_to_fp8(64 * jitter);
}

LKS_INLINE float lks_dummy_row_scale(lks_dummy dummy, lks_dtype dtype, int row) {
    float spread = dummy.spread * lks_dummy_jitter(lks_dummy_bits(dummy, 2, row, 0));
    return spread * (dtype == LKS_FP8 ? 0x1p-8f : 1.0f / (5 * 64));
}
