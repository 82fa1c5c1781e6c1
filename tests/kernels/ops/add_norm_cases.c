#include "tests/kernels/ops/format_reference.h"

#define STATIC_SCALE 0.005f /* small enough that some values saturate */

static void check_outputs(op_test *test, const lks_add_norm_args *args, const lks_bf16 *sums,
                          const lks_bf16 *weight) {
    int hidden = args->hidden;
    void *output = download(test, args->output);
    float *scales = args->scales ? download(test, args->scales) : NULL;
    interval *y = HOST(test, interval, hidden);
    for (int row = 0; row < args->tokens; row++) {
        const lks_bf16 *x = sums + row * hidden;
        double squares = 0;
        for (int i = 0; i < hidden; i++) {
            squares += (double)lks_from_bf16(x[i]) * lks_from_bf16(x[i]);
        }
        double root = sqrt(squares / hidden + args->epsilon);
        for (int i = 0; i < hidden; i++) {
            double value =
                lks_from_bf16(x[i]) / root * (args->weight_offset + lks_from_bf16(weight[i]));
            y[i] = rounded(around(value, 0x1p-16 * fabs(value)));
        }
        if (scales) {
            lks_quantise_args actual = {
                .output = output, .scaling = {args->quantisation, scales}, .width = hidden};
            expect_quantised(test, &actual, row, y);
        }
        for (int i = 0; !scales && i < hidden; i++) {
            expect_bf16(test, "output", row, i, ((const lks_bf16 *)output)[row * hidden + i], y[i]);
        }
    }
}

/* `args` comes with its sizes and choices, and without its buffers. */
static void check_add_norm(op_test *test, lks_add_norm_args args, bool in_place) {
    size_t scope =
        begin_case(test, "add_norm tokens=%d hidden=%d quantisation=%d starts=%d in_place=%d",
                   args.tokens, args.hidden, args.quantisation, args.starts_residual, in_place);
    size_t count = (size_t)args.tokens * args.hidden;
    lks_bf16 *input = random_bf16(test, count, 0, 2);
    lks_bf16 *residual = random_bf16(test, count, 0.5f, 3);
    lks_bf16 *weight = random_bf16(test, args.hidden, 0.8f, 1);
    lks_bf16 *sums = HOST(test, lks_bf16, count);
    for (size_t i = 0; i < count; i++) {
        /* Row 1 is zero, and row 2 so small that epsilon matters. */
        float size = i / args.hidden == 1 ? 0 : i / args.hidden == 2 ? 0x1p-9f : 1;
        input[i] = lks_to_bf16(lks_from_bf16(input[i]) * size + 0.0f);
        residual[i] = lks_to_bf16(lks_from_bf16(residual[i]) * size + 0.0f);
        float old = args.starts_residual ? 0 : lks_from_bf16(residual[i]);
        sums[i] = lks_to_bf16(lks_from_bf16(input[i]) + old);
    }
    bool quantised = args.quantisation != LKS_QUANTISE_NONE;
    args.epsilon = 1e-5f;
    args.weight = INPUT(test, weight, args.hidden);
    args.residual =
        args.starts_residual ? device_output(test, 2 * count) : STATE(test, residual, count);
    args.output =
        in_place ? STATE(test, input, count) : device_output(test, quantised ? count : 2 * count);
    args.input = in_place ? args.output : INPUT(test, input, count);
    args.scales =
        device_scaling(test, args.quantisation, args.tokens, args.hidden, STATIC_SCALE).scales;
    test->device->ops->add_norm(test->device, &args);
    expect_contents(test, "residual", args.residual, sums, 2);
    check_outputs(test, &args, sums, weight);
    end_case(test, scope);
}

void add_norm_cases(op_test *test) {
    static const int widths[] = {1, 8, 37, 72, 131, 576, 2880, 4096, 5376, 8192, 16384};
    for (size_t i = 0; i < LKS_LENGTH(widths); i++) {
        for (int kind = 0; takes_size(test, widths[i]) && kind <= LKS_QUANTISE_PER_GROUP; kind++) {
            lks_add_norm_args args = {.quantisation = kind, .tokens = 4, .hidden = widths[i]};
            check_add_norm(test, args, false);
            args.starts_residual = i % 2;
            args.weight_offset = i % 3 == 0;
            args.tokens = widths[i] == 576 ? 300 : widths[i] == 72 ? 0 : 1;
            check_add_norm(test, args, kind == LKS_QUANTISE_NONE);
        }
    }
}
