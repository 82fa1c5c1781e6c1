/* What `linear` and `experts` are made of: activations widened to floats, times a block of a
 * matrix's rows, whatever the formats of the two. */
#pragma once

#include "kernels/cpu/cpu.h"

typedef struct {
    const void *values; /* [rows, width] */
    lks_scaling scaling;
    int width;
    lks_range columns; /* those that the product takes */
} lks_cpu_activations;

/* Tokens are widened in tiles, each [columns, its tokens], which follow one another. */
static inline int lks_cpu_tiles(const lks_simd *simd, int tokens) {
    return (int)lks_divide_up(tokens, simd->tile_tokens);
}

/* Writes one row as floats `stride` apart. */
void lks_cpu_widen(const lks_cpu_activations *input, size_t row, float *target, int stride);

typedef float lks_cpu_products[LKS_SIMD_BLOCK_ROWS];

/* Gives each token's products with the block of a packed matrix that starts at `first_row`. */
void lks_cpu_multiply(const lks_simd *simd, const lks_matrix *weight, int first_row,
                      const float *widened, int tokens, lks_cpu_products *products);

/* A column of a block of weights takes about 2 cycles a token, and 8 to arrive from memory. */
static inline int64_t lks_cpu_block_cost(int tokens, int columns) {
    return (2 * (int64_t)tokens + 8) * columns;
}
