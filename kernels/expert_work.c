#include "kernels/expert_work.h"

#include "kernels/matrix.h"

int lks_expert_tiles_limit(const lks_experts_shape *shape, int tile_routes) {
    int64_t routes = shape->tokens * lks_min(shape->top_k, shape->experts);
    int64_t started = lks_min(routes, shape->experts); /* tiles that one route is enough for */
    return (int)(started + (routes - started) / tile_routes);
}

lks_experts_scratch lks_experts_scratch_take(const lks_experts_shape *shape, lks_arena *arena) {
    size_t routes = shape->experts ? (size_t)shape->tokens * shape->top_k : 0;
    lks_experts_scratch scratch;
    scratch.lists = LKS_TAKE(arena, int32_t, (size_t)shape->experts * shape->tokens);
    scratch.tile_count = LKS_TAKE(arena, int32_t, 1);
    scratch.tiles =
        LKS_TAKE(arena, lks_expert_tile, lks_expert_tiles_limit(shape, LKS_SMALLEST_EXPERT_TILE));
    scratch.gated = LKS_TAKE(arena, lks_bf16, routes * shape->width);
    scratch.results = LKS_TAKE(arena, lks_bf16, routes * shape->hidden);
    size_t quantised = shape->fp8 ? routes : 0;
    scratch.gated_codes = LKS_TAKE(arena, lks_fp8, quantised * shape->width);
    scratch.gated_scales =
        LKS_TAKE(arena, float, quantised *lks_divide_up(shape->width, LKS_QUANTISATION_GROUP));
    return scratch;
}

size_t lks_experts_scratch_bytes(const lks_experts_shape *shape) {
    lks_arena arena = {0};
    lks_experts_scratch_take(shape, &arena);
    return arena.peak;
}
