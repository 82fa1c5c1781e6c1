/* `adapt`, and the tiles that it is given. */
#include "tests/kernels/ops/linear_reference.h"

enum {
    ADAPTERS = 4,
    PARTS = 3,
};

typedef struct {
    const char *name;
    int columns, rows;
    lks_gate_kind gate;
    int part_count;
    lks_range parts[PARTS];
    int ranks[ADAPTERS][PARTS];
} stack_shape;

/* An adapter's weights on the host. */
typedef struct {
    const lks_bf16 *a, *b[PARTS];
    lks_lora lora;
} host_lora;

static host_lora draw_lora(op_test *test, const stack_shape *shape, const int *ranks) {
    host_lora made = {0};
    for (int i = 0; i < shape->part_count; i++) {
        int outputs = shape->parts[i].count;
        made.b[i] = random_bf16(test, (size_t)outputs * ranks[i], 0, 0.3f);
        made.lora.parts[i] = (lks_lora_part){
            .b = device_matrix(test, made.b[i], outputs, ranks[i]).data,
            .first_rank = made.lora.rank,
            .rank = ranks[i],
            .scale = random_between(&test->random, 0.3f, 3),
        };
        made.lora.rank += ranks[i];
    }
    made.a = random_bf16(test, (size_t)made.lora.rank * shape->columns, 0,
                         2 / sqrtf((float)shape->columns + 1));
    made.lora.a = device_matrix(test, made.a, made.lora.rank, shape->columns).data;
    return made;
}

/* Chunks of random lengths and adapters, and then padding. Returns each token's adapter. */
static const int *draw_tiles(op_test *test, int longest_chunk, lks_adapt_args *args) {
    int tokens = args->tokens, real = tokens - tokens / 8;
    int *adapters = HOST(test, int, tokens);
    lks_chunk *chunks = HOST(test, lks_chunk, tokens);
    int32_t *chunk_adapters = HOST(test, int32_t, tokens);
    int count = 0;
    for (int row = 0; row < real; count++) {
        int length = 1 + (int)(random_bits(&test->random) % longest_chunk);
        chunks[count].tokens = (int)lks_min(length, real - row);
        chunk_adapters[count] = count ? (int)(random_bits(&test->random) % (ADAPTERS + 1)) : 1;
        for (int i = 0; i < chunks[count].tokens; i++) {
            adapters[row++] = chunk_adapters[count];
        }
    }
    args->tile_count = lks_adapter_tiles_limit(tokens, ADAPTERS);
    lks_adapter_tile *tiles = HOST(test, lks_adapter_tile, args->tile_count);
    lks_adapter_step step = {chunks, chunk_adapters, count, tokens, ADAPTERS};
    expect(test, lks_plan_adapter_tiles(&step, tiles) <= args->tile_count, "too many tiles");
    args->tiles = INPUT(test, tiles, args->tile_count);
    return adapters;
}

/* Where the sum of products with values that lie in `ranges` may lie, when it is added in FP32. */
static interval dot(const lks_bf16 *weights, const interval *ranges, int count, double start) {
    double middle = start, slack = 0, magnitude = fabs(start);
    for (int i = 0; i < count; i++) {
        double weight = lks_from_bf16(weights[i]);
        middle += weight * (ranges[i].low + ranges[i].high) / 2;
        slack += fabs(weight) * (ranges[i].high - ranges[i].low) / 2;
        magnitude += fabs(weight * ranges[i].high);
    }
    return around(middle, slack + magnitude * 0x1p-20);
}

static void add_terms(const stack_shape *shape, const host_lora *host, const interval *input,
                      interval *products) {
    for (int i = 0; i < shape->part_count; i++) {
        const lks_lora_part *part = &host->lora.parts[i];
        interval shrunk[LKS_MAX_ADAPTER_RANK];
        for (int rank = 0; rank < part->rank; rank++) {
            const lks_bf16 *row = host->a + (size_t)(part->first_rank + rank) * shape->columns;
            interval sum = dot(row, input, shape->columns, 0);
            shrunk[rank] = rounded((interval){sum.low * part->scale, sum.high * part->scale});
        }
        for (int row = 0; part->rank && row < shape->parts[i].count; row++) {
            interval *sum = &products[shape->parts[i].first + row];
            *sum = dot(host->b[i] + (size_t)row * part->rank, shrunk, part->rank, sum->low);
        }
    }
}

static void expect_row(op_test *test, const stack_shape *shape, size_t token,
                       const interval *products, const lks_bf16 *results) {
    int width = shape->gate ? shape->rows / 2 : shape->rows;
    for (int i = 0; i < width; i++) {
        interval range =
            shape->gate ? gated(shape->gate, rounded(products[i]), rounded(products[width + i]))
                        : products[i];
        expect_bf16(test, "output", token, i, results[token * width + i], range);
    }
}

