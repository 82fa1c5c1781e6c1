/* `linear`, and `gate`, which it may end with. */
#include "tests/kernels/ops/linear_reference.h"

static void check_gate(op_test *test, lks_gate_kind kind, int tokens, int width, float spread) {
    size_t scope =
        begin_case(test, "gate kind=%d tokens=%d width=%d spread=%g", kind, tokens, width, spread);
    lks_bf16 *input = random_bf16(test, 2 * tokens * width, 0, spread);
    lks_gate_args args = {.input = INPUT(test, input, 2 * tokens * width),
                          .output = device_output(test, sizeof *input * tokens * width),
                          .kind = kind,
                          .tokens = tokens,
                          .width = width};
    test->device->ops->gate(test->device, &args);
    const lks_bf16 *output = download(test, args.output);
    for (int token = 0; token < tokens; token++) {
        const lks_bf16 *row = input + 2 * token * width;
        for (int i = 0; i < width; i++) {
            expect_bf16(test, "output", token, i, output[token * width + i],
                        gated(kind, around(lks_from_bf16(row[i]), 0),
                              around(lks_from_bf16(row[width + i]), 0)));
        }
    }
    end_case(test, scope);
}

/* A shared expert has one gate a token and is added in place; attention has one an element. */
static void check_sigmoid_gate(op_test *test, int tokens, int width, int broadcast_stride) {
    size_t scope = begin_case(test, "sigmoid gate width=%d broadcast=%d", width, broadcast_stride);
    int stride = broadcast_stride ? broadcast_stride : width;
    lks_bf16 *input = random_bf16(test, tokens * stride, 0, 8);
    lks_bf16 *factors = random_bf16(test, tokens * width, 0, 3);
    lks_bf16 *before = random_bf16(test, tokens * width, 0, 1);
    lks_gate_args args = {.input = INPUT(test, input, tokens * stride),
                          .broadcast_stride = broadcast_stride,
                          .factors = INPUT(test, factors, tokens * width),
                          .factor_stride = width,
                          .output = STATE(test, before, tokens * width),
                          .kind = LKS_GATE_SIGMOID,
                          .tokens = tokens,
                          .width = width};
    args.addend = broadcast_stride ? args.output : NULL;
    test->device->ops->gate(test->device, &args);
    const lks_bf16 *output = download(test, args.output);
    for (int i = 0; i < tokens * width; i++) {
        double gate = lks_from_bf16(input[broadcast_stride ? i / width * stride : i]);
        double product = lks_from_bf16(factors[i]) / (1 + exp(-gate));
        double sum = product + (args.addend ? lks_from_bf16(before[i]) : 0);
        expect_bf16(test, "output", i / width, i % width, output[i],
                    around(sum, 0x1p-17 * (fabs(product) + fabs(sum))));
    }
    end_case(test, scope);
}

void gate_cases(op_test *test) {
    check_sigmoid_gate(test, 7, 200, 0);
    check_sigmoid_gate(test, 7, 200, 32);
    for (int kind = LKS_GATE_SILU; kind <= LKS_GATE_CLAMPED; kind++) {
        check_gate(test, kind, 0, 32, 6);
        check_gate(test, kind, 3, 0, 6);
        check_gate(test, kind, 1, 14336, 6);
        check_gate(test, kind, 150, takes_size(test, 77) ? 77 : 72, 6);
        check_gate(test, kind, 5, 200, 300);
    }
}

/* A matrix, and its products with the input rows. */
typedef struct {
    linear_format format;
    lks_matrix matrix;
    input_rows inputs;
    const lks_bf16 *bias;     /* on the host */
    const interval *products; /* [INPUT_ROWS, rows] */
} layer;

typedef struct {
    bool bias;
    lks_gate_kind gate;
    lks_dtype output_dtype;
    lks_quantisation output_scaling;
} variant;

/* A shape takes the first 3, 8 or all of them. */
static const variant variants[] = {
    {0},
    {.bias = true},
    {.output_dtype = LKS_F32},
    {.gate = LKS_GATE_SILU},
    {.gate = LKS_GATE_SILU, .bias = true},
    {.gate = LKS_GATE_GELU},
    {.gate = LKS_GATE_GELU_TANH, .bias = true},
    {.gate = LKS_GATE_CLAMPED, .bias = true},
    {.gate = LKS_GATE_SILU, .output_scaling = LKS_QUANTISE_STATIC},
    {.gate = LKS_GATE_SILU, .output_scaling = LKS_QUANTISE_PER_TOKEN, .bias = true},
    {.gate = LKS_GATE_SILU, .output_scaling = LKS_QUANTISE_PER_GROUP},
};

