/* 128-bit vectors, which the compiler maps to SSE2, NEON or plain floats. */
#define NAME "portable"
#define TARGET
#define LANES 4
#define TILE_TOKENS 4

#include "kernels/cpu/simd/table.h"

INLINE floats multiply_add(floats a, floats b, floats c) {
    return a * b + c;
}

INLINE words zero_extend(halves value) {
    return __builtin_convertvector(value, words);
}

INLINE void store_sums(float *target, const floats vectors[SUMS_AT_ONCE]) {
    UNROLLED for (int i = 0; i < SUMS_AT_ONCE; i++) {
        target[i] = sum_lanes(vectors[i]);
    }
}

const lks_simd *lks_simd_portable(void) {
    return &table;
}
