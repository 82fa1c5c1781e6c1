/* The sums in a tree, and products whose bits do not depend on the batch. */
#include "tests/kernels/ops/linear_reference.h"

static const int token_counts[] = {INPUT_ROWS, 1, 0, 70, 131};

/* The first batch has each input row once, and later ones draw from them. */
static int *pick_rows(op_test *test, int tokens) {
    int *picks = HOST(test, int, tokens);
    for (int token = 0; token < tokens; token++) {
        picks[token] = tokens == INPUT_ROWS ? token : random_below(&test->random, INPUT_ROWS);
    }
    return picks;
}

/* Keeps the first batch's rows in `first`, and compares the others with them. */
static void expect_same_rows(op_test *test, const void *buffer, const int *picks, int tokens,
                             size_t row_bytes, const char **first) {
    const char *rows = download(test, buffer);
    *first = *first ? *first : rows;
    for (int token = 0; token < tokens; token++) {
        expect(test,
               memcmp(rows + token * row_bytes, *first + picks[token] * row_bytes, row_bytes) == 0,
               "token %d of %d has other bits than it had in another batch", token, tokens);
    }
}

static void check_linear(op_test *test, linear_format format, lks_gate_kind gate, lks_dtype dtype) {
    enum {
        ROWS = 320,
        COLUMNS = 288
    };
    size_t scope = begin_case(test, "linear in any batch %s gate=%d dtype=%d", name_of(format).text,
                              gate, dtype);
    input_rows inputs = random_inputs(test, format.input, COLUMNS);
    lks_linear_args args = {.weight = random_matrices(test, format, 1, ROWS, COLUMNS, 0.2f).first,
                            .bias = gate ? INPUT(test, random_bf16(test, ROWS, 0, 1), ROWS) : NULL,
                            .gate = gate,
                            .output_dtype = dtype};
    size_t row_bytes = lks_dtype_bytes(dtype) * (gate ? ROWS / 2 : ROWS);
    const char *first = NULL;
    for (size_t i = 0; i < LKS_LENGTH(token_counts); i++) {
        args.tokens = token_counts[i];
        const int *picks = pick_rows(test, args.tokens);
        args.input = device_rows(test, &inputs, picks, args.tokens, &args.input_scaling);
        args.scratch = device_output(test, sizeof(lks_bf16) * args.tokens * ROWS);
        args.output = device_output(test, row_bytes * args.tokens);
        test->device->ops->linear(test->device, &args);
        expect_same_rows(test, args.output, picks, args.tokens, row_bytes, &first);
    }
    end_case(test, scope);
}

typedef struct {
    int count, rows;
    lks_matrix weights[LKS_LEAVES];
    const float *values[LKS_LEAVES];
    const lks_bf16 *bias; /* on the host */
    input_rows inputs;
} leaves;

/* `padded` is scratch for a row of weights as wide as the input. */
static interval tree_of_products(const leaves *cut, int input, int row, float *padded) {
    interval nodes[LKS_LEAVES] = {0};
    for (int i = 0, first = 0; i < cut->count; first += cut->weights[i++].columns) {
        size_t columns = cut->weights[i].columns;
        memset(padded, 0, sizeof *padded * cut->inputs.columns);
        memcpy(padded + first, cut->values[i] + row * columns, sizeof *padded * columns);
        nodes[i] =
            rounded(sum_of_products(padded, &cut->inputs, input, i ? NULL : cut->bias + row));
    }
    for (int pairs = cut->count / 2; pairs > 0; pairs /= 2) {
        for (int i = 0; i < pairs; i++) {
            nodes[i] = rounded((interval){nodes[2 * i].low + nodes[2 * i + 1].low,
                                          nodes[2 * i].high + nodes[2 * i + 1].high});
        }
    }
    return nodes[0];
}