static layer make_layer(op_test *test, linear_format format, int rows, int columns) {
    matrix_stack weights = random_matrices(test, format, 1, rows, columns, 3 / sqrtf(columns + 1));
    input_rows inputs = random_inputs(test, format.input, columns);
    interval *products = HOST(test, interval, (size_t)INPUT_ROWS * rows);
#pragma omp parallel for if (test->large && (size_t)rows * columns > 100000)
    for (size_t row = 0; row < (size_t)rows; row++) {
        for (size_t input = 0; input < INPUT_ROWS; input++) {
            products[input * rows + row] =
                sum_of_products(weights.values + row * columns, &inputs, input, NULL);
        }
    }
    return (layer){.format = format,
                   .matrix = weights.first,
                   .inputs = inputs,
                   .bias = random_bf16(test, rows, 0, 2),
                   .products = products};
}

static interval product(const layer *model, size_t input, size_t row, bool bias) {
    interval sum = model->products[input * model->matrix.rows + row];
    return bias ? add_scaled(sum, 1, around(lks_from_bf16(model->bias[row]), 0)) : sum;
}

/* [INPUT_ROWS, width], before any quantisation. */
static const interval *expected_rows(op_test *test, const layer *model, variant kind,
                                     size_t width) {
    interval *expected = HOST(test, interval, INPUT_ROWS * width);
    for (size_t i = 0; i < INPUT_ROWS * width; i++) {
        interval range = product(model, i / width, i % width, kind.bias);
        if (kind.gate) {
            interval up = product(model, i / width, width + i % width, kind.bias);
            range = gated(kind.gate, rounded(range), rounded(up));
        }
        range = kind.output_dtype == LKS_F32 ? range : rounded(range);
        expected[i] = kind.output_scaling ? either_way(range) : range;
    }
    return expected;
}

static void check_outputs(op_test *test, const lks_linear_args *args, const int *picks,
                          const interval *expected, size_t width) {
    void *output = download(test, args->output);
    lks_quantise_args quantised = {
        .output = output, .scaling = args->output_scaling, .width = (int)width};
    if (quantised.scaling.kind) {
        quantised.scaling.scales = download(test, quantised.scaling.scales);
    }
    for (size_t token = 0; token < (size_t)args->tokens; token++) {
        const interval *values = expected + picks[token] * width;
        if (quantised.scaling.kind) {
            expect_quantised(test, &quantised, token, values);
            continue;
        }
        for (size_t row = 0, i = token * width; row < width; row++, i++) {
            float actual = args->output_dtype == LKS_F32 ? ((const float *)output)[i]
                                                         : lks_from_bf16(((lks_bf16 *)output)[i]);
            expect_within(test, "output", token, row, actual, values[row]);
        }
    }
}

static void check_linear(op_test *test, const layer *model, int tokens, variant kind) {
    size_t rows = model->matrix.rows, width = kind.gate ? rows / 2 : rows;
    size_t scope = begin_case(
        test, "linear %s tokens=%d rows=%zu columns=%d bias=%d gate=%d f32=%d fp8_output=%d",
        name_of(model->format).text, tokens, rows, model->matrix.columns, kind.bias, kind.gate,
        kind.output_dtype, kind.output_scaling);
    int *picks = HOST(test, int, tokens);
    for (int token = 0; token < tokens; token++) {
        picks[token] = random_below(&test->random, INPUT_ROWS);
    }
    size_t output_bytes =
        kind.output_scaling ? sizeof(lks_fp8) : lks_dtype_bytes(kind.output_dtype);
    lks_linear_args args = {
        .weight = model->matrix,
        .bias = kind.bias ? INPUT(test, model->bias, rows) : NULL,
        .gate = kind.gate,
        .scratch = kind.gate ? device_output(test, sizeof(lks_bf16) * tokens * rows) : NULL,
        .output = device_output(test, output_bytes * tokens * width),
        .output_dtype = kind.output_dtype,
        .output_scaling = device_scaling(test, kind.output_scaling, tokens, (int)width, 0.004f),
        .tokens = tokens,
    };
    args.input = device_rows(test, &model->inputs, picks, tokens, &args.input_scaling);
    test->device->ops->linear(test->device, &args);
    check_outputs(test, &args, picks, expected_rows(test, model, kind, width), width);
    end_case(test, scope);
}

