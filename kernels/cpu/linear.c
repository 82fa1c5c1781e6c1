/* Tokens are taken a batch at a time. The batch is widened to floats in tiles, which the threads
 * share; each then takes a block of weight rows, which stays in its cache for all the tiles. */
#include "kernels/cpu/product.h"

enum {
    /* Enough to hide the reading of the weights, and few enough to stay in the last-level cache. */
    BATCH_TOKENS = 192,
};

typedef struct {
    const lks_linear_args *args;
    lks_cpu_activations input;
    void *output; /* [args->tokens, weight.rows] */
    lks_range tokens;
    int tiles;
    float *widened; /* for each tile, [columns, its tokens] */
} batch;

static void widen_tile(lks_cpu_worker *worker, const void *context, int index) {
    (void)worker;
    const batch *work = context;
    size_t columns = work->args->weight.columns;
    lks_range tile = lks_share(work->tokens.count, index, work->tiles);
    float *target = work->widened + tile.first * columns;
    for (int token = 0; token < tile.count; token++) {
        lks_cpu_widen(&work->input, work->tokens.first + tile.first + token, target + token,
                      tile.count);
    }
}

static void store_products(const lks_simd *simd, const batch *work, int token, int first_row,
                           const float *products) {
    const lks_linear_args *args = work->args;
    int rows = (int)lks_min(LKS_SIMD_BLOCK_ROWS, args->weight.rows - first_row);
    size_t offset = (size_t)token * args->weight.rows + first_row;
    if (args->output_dtype == LKS_F32) {
        memcpy((float *)work->output + offset, products, sizeof(float) * rows);
    } else {
        const lks_bf16 *bias = args->bias ? args->bias + first_row : NULL;
        simd->narrow(products, bias, (lks_bf16 *)work->output + offset, rows);
    }
}

static void multiply_block(lks_cpu_worker *worker, const void *context, int block) {
    const batch *work = context;
    int first_row = block * LKS_SIMD_BLOCK_ROWS;
    _Alignas(64) lks_cpu_products products[BATCH_TOKENS];
    lks_cpu_multiply(worker->simd, &work->args->weight, first_row, work->widened,
                     work->tokens.count, products);
    for (int token = 0; token < work->tokens.count; token++) {
        store_products(worker->simd, work, work->tokens.first + token, first_row, products[token]);
    }
}

static void multiply_batch(lks_cpu *cpu, const lks_linear_args *args, lks_cpu_activations input,
                           lks_range tokens) {
    int64_t elements = (int64_t)tokens.count * args->weight.columns;
    batch work = {
        .args = args,
        .input = input,
        .output = args->gate == LKS_GATE_NONE ? args->output : args->scratch,
        .tokens = tokens,
        .tiles = lks_cpu_tiles(cpu->simd, tokens.count),
        .widened = lks_cpu_reserve(&cpu->shared, sizeof(float) * elements),
    };
    lks_cpu_run(&cpu->device, widen_tile, &work, work.tiles, elements / work.tiles);

    int blocks = (int)lks_divide_up(args->weight.rows, LKS_SIMD_BLOCK_ROWS);
    int64_t cost = lks_cpu_block_cost(tokens.count, args->weight.columns);
    lks_cpu_run(&cpu->device, multiply_block, &work, blocks, cost);
}

static void apply_gate(lks_cpu *cpu, const lks_linear_args *args) {
    int width = args->weight.rows / 2;
    bool quantised = args->output_scaling.kind != LKS_QUANTISE_NONE;
    lks_bf16 *gated = quantised
                          ? lks_cpu_reserve(&cpu->shared, sizeof *gated * args->tokens * width)
                          : args->output;
    lks_cpu_gate(&cpu->device, &(lks_gate_args){.input = args->scratch,
                                                .output = gated,
                                                .kind = args->gate,
                                                .tokens = args->tokens,
                                                .width = width});
    if (quantised) {
        lks_cpu_quantise(&cpu->device, &(lks_quantise_args){.input = gated,
                                                            .output = args->output,
                                                            .scaling = args->output_scaling,
                                                            .tokens = args->tokens,
                                                            .width = width});
    }
}

/* The input's rows are `width` long, and the weight meets those from `first_column` on. */
static void multiply(lks_cpu *cpu, const lks_linear_args *args, int width, int first_column) {
    lks_cpu_activations input = {
        args->input, args->input_scaling, width, {first_column, args->weight.columns}};
    int batches = (int)lks_divide_up(args->tokens, BATCH_TOKENS);
    for (int index = 0; index < batches; index++) {
        multiply_batch(cpu, args, input, lks_share(args->tokens, index, batches));
    }
}

void lks_cpu_linear(lks_device *device, const lks_linear_args *args) {
    multiply((lks_cpu *)device, args, args->weight.columns, 0);
    if (args->gate != LKS_GATE_NONE) {
        apply_gate((lks_cpu *)device, args);
    }
}

void lks_cpu_tree_linear(lks_device *device, const lks_tree_linear_args *args) {
    size_t length = (size_t)args->tokens * args->weights[0].rows;
    int width = 0;
    for (int i = 0; i < args->count; i++) {
        width += args->weights[i].columns;
    }
    for (int i = 0, first_column = 0; i < args->count; first_column += args->weights[i++].columns) {
        lks_linear_args leaf = {
            .input = args->input,
            .input_scaling = args->input_scaling,
            .weight = args->weights[i],
            .bias = i == 0 ? args->bias : NULL,
            .output = args->count == 1 ? args->output : args->scratch + i * length,
            .tokens = args->tokens,
        };
        multiply((lks_cpu *)device, &leaf, width, first_column);
    }
    if (args->count > 1) {
        lks_cpu_sum_tree(device,
                         &(lks_sum_tree_args){args->scratch, args->output, args->count, length});
    }
}
