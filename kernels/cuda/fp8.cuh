/* Between BF16 and FP8, a vector at a time. */
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/primitives.cuh"

constexpr int GROUP_LANES = LKS_QUANTISATION_GROUP / VECTOR;

__device__ inline float peak_of(uint4 vector) {
    floats values = unpack(vector);
    float peak = 0;
#pragma unroll
    for (float value : values.at) {
        peak = fmaxf(peak, fabsf(value));
    }
    return peak;
}

/* The two codes are the low bytes. */
__device__ inline uint32_t pair_to_fp8(uint32_t pair, float factor) {
    float2 scaled = {__fmul_rn(low_of(pair), factor), __fmul_rn(high_of(pair), factor)};
    return __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
}

__device__ inline uint32_t quantise_pair(uint32_t pair, float scale) {
    return pair_to_fp8(pair, __frcp_rn(scale));
}

__device__ inline uint32_t quantise(uint2 v, float scale) {
    return quantise_pair(v.x, scale) | quantise_pair(v.y, scale) << 16;
}

__device__ inline uint2 quantise(uint4 v, float scale) {
    return {quantise(uint2{v.x, v.y}, scale), quantise(uint2{v.z, v.w}, scale)};
}

/* Calls use(store), where store(index, values) writes a vector or half of one at that element of an
 * output. That is FP8 if it has a scale, and else BF16. */
template <typename Use>
__device__ inline void with_activation_output(void *output, const float *scale, Use use) {
    if (scale) {
        use([codes = static_cast<lks_fp8 *>(output), by = *scale](size_t index, auto values) {
            *reinterpret_cast<decltype(quantise(values, by)) *>(codes + index) =
                quantise(values, by);
        });
    } else {
        use([output](size_t index, auto values) {
            *reinterpret_cast<decltype(values) *>(static_cast<lks_bf16 *>(output) + index) = values;
        });
    }
}

/* pair * factors + terms in BF16, which keeps subnormals. Adding -0 changes nothing. */
__device__ inline uint32_t multiply_pair(uint32_t pair, uint32_t factors,
                                         uint32_t terms = 0x80008000) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(terms));
    return pair;
}

/* Bytes FIRST and FIRST + 1 as BF16, exactly. An E4M3 code's bits, put in a BF16's place, are its
 * value over 2^120. NaN comes out as 480. */
template <int FIRST>
__device__ inline uint32_t widen_pair(uint32_t codes) {
    uint32_t extended; /* each byte with its sign, which __byte_perm cannot ask for */
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "n"(FIRST ? 0xB3A2 : 0x9180));
    return multiply_pair(extended * 16 & 0x87F087F0, 0x7B807B80);
}

__device__ inline uint4 widen(uint2 codes) {
    return {widen_pair<0>(codes.x), widen_pair<2>(codes.x), widen_pair<0>(codes.y),
            widen_pair<2>(codes.y)};
}
