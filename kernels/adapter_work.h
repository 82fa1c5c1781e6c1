/* Low-rank adapters (LoRA) as the `adapt` op reads them, and a step's tokens sorted by adapter on
 * the host, once for all layers. An adapter is a number: 0 is none, and the others count from 1. */
#pragma once

#include "kernels/attention_work.h"
#include "kernels/matrix.h"

enum {
    LKS_MAX_ADAPTER_RANK = 128,
    LKS_ADAPTER_RANK_UNIT = 16, /* ranks are padded to it with zeros */
    LKS_MAX_ADAPTED_PARTS = 4,  /* modules in a stack of matrices */
    LKS_ADAPTER_SPLITS = 4,     /* sums that a device may keep of one product with A */

    /* Few tokens have little to share, and are taken in small tiles for the sake of latency. */
    LKS_FEW_ADAPTED_TOKENS = 64,
    LKS_NARROW_ADAPTER_TILE = 8,
    LKS_WIDE_ADAPTER_TILE = 32,
};

/* What an adapter adds to one part of a stack: scale * B * A[first_rank : first_rank + rank]. */
typedef struct {
    lks_bf16 *b;          /* a packed matrix [the part's outputs, rank] */
    int first_rank, rank; /* a rank of 0 leaves the part alone */
    float scale;
} lks_lora_part;

/* One adapter's weights for a stack of matrices. The parts' A matrices are stacked too. */
typedef struct {
    lks_bf16 *a; /* a packed matrix [rank, the stack's columns] */
    int rank;
    lks_lora_part parts[LKS_MAX_ADAPTED_PARTS];
} lks_lora;

/* All adapters' weights for a stack. */
typedef struct {
    lks_lora *loras; /* on the device, by adapter, and all zero for 0 */
    int most_rank;   /* the largest lks_lora.rank; 0 if none changes the stack */
    int part_count;
    lks_range parts[LKS_MAX_ADAPTED_PARTS]; /* of the outputs; on CUDA, cut at multiples of 8 */
} lks_adapted_stack;

/* Some of the tokens of one adapter. A tile with none is padding. */
typedef struct {
    int32_t adapter, tokens;
    int32_t rows[LKS_WIDE_ADAPTER_TILE];
} lks_adapter_tile;

LKS_INLINE int lks_adapter_tile_tokens(int step_tokens) {
    return step_tokens <= LKS_FEW_ADAPTED_TOKENS ? LKS_NARROW_ADAPTER_TILE : LKS_WIDE_ADAPTER_TILE;
}

/* The most tiles that a step of `tokens` can give, which is the grid of a graph. */
int lks_adapter_tiles_limit(int tokens, int adapters);

typedef struct {
    const lks_chunk *chunks;
    const int32_t *chunk_adapters;
    int chunk_count;
    int tokens; /* those beyond the chunks' are padding, and have no adapter */
    int adapters;
} lks_adapter_step;

/* Puts each token in one tile, those without an adapter too, and returns the number of tiles. An
 * adapter's tiles are neighbours, so that they find its weights in the cache. */
int lks_plan_adapter_tiles(const lks_adapter_step *step, lks_adapter_tile *tiles);

/* The bytes of lks_adapt_args.scratch. */
LKS_INLINE size_t lks_adapt_scratch_bytes(const lks_adapted_stack *stack, int tokens) {
    return sizeof(float) * LKS_ADAPTER_SPLITS * tokens * stack->most_rank;
}
