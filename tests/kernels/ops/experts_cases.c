#include "tests/kernels/ops/linear_reference.h"

#define GATED_SCALE 0.004f /* the static one: small enough that some values saturate */

typedef struct {
    int experts;    /* on all ranks */
    lks_range held; /* here */
    int top_k, hidden, width;
    lks_gate_kind gate;
} layer_shape;

/* How a layer is kept. */
typedef struct {
    linear_format format;
    bool gate_up_bias, down_bias;
} layer_storage;

typedef struct {
    layer_shape shape;
    linear_format format;
    matrix_stack gate_up, down;
    const lks_bf16 *gate_up_bias, *down_bias; /* on the host, or NULL */
    input_rows inputs;
    interval *results; /* [held experts, INPUT_ROWS, hidden] */
} layer;

typedef enum {
    SCATTERED,   /* at random, and some tokens are padding */
    ONE_IDLE,    /* the second expert held here gets no token */
    ALL_ON_ONE,  /* the last expert held here gets every token, and the others none */
    NONE_ARRIVE, /* every route leads elsewhere */
    ROUTINGS,
} routing;

/* Replaces values with what they may be after a trip through FP8, under any scale they may get. */
static void pass_through_fp8(lks_quantisation kind, interval *values, int width) {
    int span = kind == LKS_QUANTISE_PER_GROUP ? LKS_QUANTISATION_GROUP : width;
    for (int first = 0; first < width; first += span) {
        int count = (int)lks_min(span, width - first);
        interval peak = largest_magnitude(values + first, count);
        float least = kind == LKS_QUANTISE_STATIC ? GATED_SCALE : lks_fp8_scale(peak.low);
        float most = kind == LKS_QUANTISE_STATIC ? GATED_SCALE : lks_fp8_scale(peak.high);
        for (int i = first; i < first + count; i++) {
            interval one = fp8_codes(either_way(values[i]), least);
            interval other = fp8_codes(either_way(values[i]), most);
            double low = fmin(one.low, other.low), high = fmax(one.high, other.high);
            values[i] = (interval){fmin(low * least, low * most), fmax(high * least, high * most)};
        }
    }
}

/* Where an activation lies in its interval does not depend on the weights, whose signs are as good
 * as random. So the doubts add up to no more than seven times the root of their squares. */
static interval project_down(const float *weights, const interval *activations, int width,
                             double bias, double precision) {
    double sum = bias, magnitude = fabs(bias), doubt = 0, squares = 0;
#pragma omp simd reduction(+ : sum, magnitude, doubt, squares)
    for (int i = 0; i < width; i++) {
        double term = weights[i] * (activations[i].low + activations[i].high) / 2;
        double slack = fabsf(weights[i]) * (activations[i].high - activations[i].low) / 2;
        sum += term;
        magnitude += fabs(term) + slack;
        doubt += slack;
        squares += slack * slack;
    }
    return around(sum, fmin(doubt, 7 * sqrt(squares)) + precision * magnitude);
}

static interval project_up(const layer *model, size_t input, size_t row) {
    return rounded(sum_of_products(model->gate_up.values + row * model->shape.hidden,
                                   &model->inputs, input,
                                   model->gate_up_bias ? model->gate_up_bias + row : NULL));
}

/* `activations` is scratch, [width]. */
static void run_expert(const layer *model, size_t expert, size_t input, interval *activations) {
    size_t hidden = model->shape.hidden, width = model->shape.width;
    for (size_t i = 0, row = 2 * width * expert; i < width; i++, row++) {
        activations[i] = rounded(gated(model->shape.gate, project_up(model, input, row),
                                       project_up(model, input, row + width)));
    }
    if (model->format.input != LKS_QUANTISE_NONE) {
        pass_through_fp8(model->format.input, activations, (int)width);
    }
    interval *result = model->results + (expert * INPUT_ROWS + input) * hidden;
    for (size_t i = 0, row = hidden * expert; i < hidden; i++, row++) {
        double bias = model->down_bias ? lks_from_bf16(model->down_bias[row]) : 0;
        result[i] = rounded(project_down(model->down.values + row * width, activations, (int)width,
                                         bias, sum_precision(model->format.input)));
    }
}