static leaves make_leaves(op_test *test, linear_format format, int count) {
    static const int groups[LKS_LEAVES] = {0, 1, 2, 1, 0, 0, 1, 1};
    int unit = format.group ? format.group : format.input ? 48 : 40;
    leaves cut = {.count = count, .rows = 72};
    int width = 0;
    for (int i = 0; i < count; i++) {
        int columns = i == count - 1 ? 96 : groups[i] * unit;
        matrix_stack leaf = random_matrices(test, format, 1, cut.rows, columns, 0.2f);
        cut.weights[i] = leaf.first;
        cut.values[i] = leaf.values;
        width += columns;
    }
    cut.bias = random_bf16(test, cut.rows, 0, 1);
    cut.inputs = random_inputs(test, format.input, width);
    return cut;
}

static void check_tree_linear(op_test *test, linear_format format, int count) {
    size_t scope = begin_case(test, "tree_linear %s leaves=%d", name_of(format).text, count);
    leaves cut = make_leaves(test, format, count);
    lks_tree_linear_args args = {
        .weights = cut.weights, .count = count, .bias = INPUT(test, cut.bias, cut.rows)};
    size_t row_bytes = sizeof(lks_bf16) * cut.rows;
    const char *first = NULL;
    for (size_t i = 0; i < LKS_LENGTH(token_counts); i++) {
        args.tokens = token_counts[i];
        const int *picks = pick_rows(test, args.tokens);
        args.input = device_rows(test, &cut.inputs, picks, args.tokens, &args.input_scaling);
        args.scratch = device_output(test, count * row_bytes * args.tokens);
        args.output = device_output(test, row_bytes * args.tokens);
        test->device->ops->tree_linear(test->device, &args);
        expect_same_rows(test, args.output, picks, args.tokens, row_bytes, &first);
    }
    float *padded = HOST(test, float, cut.inputs.columns);
    for (int i = 0; i < INPUT_ROWS * cut.rows; i++) {
        expect_bf16(test, "output", i / cut.rows, i % cut.rows, ((const lks_bf16 *)first)[i],
                    tree_of_products(&cut, i / cut.rows, i % cut.rows, padded));
    }
    end_case(test, scope);
}

enum {
    EXPERTS = 13,
    TOP_K = 5,
    HIDDEN = 96,
    WIDTH = 32,
};

typedef struct {
    lks_experts_args args; /* with all the experts, and no tokens */
    input_rows inputs;
    lks_expert_route routes[INPUT_ROWS][TOP_K];
} mixture;

static lks_matrix from_expert(lks_matrix first, int expert) {
    first.data = (char *)first.data + expert * lks_matrix_bytes(&first);
    return first;
}

/* Returns the output of a rank that holds those experts, on the device. */
static void *run_experts(op_test *test, const mixture *layer, lks_range held, const int *picks,
                         int tokens) {
    lks_experts_args args = layer->args;
    args.shape.tokens = tokens;
    args.shape.experts = held.count;
    args.first_expert = held.first;
    args.gate_up = from_expert(args.gate_up, held.first);
    args.down = from_expert(args.down, held.first);
    lks_expert_route *routes = HOST(test, lks_expert_route, tokens * TOP_K);
    for (int token = 0; token < tokens; token++) {
        memcpy(routes + token * TOP_K, layer->routes[picks[token]], sizeof *layer->routes);
    }
    args.routes = INPUT(test, routes, tokens * TOP_K);
    args.input = device_rows(test, &layer->inputs, picks, tokens, &args.input_scaling);
    args.scratch = device_output(test, lks_experts_scratch_bytes(&args.shape));
    args.output = device_output(test, sizeof(lks_bf16) * tokens * HIDDEN);
    test->device->ops->experts(test->device, &args);
    return args.output;
}

