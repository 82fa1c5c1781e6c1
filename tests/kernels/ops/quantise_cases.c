/* `quantise`, and `fill_codes`. */
#include "kernels/dummy_codes.h"
#include "tests/kernels/ops/format_reference.h"

/* Groups differ widely in size, down to FP8's subnormals under the static scale, which the largest
 * saturate. Row 1 is zero. */
static void draw_row(op_test *test, int token, lks_bf16 *row, int width) {
    float size = 0;
    for (int i = 0; i < width; i++) {
        if (i % LKS_QUANTISATION_GROUP == 0) {
            size = token == 1 ? 0 : random_factor(&test->random, -14, 3);
        }
        row[i] = lks_to_bf16(size * random_between(&test->random, -1, 1));
    }
}

static void check_quantise(op_test *test, lks_quantisation kind, int tokens, int width) {
    size_t scope = begin_case(test, "quantise kind=%d tokens=%d width=%d", kind, tokens, width);
    size_t count = (size_t)tokens * width;
    lks_bf16 *input = HOST(test, lks_bf16, count);
    for (int token = 0; token < tokens; token++) {
        draw_row(test, token, input + (size_t)token * width, width);
    }
    lks_quantise_args args = {.input = INPUT(test, input, count),
                              .output = device_output(test, count),
                              .scaling = device_scaling(test, kind, tokens, width, 0.005f),
                              .tokens = tokens,
                              .width = width};
    test->device->ops->quantise(test->device, &args);
    args.output = download(test, args.output);
    args.scaling.scales = download(test, args.scaling.scales);
    interval *values = HOST(test, interval, width);
    for (size_t token = 0; token < (size_t)tokens; token++) {
        for (int i = 0; i < width; i++) {
            values[i] = either_way(around(lks_from_bf16(input[token * width + i]), 0));
        }
        expect_quantised(test, &args, token, values);
    }
    end_case(test, scope);
}

void quantise_cases(op_test *test) {
    static const int widths[] = {0, 16, 37, 96, 128, 160, 576, 2880, 4096, 14336, 28672};
    for (size_t i = 0; i < LKS_LENGTH(widths); i++) {
        for (int kind = LKS_QUANTISE_STATIC;
             takes_size(test, widths[i]) && kind <= LKS_QUANTISE_PER_GROUP; kind++) {
            check_quantise(test, kind, 3, widths[i]);
            check_quantise(test, kind, widths[i] == 160 ? 300 : widths[i] == 96 ? 0 : 1, widths[i]);
        }
    }
}

static void expect_row(const lks_fill_codes_args *args, int index, uint8_t *expected) {
    const lks_matrix *matrix = &args->target;
    lks_planes planes = lks_matrix_planes(matrix);
    size_t row = (size_t)args->first_row + index;
    int source_row = args->rows.first + index, bits = lks_dtype_bits(matrix->dtype);
    size_t entry_bytes = matrix->dtype == LKS_MXFP4 || matrix->dtype == LKS_NVFP4 ? 1 : 4;
    for (int column = 0; column < args->columns.count; column++) {
        int source = args->columns.first + column;
        expected[row * planes.code_stride + column * bits / 8] =
            lks_dummy_code(args->dummy, matrix->dtype, source_row, source * bits / 8);
        if (matrix->group) {
            uint32_t entry =
                lks_dummy_group(args->dummy, matrix->dtype, source_row, source / matrix->group);
            size_t offset = row * planes.group_stride + column / matrix->group * entry_bytes;
            memcpy(expected + planes.groups_offset + offset, &entry, entry_bytes);
        }
    }
    if (matrix->dtype == LKS_FP8 || matrix->dtype == LKS_NVFP4) {
        float scale = lks_dummy_row_scale(args->dummy, matrix->dtype, source_row);
        memcpy(expected + planes.row_scales_offset + sizeof scale * row, &scale, sizeof scale);
    }
}

/* The matrix has rows before and after those that are filled, and columns after. */
static void check_fill(op_test *test, linear_format format, lks_range rows, lks_range columns) {
    size_t scope = begin_case(test, "fill_codes %s rows=%d+%d columns=%d+%d", name_of(format).text,
                              rows.first, rows.count, columns.first, columns.count);
    lks_fill_codes_args args = {
        .target = {.dtype = format.dtype,
                   .rows = rows.count + 8,
                   .columns = columns.count + 128,
                   .group = format.group},
        .first_row = 5,
        .rows = rows,
        .columns = columns,
        .dummy = {.key = random_bits(&test->random), .spread = 0.035f},
    };
    size_t bytes = lks_matrix_bytes(&args.target);
    uint8_t *expected = HOST(test, uint8_t, bytes);
    args.target.data = STATE(test, expected, bytes);
    test->device->ops->fill_codes(test->device, &args);
    for (int index = 0; index < rows.count; index++) {
        expect_row(&args, index, expected);
    }
    expect_contents(test, "bytes", args.target.data, expected, 1);
    end_case(test, scope);
}

void fill_codes_cases(op_test *test) {
    for (int i = 0; i < PACKED_FORMATS; i++) {
        check_fill(test, packed_formats[i], (lks_range){0, 40}, (lks_range){0, 2880});
        check_fill(test, packed_formats[i], (lks_range){70000, 300}, (lks_range){384, 96});
        check_fill(test, packed_formats[i], (lks_range){3, 0}, (lks_range){128, 128});
    }
}