static layer make_layer(op_test *test, layer_shape shape, layer_storage storage) {
    int held = shape.held.count, hidden = shape.hidden, width = shape.width;
    size_t runs = (size_t)held * INPUT_ROWS;
    float gain = shape.gate == LKS_GATE_CLAMPED           ? 12
                 : lks_is_quantised(storage.format.dtype) ? 6
                                                          : 2;
    layer model = {.shape = shape, .format = storage.format};
    model.gate_up =
        random_matrices(test, storage.format, held, 2 * width, hidden, gain / sqrtf(hidden));
    model.down = random_matrices(test, storage.format, held, hidden, width, 2 / sqrtf(width + 1));
    if (storage.gate_up_bias) {
        model.gate_up_bias = random_bf16(test, (size_t)held * 2 * width, 0, 1);
    }
    if (storage.down_bias) {
        model.down_bias = random_bf16(test, (size_t)held * hidden, 0, 1);
    }
    model.inputs = random_inputs(test, storage.format.input, hidden);
    model.results = HOST(test, interval, runs * hidden);
    interval *activations = HOST(test, interval, runs * width);
#pragma omp parallel for if (test->large)
    for (size_t run = 0; run < runs; run++) {
        run_expert(&model, run / INPUT_ROWS, run % INPUT_ROWS, activations + run * width);
    }
    return model;
}

/* The expert's place among those held here, or a negative number. */
static int held_place(const layer_shape *shape, int expert) {
    return expert < shape->held.first + shape->held.count ? expert - shape->held.first : -1;
}

static void draw_routes(op_test *test, const layer_shape *shape, routing kind,
                        lks_expert_route *routes) {
    bool padding = kind == SCATTERED && random_below(&test->random, 10) == 0;
    bool taken[LKS_MAX_EXPERTS] = {0};
    for (int i = 0; i < shape->top_k; i++) {
        int expert = random_below(&test->random, shape->experts);
        while (taken[expert]) {
            expert = (expert + 1) % shape->experts;
        }
        taken[expert] = true;
        int place = held_place(shape, expert);
        bool dropped =
            padding || (kind == ONE_IDLE && place == 1) || (kind >= ALL_ON_ONE && place >= 0);
        routes[i] = (lks_expert_route){.expert = dropped ? LKS_NO_EXPERT : expert,
                                       .weight = random_between(&test->random, 0.2f, 1)};
    }
    if (kind == ALL_ON_ONE && shape->held.count > 0) {
        routes[random_below(&test->random, shape->top_k)].expert =
            shape->held.first + shape->held.count - 1;
    }
}

/* Writes where a token's output may lie. Returns `row`, or NO_INPUT if it has no route here. */
static int follow_routes(const layer *model, const lks_expert_route *routes, int row,
                         interval *output) {
    size_t hidden = model->shape.hidden;
    int pick = NO_INPUT;
    for (int route = 0; route < model->shape.top_k; route++) {
        int place = held_place(&model->shape, routes[route].expert);
        if (place < 0) {
            continue;
        }
        pick = row;
        const interval *result = model->results + ((size_t)place * INPUT_ROWS + row) * hidden;
        for (size_t i = 0; i < hidden; i++) {
            output[i] = add_scaled(output[i], routes[route].weight, result[i]);
        }
    }
    return pick;
}

static void add_to_tally(const layer_shape *shape, const lks_expert_route *routes, size_t count,
                         uint64_t *tally) {
    bool touched[LKS_MAX_EXPERTS] = {0};
    for (size_t i = 0; i < count; i++) {
        int place = held_place(shape, routes[i].expert);
        if (place >= 0) {
            tally[place]++;
            tally[shape->held.count] += !touched[place];
            touched[place] = true;
        }
    }
}

