/* Routes are sorted by expert into tiles. A task takes one tile through some blocks of its expert's
 * matrix: all of them where there are tiles enough for the threads, and else a share. */
#include "kernels/cpu/product.h"
#include "kernels/cpu/tree.h"

enum {
    /* Enough to hide the reading of the weights, and few enough to stay in a core's cache. */
    TILE_ROUTES = 48,
    TASKS_PER_THREAD = 8, /* so that they end together */
    BLOCK = LKS_SIMD_BLOCK_ROWS,
};

/* One of an expert's two linear ops. */
typedef struct {
    const lks_experts_args *args;
    lks_experts_scratch scratch;
    lks_matrix weight;
    lks_gate_kind gate;
    const lks_bf16 *bias;
    lks_cpu_activations input;
    int routes_per_input; /* how many routes in a row read the same row of the input */
    lks_bf16 *output;     /* [routes, outputs] */
    int outputs;
    int shares; /* of the outputs, for each tile */
} stage;

/* The expert's place among those held here, or LKS_NO_EXPERT. */
static int held(const lks_experts_args *args, int route) {
    int expert = args->routes[route].expert - args->first_expert;
    return expert >= 0 && expert < args->shape.experts ? expert : LKS_NO_EXPERT;
}

/* Returns how many routes lead here. */
static int64_t sort_routes(const lks_experts_args *args, const lks_experts_scratch *scratch) {
    const lks_experts_shape *shape = &args->shape;
    int counts[LKS_MAX_EXPERTS] = {0};
    for (int route = 0; route < shape->tokens * shape->top_k; route++) {
        int expert = held(args, route);
        if (expert != LKS_NO_EXPERT) {
            scratch->lists[(size_t)expert * shape->tokens + counts[expert]++] = route;
        }
    }
    int64_t total = 0;
    *scratch->tile_count = 0;
    for (int expert = 0; expert < shape->experts; expert++) {
        int tiles = (int)lks_divide_up(counts[expert], TILE_ROUTES);
        for (int tile = 0; tile < tiles; tile++) {
            lks_range share = lks_share(counts[expert], tile, tiles);
            scratch->tiles[(*scratch->tile_count)++] =
                (lks_expert_tile){.expert = expert, .first = share.first, .count = share.count};
        }
        args->tally[expert] += counts[expert];
        args->tally[shape->experts] += counts[expert] > 0;
        total += counts[expert];
    }
    return total;
}

/* A tile, ready to be multiplied. */
typedef struct {
    const int32_t *routes;
    int count;
    const float *widened;
    lks_matrix weight; /* its expert's, as is the bias */
    const lks_bf16 *bias;
} open_tile;

static open_tile open_up(lks_cpu_worker *worker, const stage *work, lks_expert_tile tile) {
    size_t columns = work->weight.columns, expert = tile.expert;
    const int32_t *routes = work->scratch.lists + expert * work->args->shape.tokens + tile.first;
    float *widened = lks_cpu_reserve(&worker->scratch, sizeof(float) * tile.count * columns);
    int strips = lks_cpu_tiles(worker->simd, tile.count);
    for (int index = 0; index < strips; index++) {
        lks_range strip = lks_share(tile.count, index, strips);
        for (int i = 0; i < strip.count; i++) {
            lks_cpu_widen(&work->input, routes[strip.first + i] / work->routes_per_input,
                          widened + strip.first * columns + i, strip.count);
        }
    }
    lks_matrix weight = work->weight;
    weight.data = (char *)weight.data + expert * lks_matrix_bytes(&weight);
    return (open_tile){.routes = routes,
                       .count = tile.count,
                       .widened = widened,
                       .weight = weight,
                       .bias = work->bias ? work->bias + expert * weight.rows : NULL};
}

static void multiply_block(const lks_simd *simd, const stage *work, const open_tile *tile,
                           int first_row) {
    int halves = work->gate == LKS_GATE_NONE ? 1 : 2;
    int rows = (int)lks_min(BLOCK, work->outputs - first_row);
    lks_bf16 values[TILE_ROUTES][2 * BLOCK];
    for (int half = 0; half < halves; half++) {
        int row = half * work->outputs + first_row;
        _Alignas(64) lks_cpu_products products[TILE_ROUTES];
        lks_cpu_multiply(simd, &tile->weight, row, tile->widened, tile->count, products);
        for (int i = 0; i < tile->count; i++) {
            simd->narrow(products[i], tile->bias ? tile->bias + row : NULL,
                         values[i] + half * BLOCK, rows);
        }
    }
    for (int i = 0; i < tile->count; i++) {
        lks_bf16 *output = work->output + (size_t)tile->routes[i] * work->outputs + first_row;
        if (work->gate == LKS_GATE_NONE) {
            memcpy(output, values[i], sizeof *output * rows);
            continue;
        }
        lks_gate_args gate = {
            .input = values[i], .output = output, .kind = work->gate, .tokens = 1, .width = BLOCK};
        simd->gate(&gate, 0);
    }
}

static void multiply_share(lks_cpu_worker *worker, const void *context, int index) {
    const stage *work = context;
    open_tile tile = open_up(worker, work, work->scratch.tiles[index / work->shares]);
    lks_range blocks =
        lks_share((int)lks_divide_up(work->outputs, BLOCK), index % work->shares, work->shares);
    for (int block = blocks.first; block < blocks.first + blocks.count; block++) {
        multiply_block(worker->simd, work, &tile, block * BLOCK);
    }
}

