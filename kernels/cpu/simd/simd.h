/* The CPU's inner loops. They are written once, over vectors of any width, and compiled for each
 * instruction set, so that one binary runs everywhere and is fast where it can be.
 *
 * Each loop adds its terms in an order that depends on nothing but the row it is working on. That
 * makes a token's result independent of its batch, of chunking and of the thread count. */
#pragma once

#include "kernels/ops.h"

enum {
    LKS_SIMD_BLOCK_ROWS = LKS_MATRIX_ROW_ALIGNMENT,
    LKS_SIMD_MAX_TILE_TOKENS = 12,
    /* Attention rescales its sums once a span. Spans start at multiples of their length. */
    LKS_SIMD_SPAN_TOKENS = 16 * LKS_PAGE_TOKENS,
};

/* One query head of one token, part of the way through its softmax. */
typedef struct {
    float *query, *sum; /* [width], zero past head_dim */
    float *weights;     /* [LKS_SIMD_SPAN_TOKENS] */
    float peak, total;  /* the largest score so far, and the sum of exp(score - peak) */
    int first, end;     /* the positions that it sees */
} lks_simd_query;

/* The queries that share one KV head of one sequence, in order of position. */
typedef struct {
    lks_simd_query *queries;
    int count;
    int head_dim, width; /* width is head_dim rounded up to whole vectors */
    const lks_kv_cache *cache;
    const uint8_t *keys, *values; /* this head's blocks of page 0 */
    size_t page_bytes;
    const int32_t *page_table; /* the sequence's row */
    float *page;               /* scratch, [LKS_PAGE_TOKENS, width] */
    float scale;
} lks_simd_attention;

/* One token of one value head of the delta rule. Channels are the head's own. */
typedef struct {
    float *memory;                        /* [key_dim, value_dim] */
    const lks_bf16 *inputs, *convolution; /* [taps, channels] */
    float *convolved;                     /* scratch, [channels] */
    const lks_bf16 *z, *norm;             /* [value_dim], as is the output */
    lks_bf16 *output;
    int key_dim, value_dim, taps;
    float decay, strength, epsilon;
} lks_simd_recurrence;

/* Up to LKS_QUANTISATION_GROUP columns of a block of a quantised matrix's rows. Packing transposes
 * each block, so that the rows' words of codes lie side by side, as do their groups' entries. */
typedef struct {
    lks_dtype dtype;
    const uint32_t *codes;  /* [words, LKS_SIMD_BLOCK_ROWS] */
    const uint8_t *entries; /* [groups, LKS_SIMD_BLOCK_ROWS] */
    int group, columns;
} lks_simd_piece;

typedef struct {
    const char *name;
    int lanes;       /* floats in a vector */
    int tile_tokens; /* the most that `multiply` takes */

    /* products [tokens, LKS_SIMD_BLOCK_ROWS] = input^T * block^T, for an input [columns, tokens]
     * and a block of rows laid out by lks_simd_packed_row. */
    void (*multiply)(const lks_bf16 *block, const float *input, int columns, int tokens,
                     float *products);

    /* Writes a piece's weights, without their FP32 scales, as a block for `multiply`. There must
     * be room for LKS_QUANTISATION_GROUP columns. */
    void (*unpack)(const lks_simd_piece *piece, lks_bf16 *block);

    /* Adds every position that they see to the queries' sums and totals. */
    void (*attend)(const lks_simd_attention *attention);

    /* Updates the memory and writes the output, as kernels/delta_rule.h defines. */
    void (*recur)(const lks_simd_recurrence *head);

    /* output = BF16(values + bias). The bias may be NULL. */
    void (*narrow)(const float *values, const lks_bf16 *bias, lks_bf16 *output, int count);

    /* One row of add_norm, without quantisation. */
    void (*add_norm)(const lks_add_norm_args *args, int row, lks_bf16 *output);

    /* One row of gate. */
    void (*gate)(const lks_gate_args *args, int row);

    /* A run of the values of blend, and of cap. */
    void (*blend)(const lks_blend_args *args, size_t first, int count);
    void (*cap)(float *values, int count, float limit);

    /* These three pass over NaN. `mass_above` sums exp((value - peak) / temperature) over the
     * values above the threshold, and never grows when the threshold does. */
    float (*largest)(const float *values, int count);
    int (*count_above)(const float *values, int count, float threshold);
    double (*mass_above)(const float *values, int count, float threshold, float peak,
                         float temperature);
} lks_simd;

/* A packed BF16 matrix is a run of panels [columns, 2 * lanes]. In each column, rows i and i +
 * lanes of the panel share a 32-bit word, so a shift and a mask turn one load into two vectors of
 * floats. Returns the index of a row's first element; the others follow at a stride of 2 * lanes.
 */
static inline size_t lks_simd_packed_row(const lks_simd *simd, int row, int columns) {
    int within = row % (2 * simd->lanes);
    return (size_t)(row - within) * columns + 2 * (within % simd->lanes) + within / simd->lanes;
}

/* Each is NULL on a processor that cannot run it. */
const lks_simd *lks_simd_avx512(void);
const lks_simd *lks_simd_avx2(void);
const lks_simd *lks_simd_portable(void);
