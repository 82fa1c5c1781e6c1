/* The inner loop of `linear`: a tile of tokens times panels of weights, summed in registers. */
#pragma once

#include "kernels/cpu/simd/vector.h"

enum {
    PANEL_ROWS = 2 * LANES,
    BLOCK_PANELS = LKS_SIMD_BLOCK_ROWS / PANEL_ROWS,
    PREFETCH_ELEMENTS = 1024,
};

/* `panels` and `tokens` are constants wherever this is inlined, so that the sums are registers. */
INLINE void multiply_tile(const lks_bf16 *weights, const float *input, int columns, int panels,
                          int tokens, float *products) {
    floats low[TILE_TOKENS];
    floats high[TILE_TOKENS];
    UNROLLED for (int i = 0; i < panels * tokens; i++) {
        low[i] = high[i] = splat(0);
    }
    for (size_t column = 0; column < (size_t)columns; column++) {
        UNROLLED for (int panel = 0; panel < panels; panel++) {
            const lks_bf16 *source = weights + ((size_t)panel * columns + column) * PANEL_ROWS;
            __builtin_prefetch(source + PREFETCH_ELEMENTS);
            words pairs;
            memcpy(&pairs, source, sizeof pairs);
            UNROLLED for (int token = 0; token < tokens; token++) {
                floats x = splat(input[column * tokens + token]);
                int i = panel * tokens + token;
                low[i] = multiply_add((floats)(pairs << 16), x, low[i]);
                high[i] = multiply_add((floats)(pairs & 0xFFFF0000), x, high[i]);
            }
        }
    }
    UNROLLED for (int i = 0; i < panels * tokens; i++) {
        float *target = products + i % tokens * LKS_SIMD_BLOCK_ROWS + i / tokens * PANEL_ROWS;
        store(target, low[i]);
        store(target + LANES, high[i]);
    }
}

/* Few tokens take all the panels at once, to have enough independent sums in flight. */
INLINE void multiply_block(const lks_bf16 *block, const float *input, int columns, int tokens,
                           float *products) {
    int panels = tokens * BLOCK_PANELS <= TILE_TOKENS ? BLOCK_PANELS : 1;
    for (int row = 0; row < LKS_SIMD_BLOCK_ROWS; row += panels * PANEL_ROWS) {
        multiply_tile(block + (size_t)row * columns, input, columns, panels, tokens,
                      products + row);
    }
}

ROUTINE void multiply(const lks_bf16 *block, const float *input, int columns, int tokens,
                      float *products) {
#define WITH_TOKENS(constant)                                                                      \
    if ((constant) <= TILE_TOKENS && tokens == (constant)) {                                       \
        multiply_block(block, input, columns, constant, products);                                 \
    }
    WITH_TOKENS(1)
    WITH_TOKENS(2)
    WITH_TOKENS(3)
    WITH_TOKENS(4)
    WITH_TOKENS(5)
    WITH_TOKENS(6)
    WITH_TOKENS(7)
    WITH_TOKENS(8)
    WITH_TOKENS(9)
    WITH_TOKENS(10)
    WITH_TOKENS(11)
    WITH_TOKENS(12)
#undef WITH_TOKENS
}
