#include "kernels/cpu/simd/simd.h"

#ifdef __x86_64__

#define NAME "AVX2"
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_TOKENS 6 /* 12 of the 16 registers hold sums */

#include "kernels/cpu/simd/table.h"
#include "kernels/cpu/simd/x86.h"

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE words zero_extend(halves value) {
    return (words)_mm256_cvtepu16_epi32((__m128i)value);
}

INLINE void store_sums(float *target, const floats vectors[SUMS_AT_ONCE]) {
    store_sums_256(target, vectors);
}

#endif

const lks_simd *lks_simd_avx2(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        return &table;
    }
#endif
    return NULL;
}
