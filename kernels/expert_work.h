/* Routes from tokens to experts, and the scratch in which the experts op sorts and follows them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/arena.h"
#include "kernels/formats.h"

enum {
    LKS_MAX_EXPERTS = 512,
    LKS_MAX_TOP_K = 16,
    LKS_NO_EXPERT = -1,
    LKS_SMALLEST_EXPERT_TILE = 8, /* routes */
};

typedef struct {
    int32_t expert;
    float weight;
} lks_expert_route;

typedef struct {
    int tokens, top_k;
    int experts; /* held by this rank; may be 0 */
    int hidden;
    int width; /* of this rank's part of an expert: a multiple of 32, which may be 0 */
    bool fp8;  /* whether the activations are */
} lks_experts_shape;

/* Some of one expert's routes: lists[expert, first] and those after it. */
typedef struct {
    int32_t expert, first, count, unused;
} lks_expert_tile;

/* A route's index is token * top_k + its place among the token's. */
typedef struct {
    int32_t *lists; /* [experts, tokens]: the indices of the routes to each expert */
    int32_t *tile_count;
    lks_expert_tile *tiles;
    lks_bf16 *gated;      /* [routes, width] */
    lks_bf16 *results;    /* [routes, hidden] */
    lks_fp8 *gated_codes; /* [routes, width], with FP8 activations, as is the next */
    float *gated_scales;  /* [routes, groups of the width] */
} lks_experts_scratch;

/* The most tiles of up to `tile_routes` that any routing gives. */
int lks_expert_tiles_limit(const lks_experts_shape *shape, int tile_routes);

lks_experts_scratch lks_experts_scratch_take(const lks_experts_shape *shape, lks_arena *arena);
size_t lks_experts_scratch_bytes(const lks_experts_shape *shape);
