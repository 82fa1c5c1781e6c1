#include "kernels/cpu/simd/simd.h"

#ifdef __x86_64__

#define NAME "AVX-512"
#define TARGET __attribute__((target("avx512f,avx512dq")))
#define LANES 16
#define TILE_TOKENS 12 /* 24 of the 32 registers hold sums */

#include "kernels/cpu/simd/table.h"
#include "kernels/cpu/simd/x86.h"

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE words zero_extend(halves value) {
    return (words)_mm512_cvtepu16_epi32((__m256i)value);
}

INLINE void store_sums(float *target, const floats vectors[SUMS_AT_ONCE]) {
    __m256 folded[SUMS_AT_ONCE];
    UNROLLED for (int i = 0; i < SUMS_AT_ONCE; i++) {
        folded[i] = _mm512_castps512_ps256(vectors[i]) + _mm512_extractf32x8_ps(vectors[i], 1);
    }
    store_sums_256(target, folded);
}

#endif

const lks_simd *lks_simd_avx512(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
        return &table;
    }
#endif
    return NULL;
}