/* `args` has all but the input, the routes and the output. */
static void check_routing(op_test *test, const layer *model, lks_experts_args args, routing kind,
                          uint64_t *tally) {
    const layer_shape *shape = &model->shape;
    size_t tokens = args.shape.tokens, hidden = shape->hidden, top_k = shape->top_k;
    size_t scope = begin_case(
        test, "experts %s tokens=%zu held=%d of %d top_k=%zu hidden=%zu width=%d routing=%d",
        name_of(model->format).text, tokens, shape->held.count, shape->experts, top_k, hidden,
        shape->width, kind);
    lks_expert_route *routes = HOST(test, lks_expert_route, tokens * top_k);
    int *picks = HOST(test, int, tokens);
    interval *expected = HOST(test, interval, tokens * hidden);
    for (size_t token = 0; token < tokens; token++) {
        draw_routes(test, shape, kind, routes + token * top_k);
        picks[token] =
            follow_routes(model, routes + token * top_k, random_below(&test->random, INPUT_ROWS),
                          expected + token * hidden);
    }
    args.input = device_rows(test, &model->inputs, picks, (int)tokens, &args.input_scaling);
    args.routes = INPUT(test, routes, tokens * top_k);
    args.output = device_output(test, sizeof(lks_bf16) * tokens * hidden);
    test->device->ops->experts(test->device, &args);

    const lks_bf16 *output = download(test, args.output);
    for (size_t i = 0; i < tokens * hidden; i++) {
        expect_bf16(test, "output", i / hidden, i % hidden, output[i], expected[i]);
    }
    add_to_tally(shape, routes, tokens * top_k, tally);
    expect_contents(test, "halves of the tally", args.tally, tally, sizeof(uint32_t));
    end_case(test, scope);
}

static const lks_bf16 *device_bias(op_test *test, const lks_bf16 *bias, int experts, int rows) {
    return bias ? INPUT(test, bias, (size_t)experts * rows) : NULL;
}

/* All of a layer's runs share its counters and its tally, as a model's steps do. */
static void check_stored(op_test *test, layer_storage storage, layer_shape shape, int most_tokens) {
    static const int token_counts[] = {1, 300, 0, 2, 3, 16, 17, 1500, 64, 40, 130};
    size_t scope =
        begin_case(test, "experts %s held=%d hidden=%d width=%d", name_of(storage.format).text,
                   shape.held.count, shape.hidden, shape.width);
    layer model = make_layer(test, shape, storage);
    size_t places = shape.held.count + 1;
    uint64_t *tally = HOST(test, uint64_t, places);
    for (size_t i = 0; i < places; i++) {
        tally[i] = UINT32_MAX - i; /* about to carry */
    }
    lks_experts_args args = {
        .shape = {0, shape.top_k, shape.held.count, shape.hidden, shape.width,
                  storage.format.input != LKS_QUANTISE_NONE},
        .first_expert = shape.held.first,
        .gate_up = model.gate_up.first,
        .down = model.down.first,
        .gate_up_bias = device_bias(test, model.gate_up_bias, shape.held.count, 2 * shape.width),
        .down_bias = device_bias(test, model.down_bias, shape.held.count, shape.hidden),
        .gated_scale = storage.format.input == LKS_QUANTISE_STATIC
                           ? INPUT(test, &(float){GATED_SCALE}, 1)
                           : NULL,
        .gate = shape.gate,
        .counters = device_state(test, HOST(test, uint32_t, places), sizeof(uint32_t) * places),
        .tally = STATE(test, tally, places),
    };
    for (size_t i = 0; i < LKS_LENGTH(token_counts); i++) {
        args.shape.tokens = token_counts[i];
        if (args.shape.tokens > most_tokens) {
            continue;
        }
        args.scratch = device_output(test, lks_experts_scratch_bytes(&args.shape));
        for (routing kind = 0; kind < (args.shape.tokens > 300 ? NONE_ARRIVE : ROUTINGS); kind++) {
            /* The other formats share BF16's sorting, so they take the odd routings in turn. */
            if (storage.format.dtype == LKS_BF16 || kind == SCATTERED || kind == i % ROUTINGS) {
                check_routing(test, &model, args, kind, tally);
            }
        }
    }
    end_case(test, scope);
}

static void check_layer(op_test *test, layer_shape shape, int most_tokens) {
    check_stored(test, (layer_storage){.format = {.dtype = LKS_BF16}}, shape, most_tokens);
}