static void check_adapt(op_test *test, const stack_shape *shape, int tokens, int longest_chunk) {
    size_t scope = begin_case(test, "adapt %s tokens=%d", shape->name, tokens);
    size_t columns = shape->columns, rows = shape->rows;
    const lks_bf16 *input = random_bf16(test, tokens * columns, 0, 2);
    const lks_bf16 *base = random_bf16(test, tokens * rows, 0, 2);
    lks_adapt_args args = {
        .input = INPUT(test, input, tokens * columns),
        .products = STATE(test, base, tokens * rows),
        .stack = {.part_count = shape->part_count},
        .gate = shape->gate,
        .gated = shape->gate ? device_output(test, sizeof(lks_bf16) * tokens * (rows / 2)) : NULL,
        .tokens = tokens,
        .columns = shape->columns,
        .rows = shape->rows,
    };
    memcpy(args.stack.parts, shape->parts, sizeof shape->parts);
    host_lora hosts[ADAPTERS + 1] = {0};
    lks_lora loras[ADAPTERS + 1] = {0};
    for (int i = 1; i <= ADAPTERS; i++) {
        hosts[i] = draw_lora(test, shape, shape->ranks[i - 1]);
        loras[i] = hosts[i].lora;
        args.stack.most_rank = (int)lks_max(args.stack.most_rank, loras[i].rank);
    }
    args.stack.loras = INPUT(test, loras, ADAPTERS + 1);
    args.scratch = device_output(test, lks_adapt_scratch_bytes(&args.stack, tokens));
    const int *adapters = draw_tiles(test, longest_chunk, &args);
    test->device->ops->adapt(test->device, &args);

    const lks_bf16 *results = download(test, shape->gate ? args.gated : args.products);
    interval *values = HOST(test, interval, columns), *products = HOST(test, interval, rows);
    for (size_t token = 0; token < (size_t)tokens; token++) {
        for (size_t i = 0; i < columns; i++) {
            values[i] = around(lks_from_bf16(input[token * columns + i]), 0);
        }
        for (size_t i = 0; i < rows; i++) {
            products[i] = around(lks_from_bf16(base[token * rows + i]), 0);
        }
        add_terms(shape, &hosts[adapters[token]], values, products);
        expect_row(test, shape, token, products, results);
    }
    end_case(test, scope);
}

void adapt_cases(op_test *test) {
    /* clang-format off */
    static const stack_shape shapes[] = {
        {"qkv", 72, 680, LKS_GATE_NONE, 3, {{0, 552}, {552, 40}, {592, 80}},
         {{16, 16, 16}, {128, 0, 32}, {0, 48, 0}, {0, 0, 0}}},
        {"output", 2312, 72, LKS_GATE_NONE, 1, {{0, 72}}, {{16}, {16}, {0}, {16}}},
        {"gated", 136, 1088, LKS_GATE_SILU, 2, {{0, 544}, {544, 544}},
         {{16, 16}, {0, 32}, {128, 128}, {16, 0}}},
        {"odd", 37, 61, LKS_GATE_NONE, 2, {{0, 27}, {27, 34}}, {{16, 32}, {0, 16}, {16}, {0}}},
        {"no inputs", 0, 72, LKS_GATE_NONE, 1, {{0, 72}}, {{16}, {32}, {0}, {16}}},
        {"no outputs", 72, 0, LKS_GATE_GELU_TANH, 2, {{0}}, {{0}}},
    };
    static const stack_shape llama[] = {
        {"llama gate_up", 4096, 28672, LKS_GATE_SILU, 2, {{0, 14336}, {14336, 14336}},
         {{16, 16}, {16, 16}, {64, 64}, {0, 16}}},
        {"llama down", 14336, 4096, LKS_GATE_NONE, 1, {{0, 4096}}, {{16}, {16}, {128}, {32}}},
    };
    /* clang-format on */
    for (size_t i = 0; i < LKS_LENGTH(shapes); i++) {
        if (takes_size(test, shapes[i].columns)) {
            check_adapt(test, &shapes[i], i == 0 ? 0 : 1, 1);
            check_adapt(test, &shapes[i], 27, 3);
            check_adapt(test, &shapes[i], 110, 20);
        }
    }
    for (size_t i = 0; test->large && i < LKS_LENGTH(llama); i++) {
        check_adapt(test, &llama[i], 16, 1);
        check_adapt(test, &llama[i], 256, 1);
    }
}