static mixture make_mixture(op_test *test, linear_format format) {
    mixture layer = {.inputs = random_inputs(test, format.input, HIDDEN)};
    layer.args = (lks_experts_args){
        .gated_scale = INPUT(test, &(float){0.01f}, 1),
        .shape = {0, TOP_K, EXPERTS, HIDDEN, WIDTH, format.input != LKS_QUANTISE_NONE},
        .tree_experts = EXPERTS,
        .gate = LKS_GATE_SILU,
        .counters = STATE(test, HOST(test, uint32_t, EXPERTS + 1), EXPERTS + 1),
        .tally = STATE(test, HOST(test, uint64_t, EXPERTS + 1), EXPERTS + 1),
    };
    layer.args.gate_up = random_matrices(test, format, EXPERTS, 2 * WIDTH, HIDDEN, 0.4f).first;
    layer.args.down = random_matrices(test, format, EXPERTS, HIDDEN, WIDTH, 0.4f).first;
    for (int row = 0; row < INPUT_ROWS; row++) {
        const int32_t *experts = shuffled(test, EXPERTS);
        for (int k = 0; k < TOP_K; k++) {
            layer.routes[row][k] =
                (lks_expert_route){experts[k], random_between(&test->random, 0.2f, 1)};
        }
    }
    return layer;
}

/* The sum_tree op of the outputs of `ranks` that share the experts. */
static void *run_on_ranks(op_test *test, const mixture *layer, int ranks, const int *picks,
                          int tokens) {
    size_t length = (size_t)tokens * HIDDEN;
    lks_bf16 *terms = HOST(test, lks_bf16, ranks * length);
    for (int rank = 0; rank < ranks; rank++) {
        void *term = run_experts(test, layer, lks_share(EXPERTS, rank, ranks), picks, tokens);
        memcpy(terms + rank * length, download(test, term), sizeof *terms * length);
    }
    lks_sum_tree_args sum = {INPUT(test, terms, ranks * length),
                             device_output(test, sizeof *terms * length), ranks, length};
    test->device->ops->sum_tree(test->device, &sum);
    return sum.output;
}

/* The experts suites check the plain sum, from which the tree may be a few roundings away. */
static void check_experts(op_test *test, linear_format format) {
    static const int rank_counts[LKS_LENGTH(token_counts)] = {1, 8, 2, 4, 2};
    size_t scope = begin_case(test, "experts on any ranks %s", name_of(format).text);
    mixture layer = make_mixture(test, format);
    const char *first = NULL;
    for (size_t i = 0; i < LKS_LENGTH(token_counts); i++) {
        const int *picks = pick_rows(test, token_counts[i]);
        expect_same_rows(test, run_on_ranks(test, &layer, rank_counts[i], picks, token_counts[i]),
                         picks, token_counts[i], sizeof(lks_bf16) * HIDDEN, &first);
    }
    layer.args.tree_experts = 0;
    const int *each = pick_rows(test, INPUT_ROWS);
    const lks_bf16 *plain = download(test, run_on_ranks(test, &layer, 1, each, INPUT_ROWS));
    double errors = 0, squares = 0;
    for (int i = 0; i < INPUT_ROWS * HIDDEN; i++) {
        errors += pow(lks_from_bf16(((const lks_bf16 *)first)[i]) - lks_from_bf16(plain[i]), 2);
        squares += pow(lks_from_bf16(plain[i]), 2);
    }
    expect(test, sqrt(errors / squares) < (format.input ? 0x1p-5 : 0x1p-7),
           "the tree is %g of the plain sum away from it", sqrt(errors / squares));
    end_case(test, scope);
}

static void check_format(op_test *test, linear_format format, int turn) {
    check_linear(test, format, LKS_GATE_SILU, LKS_BF16);
    check_linear(test, format, LKS_GATE_NONE, LKS_F32);
    check_experts(test, format);
    if (format.input != LKS_QUANTISE_PER_TOKEN) {
        check_tree_linear(test, format, LKS_LEAVES);
        check_tree_linear(test, format, 1 << turn % 3);
    }
}

void determinism_cases(op_test *test) {
    test->device->deterministic = true;
    check_format(test, (linear_format){.dtype = LKS_BF16}, 1);
    for (int i = 0; i < PACKED_FORMATS; i++) {
        check_format(test, packed_formats[i], i);
    }
    for (int i = 0; test->device->multiplies_fp8 && i < FP8_FORMATS; i++) {
        check_format(test, fp8_formats[i], i);
    }
    test->device->deterministic = false;
}
