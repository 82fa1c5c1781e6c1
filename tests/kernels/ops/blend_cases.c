#include "tests/kernels/ops/linear_reference.h"

static void check_blend(op_test *test, size_t count, bool two, bool scaled) {
    size_t scope = begin_case(test, "blend count=%zu two=%d scaled=%d", count, two, scaled);
    const lks_bf16 *first = random_bf16(test, count, 0, 3);
    const lks_bf16 *second = random_bf16(test, count, 0, 30);
    const lks_bf16 *scale = random_bf16(test, 1, 0.5f, 0.3f);
    lks_blend_args args = {.second = two ? INPUT(test, second, count) : NULL,
                           .first_weight = 73.5f,
                           .second_weight = -0.7f,
                           .scale = scaled ? INPUT(test, scale, 1) : NULL,
                           .output = STATE(test, first, count),
                           .count = count};
    args.first = args.output;
    test->device->ops->blend(test->device, &args);
    const lks_bf16 *output = download(test, args.output);
    double factor = scaled ? lks_from_bf16(*scale) : 1;
    for (size_t i = 0; i < count; i++) {
        double a = factor * args.first_weight * lks_from_bf16(first[i]);
        double b = two ? factor * args.second_weight * lks_from_bf16(second[i]) : 0;
        expect_bf16(test, "output", 0, i, output[i], around(a + b, 0x1p-22 * (fabs(a) + fabs(b))));
    }
    end_case(test, scope);
}

static void check_cap(op_test *test, size_t count, float spread) {
    size_t scope = begin_case(test, "cap count=%zu spread=%g", count, spread);
    float *values = HOST(test, float, count);
    for (size_t i = 0; i < count; i++) {
        values[i] = random_between(&test->random, -spread, spread);
    }
    lks_cap_args args = {.values = STATE(test, values, count), .count = count, .limit = 30};
    test->device->ops->cap(test->device, &args);
    const float *capped = download(test, args.values);
    for (size_t i = 0; i < count; i++) {
        expect_within(test, "values", 0, i, capped[i], around(30 * tanh(values[i] / 30.0), 1e-5));
    }
    end_case(test, scope);
}

/* In place, with factors that are the second of three runs in each row. */
static void check_factors(op_test *test, int tokens, size_t width) {
    size_t scope = begin_case(test, "gate with factors tokens=%d width=%zu", tokens, width);
    const lks_bf16 *input = random_bf16(test, tokens * width, 0, 6);
    const lks_bf16 *factors = random_bf16(test, 3 * width * tokens, 0, 6);
    const lks_bf16 *device_factors = INPUT(test, factors, 3 * width * tokens);
    lks_gate_args args = {.factors = device_factors + width,
                          .factor_stride = 3 * (int)width,
                          .output = STATE(test, input, tokens * width),
                          .kind = LKS_GATE_GELU_TANH,
                          .tokens = tokens,
                          .width = (int)width};
    args.input = args.output;
    test->device->ops->gate(test->device, &args);
    const lks_bf16 *output = download(test, args.output);
    for (size_t i = 0; i < tokens * width; i++) {
        lks_bf16 factor = factors[(i / width * 3 + 1) * width + i % width];
        expect_bf16(
            test, "output", i / width, i % width, output[i],
            gated(args.kind, around(lks_from_bf16(input[i]), 0), around(lks_from_bf16(factor), 0)));
    }
    end_case(test, scope);
}

void blend_cases(op_test *test) {
    const size_t counts[] = {0, 8, takes_size(test, 77) ? 77 : 72, 16424};
    for (size_t i = 0; i < LKS_LENGTH(counts); i++) {
        check_blend(test, counts[i], true, i % 2);
        check_blend(test, counts[i], false, !(i % 2));
    }
    check_cap(test, 0, 1);
    check_cap(test, 36, 1);
    check_cap(test, 16420, 60);
    check_cap(test, 100, 1e30f);
    check_factors(test, 1, 256);
    check_factors(test, 19, takes_size(test, 21) ? 21 : 24);
}