static void run_stage(lks_cpu *cpu, stage work, int64_t routes) {
    int tiles = *work.scratch.tile_count;
    if (tiles == 0 || work.outputs == 0) {
        return;
    }
    int wanted = cpu->threads == 1 ? 1 : cpu->threads * TASKS_PER_THREAD;
    work.shares = (int)lks_min(lks_divide_up(wanted, tiles), lks_divide_up(work.outputs, BLOCK));
    int64_t cost = lks_cpu_block_cost((int)(routes / tiles), work.weight.columns) *
                   lks_divide_up(work.weight.rows, (int64_t)BLOCK * work.shares);
    lks_cpu_run(&cpu->device, multiply_share, &work, tiles * work.shares, 1 + cost);
}

static void quantise_route(lks_cpu_worker *worker, const void *context, int route) {
    (void)worker;
    const stage *down = context;
    lks_quantise_args quantise = {.output = down->scratch.gated_codes,
                                  .scaling = down->input.scaling,
                                  .width = down->input.width};
    if (held(down->args, route) != LKS_NO_EXPERT) {
        lks_cpu_quantise_row(&quantise, route,
                             down->scratch.gated + (size_t)route * quantise.width);
    }
}

/* Sums a token's results from those of `experts` that are held here. False if there are none. */
static bool sum_routes(const stage *last, int token, lks_range experts, float *sums) {
    const lks_experts_args *args = last->args;
    int hidden = args->shape.hidden, top_k = args->shape.top_k;
    bool any = false;
    memset(sums, 0, sizeof *sums * hidden);
    for (int route = token * top_k; route < (token + 1) * top_k; route++) {
        int place = args->routes[route].expert - experts.first;
        if (held(args, route) == LKS_NO_EXPERT || place < 0 || place >= experts.count) {
            continue;
        }
        const lks_bf16 *result = last->output + (size_t)route * hidden;
        float weight = args->routes[route].weight;
#pragma omp simd
        for (int i = 0; i < hidden; i++) {
            sums[i] += weight * lks_from_bf16(result[i]);
        }
        any = true;
    }
    return any;
}

static void combine_token(lks_cpu_worker *worker, const void *context, int token) {
    const stage *last = context;
    const lks_experts_args *args = last->args;
    int hidden = args->shape.hidden;
    float *sums = lks_cpu_reserve(&worker->scratch, sizeof *sums * hidden);
    sum_routes(last, token, (lks_range){args->first_expert, args->shape.experts}, sums);
    worker->simd->narrow(sums, NULL, args->output + (size_t)token * hidden, hidden);
}

static void combine_token_in_tree(lks_cpu_worker *worker, const void *context, int token) {
    const stage *last = context;
    const lks_experts_args *args = last->args;
    size_t hidden = args->shape.hidden;
    float *sums =
        lks_cpu_reserve(&worker->scratch, (sizeof *sums + sizeof(lks_bf16) * LKS_LEAVES) * hidden);
    const lks_bf16 *leaves[LKS_LEAVES] = {0};
    for (int i = 0; i < LKS_LEAVES; i++) {
        if (sum_routes(last, token, lks_share(args->tree_experts, i, LKS_LEAVES), sums)) {
            lks_bf16 *leaf = (lks_bf16 *)(sums + hidden) + i * hidden;
            worker->simd->narrow(sums, NULL, leaf, (int)hidden);
            leaves[i] = leaf;
        }
    }
    lks_cpu_add_in_tree(args->output + token * hidden, leaves, LKS_LEAVES, hidden);
}

void lks_cpu_experts(lks_device *device, const lks_experts_args *args) {
    const lks_experts_shape *shape = &args->shape;
    lks_arena arena = {.base = args->scratch, .capacity = lks_experts_scratch_bytes(shape)};
    lks_experts_scratch scratch = lks_experts_scratch_take(shape, &arena);
    stage up = {.args = args,
                .scratch = scratch,
                .weight = args->gate_up,
                .gate = args->gate,
                .bias = args->gate_up_bias,
                .input = {args->input, args->input_scaling, shape->hidden, {0, shape->hidden}},
                .routes_per_input = shape->top_k,
                .output = scratch.gated,
                .outputs = shape->width};
    stage down = {.args = args,
                  .scratch = scratch,
                  .weight = args->down,
                  .bias = args->down_bias,
                  .input = {scratch.gated, {0}, shape->width, {0, shape->width}},
                  .routes_per_input = 1,
                  .output = scratch.results,
                  .outputs = shape->hidden};
    int64_t routes = sort_routes(args, &scratch);
    run_stage((lks_cpu *)device, up, routes);
    if (args->input_scaling.kind != LKS_QUANTISE_NONE && shape->width && routes) {
        down.input.values = scratch.gated_codes;
        down.input.scaling = (lks_scaling){args->input_scaling.kind, scratch.gated_scales};
        if (args->input_scaling.kind == LKS_QUANTISE_STATIC) {
            down.input.scaling.scales = (float *)args->gated_scale;
        }
        lks_cpu_run(device, quantise_route, &down, shape->tokens * shape->top_k,
                    10 * (int64_t)shape->width);
    }
    run_stage((lks_cpu *)device, down, routes);
    lks_cpu_run(device, args->tree_experts ? combine_token_in_tree : combine_token, &down,
                shape->tokens, (int64_t)shape->top_k * shape->hidden);
}
