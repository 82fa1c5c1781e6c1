/* The gated delta rule's state, and a step's work on it, which the host orders once for all layers.
 */
#pragma once

#include <stdbool.h>

#include "base/arena.h"
#include "kernels/formats.h"

enum {
    LKS_NO_STATE = -1,
    LKS_MAX_DELTA_WAVES = 8,
    LKS_DELTA_TILE = 64, /* tokens that a GPU solves for at once */
};

/* A rank holds whole key heads, each with value_heads / key_heads value heads, and may hold none.
 */
typedef struct {
    int key_heads, value_heads;
    int key_dim, value_dim;
    int taps; /* of the convolution */
} lks_delta_shape;

/* The channels that pass the convolution: all queries, then all keys, then all values. */
LKS_INLINE int lks_delta_channels(const lks_delta_shape *shape) {
    return 2 * shape->key_heads * shape->key_dim + shape->value_heads * shape->value_dim;
}

/* Those that one value head reads: its key head's query and key, and its own value. */
LKS_INLINE int lks_delta_head_channels(const lks_delta_shape *shape) {
    return 2 * shape->key_dim + shape->value_dim;
}

/* Where channel `index` of a value head is among all the channels. */
LKS_INLINE int lks_delta_channel(const lks_delta_shape *shape, int head, int index) {
    int part = index < shape->key_dim ? 0 : index < 2 * shape->key_dim ? 1 : 2;
    int own = part == 2 ? head * shape->value_dim
                        : head / (shape->value_heads / shape->key_heads) * shape->key_dim;
    return part * (shape->key_heads - 1) * shape->key_dim + own + index;
}

/* One layer's state for one sequence is a record for each value head:
 *
 *   FP32 [key_dim, value_dim]                    its memory
 *   BF16 [taps - 1, lks_delta_head_channels]     the convolution's last inputs, oldest first
 *
 * Heads that share a key head each keep its inputs. That costs 2%, and lets every head be updated
 * in place without waiting for another. */
LKS_INLINE size_t lks_delta_memory_bytes(const lks_delta_shape *shape) {
    return sizeof(float) * shape->key_dim * shape->value_dim;
}

LKS_INLINE size_t lks_delta_record_bytes(const lks_delta_shape *shape) {
    size_t inputs = sizeof(lks_bf16) * (shape->taps - 1) * lks_delta_head_channels(shape);
    return (lks_delta_memory_bytes(shape) + inputs + 127) / 128 * 128;
}

LKS_INLINE size_t lks_delta_state_bytes(const lks_delta_shape *shape) {
    return shape->value_heads * lks_delta_record_bytes(shape);
}

/* Consecutive rows of one sequence, which take state `source` to state `target`. The two may be the
 * same, and a source of LKS_NO_STATE is all zeros. A span with no tokens is padding.
 *
 * Waves run one after another. Within a wave, no span's target is another's source or target. */
typedef struct {
    int32_t row, tokens;
    int32_t source, target;
    int32_t wave;
    int32_t first_tile; /* set by lks_plan_delta: the tiles of its wave's earlier long spans */
} lks_delta_span;

/* Short spans are computed token by token, and long ones in tiles. */
typedef struct {
    const lks_delta_span *spans; /* on the device: the short ones, and then the long ones */
    int short_count, long_count, tiles;
} lks_delta_wave;

typedef struct {
    lks_delta_wave waves[LKS_MAX_DELTA_WAVES];
    int wave_count;
} lks_delta_work;

/* Writes the spans to `ordered` in the order of the work, which expects a copy at `on_device`.
 * With `token_by_token` all count as short, so no result depends on where a sequence was cut. */
lks_delta_work lks_plan_delta(const lks_delta_span *spans, int count, bool token_by_token,
                              lks_delta_span *ordered, const lks_delta_span *on_device);

/* What a GPU keeps of long spans between its kernels, by row of the step. */
typedef struct {
    lks_bf16 *convolved; /* [tokens, channels], with queries and keys normalised */
    lks_bf16 *solved;    /* [tokens, value_heads, 2, LKS_DELTA_TILE]: a row of two triangles */
    float *decays;       /* [tokens, value_heads]: log2 of the decay since the tile began */
} lks_delta_scratch;

/* `memory` may only count. */
lks_delta_scratch lks_delta_scratch_take(const lks_delta_shape *shape, int tokens,
                                         lks_arena *memory);