/* Each token count gets `each` of the variants that the shape allows, taken in turn. */
static void check_shape(op_test *test, linear_format format, int rows, int columns, int each) {
    static const int plain_tokens[] = {0,  1,  2,  3,  4,  5,  7,  8,  9,
                                       10, 11, 12, 16, 17, 32, 33, 64, 200};
    static const int packed_tokens[] = {0, 1, 2, 3, 8, 9, 16, 17, 40, 64, 65, 130, 132, 300};
    if (!takes_size(test, rows) || !takes_size(test, columns)) {
        return;
    }
    size_t scope =
        begin_case(test, "pack %s rows=%d columns=%d", name_of(format).text, rows, columns);
    layer model = make_layer(test, format, rows, columns);
    bool packed = lks_is_quantised(format.dtype);
    int allowed = rows % (2 * LKS_MATRIX_ROW_ALIGNMENT) ? 3 : packed ? LKS_LENGTH(variants) : 8;
    size_t counts = packed ? LKS_LENGTH(packed_tokens) : LKS_LENGTH(plain_tokens);
    for (size_t i = 0, turn = random_below(&test->random, allowed); i < counts; i++) {
        for (int j = 0; j < lks_min(each, allowed); j++) {
            check_linear(test, &model, (packed ? packed_tokens : plain_tokens)[i],
                         variants[turn++ % allowed]);
        }
    }
    if (rows == 40) {
        check_linear(test, &model, 2051, variants[1]);
    }
    end_case(test, scope);
}

void linear_cases(op_test *test) {
    linear_format bf16 = {.dtype = LKS_BF16};
    check_shape(test, bf16, 1, 1, 1);
    check_shape(test, bf16, 67, 13, 3);
    check_shape(test, bf16, 64, 37, 2);
    check_shape(test, bf16, 0, 72, 1);
    check_shape(test, bf16, 64, 0, 3);
    check_shape(test, bf16, 8, 8, 1);
    check_shape(test, bf16, 40, 72, 3);
    check_shape(test, bf16, 192, 136, 8);
    check_shape(test, bf16, 104, 1000, 1);
    test->device->deterministic = true; /* which takes other kernels */
    check_shape(test, bf16, 64, 0, 1);
    check_shape(test, bf16, 320, 136, 1);
    test->device->deterministic = false;
    if (test->large) {
        check_shape(test, bf16, 960, 576, 2);
        check_shape(test, bf16, 49160, 72, 1);
        check_shape(test, bf16, 4096, 4096, 2);
        check_shape(test, bf16, 4096, 14336, 1);
        check_shape(test, bf16, 14336, 4096, 1);
    }
}

static void check_format(op_test *test, linear_format format) {
    check_shape(test, format, 8, 96, 1);
    check_shape(test, format, 40, 576, 1);
    check_shape(test, format, 64, 0, 1);
    check_shape(test, format, 320, 160, format.input ? 4 : 2);
    if (test->large) {
        check_shape(test, format, 1000, 2880, 1);
        check_shape(test, format, 2880, 1024, format.input ? 3 : 1);
        check_shape(test, format, 264, 14336, 1);
    }
}

void packed_linear_cases(op_test *test) {
    for (int i = 0; i < PACKED_FORMATS; i++) {
        check_format(test, packed_formats[i]);
        check_shape(test, packed_formats[i], 35, 133, 1);
        if (lks_dtype_bits(packed_formats[i].dtype) == 8) {
            check_shape(test, packed_formats[i], 192, 72, 1);
            check_shape(test, packed_formats[i], 0, 128, 1);
        }
    }
}

void fp8_linear_cases(op_test *test) {
    for (int i = 0; test->device->multiplies_fp8 && i < FP8_FORMATS; i++) {
        check_format(test, fp8_formats[i]);
        check_shape(test, fp8_formats[i], 192, 16, 1);
        check_shape(test, fp8_formats[i], 0, 128, 1);
        if (test->large) {
            check_shape(test, fp8_formats[i], 6144, 4096, 1);
        }
    }
}
