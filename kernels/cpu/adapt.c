/* Two rounds of the products that `linear` is made of: each tile's tokens times each block of its
 * adapter's A, and then what that gave times each run of blocks of B. */
#include "kernels/cpu/product.h"

enum {
    BLOCK = LKS_SIMD_BLOCK_ROWS,
    RUN = 16 * BLOCK, /* outputs of one task */
};

typedef struct {
    const lks_adapt_args *args;
    int tasks_per_tile;
    int part;
} task_round;

/* Tokens as lks_cpu_multiply takes them. */
static float *widen(lks_cpu_worker *worker, const lks_adapter_tile *tile, const lks_bf16 *values,
                    size_t stride, int columns) {
    float *widened = lks_cpu_reserve(&worker->scratch, sizeof(float) * tile->tokens * columns);
    int groups = lks_cpu_tiles(worker->simd, tile->tokens);
    for (int index = 0; index < groups; index++) {
        lks_range group = lks_share(tile->tokens, index, groups);
        for (int token = 0; token < group.count; token++) {
            lks_cpu_activations row = {.values = values + tile->rows[group.first + token] * stride,
                                       .width = columns,
                                       .columns = {0, columns}};
            lks_cpu_widen(&row, 0, widened + (size_t)group.first * columns + token, group.count);
        }
    }
    return widened;
}

static float scale_of_rank(const lks_lora *lora, int rank) {
    const lks_lora_part *part = lora->parts;
    while (rank < part->first_rank || rank >= part->first_rank + part->rank) {
        part++;
    }
    return part->scale;
}

/* The scratch becomes BF16 [tokens, most_rank]. */
static void shrink(lks_cpu_worker *worker, const void *context, int index) {
    const task_round *work = context;
    const lks_adapt_args *args = work->args;
    const lks_adapter_tile *tile = &args->tiles[index / work->tasks_per_tile];
    const lks_lora *lora = &args->stack.loras[tile->adapter];
    int first = index % work->tasks_per_tile * BLOCK;
    if (tile->tokens == 0 || first >= lora->rank) {
        return;
    }
    lks_matrix a = {.data = lora->a, .rows = lora->rank, .columns = args->columns};
    _Alignas(64) lks_cpu_products products[LKS_WIDE_ADAPTER_TILE];
    lks_cpu_multiply(worker->simd, &a, first,
                     widen(worker, tile, args->input, a.columns, a.columns), tile->tokens,
                     products);
    for (int rank = first; rank < lks_min(first + BLOCK, lora->rank); rank++) {
        float scale = scale_of_rank(lora, rank);
        for (int token = 0; token < tile->tokens; token++) {
            size_t place = (size_t)tile->rows[token] * args->stack.most_rank + rank;
            ((lks_bf16 *)args->scratch)[place] = lks_to_bf16(scale * products[token][rank - first]);
        }
    }
}

static void expand(lks_cpu_worker *worker, const void *context, int index) {
    const task_round *work = context;
    const lks_adapt_args *args = work->args;
    const lks_adapter_tile *tile = &args->tiles[index / work->tasks_per_tile];
    const lks_lora_part *part = &args->stack.loras[tile->adapter].parts[work->part];
    if (tile->tokens == 0 || part->rank == 0) {
        return;
    }
    lks_range outputs = args->stack.parts[work->part];
    lks_matrix b = {.data = part->b, .rows = outputs.count, .columns = part->rank};
    const float *shrunk = widen(worker, tile, (const lks_bf16 *)args->scratch + part->first_rank,
                                args->stack.most_rank, part->rank);
    int start = index % work->tasks_per_tile * RUN;
    for (int first = start; first < lks_min(start + RUN, outputs.count); first += BLOCK) {
        _Alignas(64) lks_cpu_products terms[LKS_WIDE_ADAPTER_TILE];
        lks_cpu_multiply(worker->simd, &b, first, shrunk, tile->tokens, terms);
        for (int token = 0; token < tile->tokens; token++) {
            lks_bf16 *sums =
                args->products + (size_t)tile->rows[token] * args->rows + outputs.first + first;
            worker->simd->narrow(terms[token], sums, sums,
                                 (int)lks_min(BLOCK, outputs.count - first));
        }
    }
}

void lks_cpu_adapt(lks_device *device, const lks_adapt_args *args) {
    int tokens = (int)lks_divide_up(args->tokens, lks_max(args->tile_count, 1)); /* in a tile */
    task_round work = {.args = args,
                       .tasks_per_tile = (int)lks_divide_up(args->stack.most_rank, BLOCK)};
    lks_cpu_run(device, shrink, &work, args->tile_count * work.tasks_per_tile,
                1 + lks_cpu_block_cost(tokens, args->columns));
    for (; work.part < args->stack.part_count; work.part++) {
        work.tasks_per_tile = (int)lks_divide_up(args->stack.parts[work.part].count, RUN);
        lks_cpu_run(device, expand, &work, args->tile_count * work.tasks_per_tile,
                    RUN / BLOCK * lks_cpu_block_cost(tokens, LKS_ADAPTER_RANK_UNIT));
    }
    if (args->gate != LKS_GATE_NONE) {
        lks_cpu_gate(device, &(lks_gate_args){.input = args->products,
                                              .output = args->gated,
                                              .kind = args->gate,
                                              .tokens = args->tokens,
                                              .width = args->rows / 2});
    }
}
