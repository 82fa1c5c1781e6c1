/* Cuts a step's attention into items of work, on the host, once for all layers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    LKS_PAGE_TOKENS = 16,
    LKS_PREFILL_TILE_ROWS = 128, /* tokens x the query heads of one KV head */
};

/* Consecutive tokens of one sequence. A step's rows are its chunks' tokens, in order. */
typedef struct {
    int32_t slot;     /* the sequence's row in the page table */
    int32_t position; /* of the first token */
    int32_t tokens;
} lks_chunk;

/* A prefill item is a tile of tokens. A decode item is one token against share `split` of `splits`
 * of its pages; the items of a token are neighbours. An item with no tokens is padding. */
typedef struct {
    int32_t slot, row, position, tokens;
    int32_t split, splits;
} lks_attention_item;

typedef struct {
    int heads, kv_heads, head_dim; /* of this rank */
    int parallelism;               /* decode blocks that fill the device; 0 never splits */
} lks_attention_shape;

/* The most decode items that `sequences` can give, which is the grid of a graph. */
int lks_decode_items_limit(const lks_attention_shape *shape, int sequences);

/* Writes the items of the one-token chunks and returns their number. Split ones come first. */
int lks_plan_decode(const lks_attention_shape *shape, const lks_chunk *chunks, int count,
                    lks_attention_item *items);

/* Writes the items of the longer chunks, costliest first, and returns their number, which is at
 * most their tokens. */
int lks_plan_prefill(const lks_attention_shape *shape, const lks_chunk *chunks, int count,
                     lks_attention_item *items);

/* How many items may be split. Each needs room for a partial result. */
int lks_split_items_limit(const lks_attention_shape *shape);

/* The bytes of lks_attention_args.scratch. */
size_t lks_attention_scratch_bytes(const lks_attention_shape *shape);
