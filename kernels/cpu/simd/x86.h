/* What AVX2 and AVX-512 share. */
#pragma once

#include <immintrin.h>

#include "kernels/cpu/simd/vector.h"

/* As _mm256_hadd_ps, which is slower than its parts. */
INLINE __m256 add_neighbours(__m256 a, __m256 b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
}

INLINE void store_sums_256(float *target, const __m256 v[SUMS_AT_ONCE]) {
    __m256 low = add_neighbours(add_neighbours(v[0], v[1]), add_neighbours(v[2], v[3]));
    __m256 high = add_neighbours(add_neighbours(v[4], v[5]), add_neighbours(v[6], v[7]));
    __m256 sums = _mm256_blend_ps(low, high, 0xF0) + _mm256_permute2f128_ps(low, high, 0x21);
    _mm256_storeu_ps(target, sums);
}