static void check_format(op_test *test, linear_format format) {
    layer_storage plain = {.format = format}, biased = {format, true, true};
    check_stored(test, plain, (layer_shape){7, {0, 7}, 3, 96, 160, LKS_GATE_SILU}, 300);
    check_stored(test, biased, (layer_shape){7, {2, 3}, 4, 160, 96, LKS_GATE_CLAMPED}, 130);
    check_stored(test, (layer_storage){format, false, true},
                 (layer_shape){7, {3, 4}, 3, 96, 0, LKS_GATE_SILU}, 64);
    check_stored(test, plain, (layer_shape){7, {7, 0}, 3, 96, 96, LKS_GATE_SILU}, 1);
    if (test->large) { /* few routes to each of many experts */
        check_stored(test, (layer_storage){format, true, false},
                     (layer_shape){64, {0, 64}, 4, 576, 288, LKS_GATE_SILU}, 300);
    }
}

void packed_experts_cases(op_test *test) {
    for (int i = 0; i < PACKED_FORMATS; i++) {
        linear_format format = packed_formats[i];
        check_format(test, format);
        if (lks_dtype_bits(format.dtype) == 8) {
            check_stored(test, (layer_storage){.format = format},
                         (layer_shape){4, {0, 4}, 2, 72, 32, LKS_GATE_GELU}, 130);
        }
        if (test->large && format.dtype == LKS_MXFP4) { /* gpt-oss has these widths */
            check_stored(test, (layer_storage){format, true, true},
                         (layer_shape){8, {2, 3}, 4, 2880, 2880, LKS_GATE_CLAMPED}, 300);
        } else if (test->large && (format.group == 128 || format.dtype == LKS_NVFP4)) {
            check_stored(test, (layer_storage){.format = format},
                         (layer_shape){16, {4, 4}, 8, 2048, 768, LKS_GATE_SILU}, 130);
        }
    }
}

void fp8_experts_cases(op_test *test) {
    for (int i = 0; test->device->multiplies_fp8 && i < FP8_FORMATS; i++) {
        layer_storage plain = {.format = fp8_formats[i]};
        check_format(test, fp8_formats[i]);
        if (test->large) {
            check_stored(test, plain, (layer_shape){4, {0, 4}, 2, 576, 160, LKS_GATE_SILU}, 1500);
            check_stored(test, plain, (layer_shape){16, {4, 8}, 8, 2048, 768, LKS_GATE_SILU}, 300);
        }
    }
}

void experts_cases(op_test *test) {
    check_stored(test, (layer_storage){{.dtype = LKS_BF16}, true, true},
                 (layer_shape){7, {2, 4}, 4, 72, 96, LKS_GATE_CLAMPED}, 300);
    check_layer(test, (layer_shape){7, {0, 7}, 3, 72, 96, LKS_GATE_SILU}, 1500);
    check_layer(test, (layer_shape){7, {2, 3}, 3, 72, 160, LKS_GATE_GELU}, 300);
    check_layer(test, (layer_shape){7, {7, 0}, 3, 72, 96, LKS_GATE_SILU}, 300);
    check_layer(test, (layer_shape){7, {3, 4}, 3, 72, 0, LKS_GATE_SILU}, 300);
    check_layer(test, (layer_shape){1, {0, 1}, 1, 576, 32, LKS_GATE_GELU_TANH}, 300);
    check_layer(test, (layer_shape){512, {0, 512}, 16, 8, 32, LKS_GATE_SILU}, 300);
    if (takes_size(test, 37)) {
        check_layer(test, (layer_shape){4, {0, 4}, 2, 37, 32, LKS_GATE_SILU}, 64);
    }
    if (test->large) {
        check_layer(test, (layer_shape){512, {100, 300}, 10, 72, 32, LKS_GATE_SILU}, 1500);
        check_layer(test, (layer_shape){12, {0, 12}, 8, 576, 160, LKS_GATE_SILU}, 1500);
        check_layer(test, (layer_shape){6, {1, 4}, 2, 2048, 96, LKS_GATE_SILU}, 300);
        /* Qwen3-30B-A3B has these widths. */
        check_layer(test, (layer_shape){16, {4, 8}, 8, 2048, 768, LKS_GATE_SILU}, 1500);
    }
}
