#include "tests/kernels/ops/format_reference.h"

#include <stdio.h>

const linear_format packed_formats[PACKED_FORMATS] = {
    {.dtype = LKS_FP8},
    {.dtype = LKS_FP8_BLOCKS, .group = 128},
    {.dtype = LKS_INT4, .group = 32},
    {.dtype = LKS_INT4, .group = 64},
    {.dtype = LKS_INT4, .group = 128},
    {.dtype = LKS_MXFP4, .group = 32},
    {.dtype = LKS_NVFP4, .group = 16},
};

const linear_format fp8_formats[FP8_FORMATS] = {
    {LKS_FP8, 0, LKS_QUANTISE_STATIC},
    {LKS_FP8, 0, LKS_QUANTISE_PER_TOKEN},
    {LKS_FP8_BLOCKS, 128, LKS_QUANTISE_PER_GROUP},
};

format_name name_of(linear_format format) {
    static const char *const weights[] = {"BF16", "F32",   "FP8",  "FP8_BLOCKS",
                                          "INT4", "MXFP4", "NVFP4"};
    static const char *const inputs[] = {"BF16", "static", "per-token", "per-group"};
    format_name name;
    snprintf(name.text, sizeof name.text, "%s/%d input=%s", weights[format.dtype], format.group,
             inputs[format.input]);
    return name;
}

double fp8_value(lks_fp8 code) {
    int exponent = code >> 3 & 15, mantissa = code & 7;
    if (exponent == 15 && mantissa == 7) {
        return NAN;
    }
    double magnitude = exponent ? (1 + mantissa / 8.0) * (1 << exponent) / 128 : mantissa / 512.0;
    return code >> 7 ? -magnitude : magnitude;
}

double fp4_value(unsigned code) {
    static const double values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return values[code];
}

float random_factor(test_random *random, float low, float high) {
    return exp2f(random_between(random, low, high));
}

/* The codes of one row, or of one group of it. */
typedef struct {
    test_random random;
    uint8_t *codes;
    float *values;
    int count;
} run;

/* Codes of values within +-reach, and now and then any code below that. */
static void draw_fp8(run *part, float reach, double scale) {
    for (int i = 0; i < part->count; i++) {
        uint64_t bits = random_bits(&part->random);
        lks_fp8 code = lks_to_fp8(reach * 0x1p-31f * (float)(int32_t)(bits >> 32));
        if (bits % 16 == 0) {
            code = (code & 0x80) | (bits >> 4 & 0xFFFF) % ((code & 0x7F) + 1);
        }
        part->codes[i] = code;
        part->values[i] = (float)(fp8_value(code) * scale);
    }
}

static void draw_nibbles(run *part, const float meanings[16]) {
    for (int i = 0; i < part->count; i++) {
        unsigned code = random_bits(&part->random) & 15;
        part->codes[i / 2] |= code << 4 * (i % 2);
        part->values[i] = meanings[code];
    }
}

/* Draws a group of 4-bit weights within about +-size * row_scale, and writes its entry. */
static void draw_group(run *part, lks_dtype dtype, float size, float row_scale, uint8_t *entry) {
    float meanings[16];
    if (dtype == LKS_INT4) {
        int zero = random_below(&part->random, 17); /* GPTQ's reach 16 */
        lks_int4_group group = {.scale = lks_to_bf16(size / 10), .zero = lks_to_bf16((float)zero)};
        memcpy(entry, &group, sizeof group);
        for (int code = 0; code < 16; code++) {
            meanings[code] = lks_from_bf16(lks_to_bf16((code - zero) * lks_from_bf16(group.scale)));
        }
    } else {
        *entry = dtype == LKS_MXFP4 ? 127 + ilogbf(size / 4) : lks_to_fp8(size / 6);
        double scale = dtype == LKS_MXFP4 ? ldexp(1, *entry - 127) : fp8_value(*entry) * row_scale;
        for (int code = 0; code < 16; code++) {
            meanings[code] = (float)(fp4_value(code) * scale);
        }
    }
    draw_nibbles(part, meanings);
}

/* In one row of seven, the FP8 numbers (codes or scales) are subnormal, and its scale makes up. */
static void draw_row(const lks_matrix *matrix, size_t row, float spread, run part) {
    lks_planes planes = lks_matrix_planes(matrix);
    lks_dtype dtype = matrix->dtype;
    uint8_t *data = matrix->data,
            *entries = data + planes.groups_offset + row * planes.group_stride;
    float size = spread * random_factor(&part.random, -3, 1);
    float reach = row % 7 == 3 ? 0x1p-6f : LKS_FP8_MAX;
    float row_scale = size / reach / (dtype == LKS_NVFP4 ? 6 : 1);
    if (dtype == LKS_FP8 || dtype == LKS_NVFP4) {
        memcpy(data + planes.row_scales_offset + sizeof row_scale * row, &row_scale,
               sizeof row_scale);
    }
    if (dtype == LKS_FP8) {
        draw_fp8(&part, reach, row_scale);
        return;
    }
    for (size_t group = 0; group * matrix->group < (size_t)matrix->columns; group++) {
        part.count = (int)lks_min(matrix->group, matrix->columns - group * matrix->group);
        float factor = random_factor(&part.random, -3, 0);
        if (dtype == LKS_FP8_BLOCKS) {
            float scale = row_scale * factor;
            memcpy(entries + sizeof scale * group, &scale, sizeof scale);
            draw_fp8(&part, reach, scale);
        } else {
            draw_group(&part, dtype, factor * (dtype == LKS_NVFP4 ? 6 * reach : size), row_scale,
                       entries + group * (dtype == LKS_INT4 ? sizeof(lks_int4_group) : 1));
        }
        part.codes += matrix->group * lks_dtype_bits(dtype) / 8;
        part.values += matrix->group;
    }
}

static void draw_bf16(run *part, float spread) {
    lks_dummy dummy = {.key = random_bits(&part->random), .spread = spread};
    for (int i = 0; i < part->count; i++) {
        lks_bf16 value = lks_dummy_value(dummy, i);
        memcpy(part->codes + sizeof value * i, &value, sizeof value);
        part->values[i] = lks_from_bf16(value);
    }
}

matrix_stack random_matrices(op_test *test, linear_format format, int count, int rows, int columns,
                             float spread) {
    lks_matrix first = {
        .dtype = format.dtype, .rows = rows, .columns = columns, .group = format.group};
    lks_planes planes = lks_matrix_planes(&first);
    uint8_t *bytes = host_array(test, count, planes.bytes);
    size_t all_rows = (size_t)count * rows;
    float *values = HOST(test, float, all_rows *columns);
    uint64_t key = random_bits(&test->random);
#pragma omp parallel for if (test->large && all_rows * columns > 100000)
    for (size_t i = 0; i < all_rows; i++) {
        lks_matrix matrix = first;
        matrix.data = bytes + i / rows * planes.bytes;
        run part = {.random = {.key = lks_random(key, i)},
                    .codes = (uint8_t *)matrix.data + i % rows * planes.code_stride,
                    .values = values + i * columns,
                    .count = columns};
        if (format.dtype == LKS_BF16) {
            draw_bf16(&part, spread);
        } else {
            draw_row(&matrix, i % rows, spread, part);
        }
    }
    first.data = device_state(test, bytes, count * planes.bytes);
    for (int i = 0; i < count; i++) {
        lks_matrix matrix = first;
        matrix.data = (char *)first.data + i * planes.bytes;
        test->device->ops->pack(test->device, &matrix);
    }
    return (matrix_stack){.first = first, .values = values};
}

/* Every third FP8 row is mostly zeros. Its sums cancel little, so their bounds are tight. */
static void draw_fp8_input(op_test *test, const input_rows *rows, size_t row, float *scales) {
    int groups = lks_scales_for(rows->kind, rows->columns);
    int span = rows->kind == LKS_QUANTISE_PER_GROUP ? LKS_QUANTISATION_GROUP : rows->columns;
    lks_fp8 *codes = (lks_fp8 *)rows->codes + row * rows->columns;
    float *values = (float *)rows->values + row * rows->columns;
    bool sparse = row % 3 == 2;
    for (int first = 0; first < rows->columns; first += span) {
        float *scale = groups ? scales + row * groups + first / span : scales;
        if (groups) {
            *scale = (sparse ? 12 : 4) / LKS_FP8_MAX * random_factor(&test->random, -3, 0);
        }
        run part = {.random = {.key = random_bits(&test->random)},
                    .codes = codes + first,
                    .values = values + first,
                    .count = (int)lks_min(span, rows->columns - first)};
        draw_fp8(&part, LKS_FP8_MAX, *scale);
    }
    for (int i = 0; sparse && i < rows->columns; i++) {
        if (random_below(&test->random, 16) != 0) {
            codes[i] = 0;
            values[i] = 0;
        }
    }
}

input_rows random_inputs(op_test *test, lks_quantisation kind, int columns) {
    size_t count = (size_t)INPUT_ROWS * columns;
    lks_bf16 *codes = HOST(test, lks_bf16, count);
    float *values = HOST(test, float, count);
    float *scales = HOST(test, float, 1 + INPUT_ROWS * lks_scales_for(kind, columns));
    input_rows rows = {
        .kind = kind, .columns = columns, .codes = codes, .scales = scales, .values = values};
    if (kind == LKS_QUANTISE_NONE) {
        draw_bf16(&(run){{.key = random_bits(&test->random)}, (uint8_t *)codes, values, (int)count},
                  2);
        return rows;
    }
    scales[0] = 0.0053f; /* if it is static */
    for (int row = 0; row < INPUT_ROWS; row++) {
        draw_fp8_input(test, &rows, row, scales);
    }
    return rows;
}

static void *pick_rows(op_test *test, const void *rows, size_t row_bytes, const int *picks,
                       int tokens) {
    char *picked = host_array(test, tokens, row_bytes);
    memset(picked, POISON, tokens * row_bytes);
    for (int token = 0; token < tokens; token++) {
        if (picks[token] != NO_INPUT) {
            memcpy(picked + token * row_bytes, (const char *)rows + picks[token] * row_bytes,
                   row_bytes);
        }
    }
    return device_input(test, picked, tokens * row_bytes);
}

const void *device_rows(op_test *test, const input_rows *rows, const int *picks, int tokens,
                        lks_scaling *scaling) {
    int scales = lks_scales_for(rows->kind, rows->columns);
    *scaling = (lks_scaling){.kind = rows->kind};
    if (rows->kind == LKS_QUANTISE_STATIC) {
        scaling->scales = INPUT(test, rows->scales, 1);
    } else if (rows->kind != LKS_QUANTISE_NONE) {
        scaling->scales = pick_rows(test, rows->scales, sizeof(float) * scales, picks, tokens);
    }
    size_t value_bytes = rows->kind == LKS_QUANTISE_NONE ? sizeof(lks_bf16) : sizeof(lks_fp8);
    return pick_rows(test, rows->codes, value_bytes * rows->columns, picks, tokens);
}

lks_scaling device_scaling(op_test *test, lks_quantisation kind, int tokens, int width,
                           float static_scale) {
    lks_scaling scaling = {.kind = kind};
    if (kind == LKS_QUANTISE_STATIC) {
        scaling.scales = INPUT(test, &static_scale, 1);
    } else if (kind != LKS_QUANTISE_NONE) {
        scaling.scales = device_output(test, sizeof(float) * tokens * lks_scales_for(kind, width));
    }
    return scaling;
}

interval either_way(interval range) {
    return (interval){range.low - 0x1p-20 * fabs(range.low),
                      range.high + 0x1p-20 * fabs(range.high)};
}

interval largest_magnitude(const interval *values, int count) {
    interval peak = {0};
    for (int i = 0; i < count; i++) {
        peak.low = fmax(peak.low, fmax(values[i].low, -values[i].high));
        peak.high = fmax(peak.high, fmax(-values[i].low, values[i].high));
    }
    return peak;
}

interval fp8_codes(interval range, float scale) {
    return (interval){fp8_value(lks_to_fp8((float)range.low * (1 / scale))),
                      fp8_value(lks_to_fp8((float)range.high * (1 / scale)))};
}

void expect_quantised(op_test *test, const lks_quantise_args *actual, size_t row,
                      const interval *values) {
    int width = actual->width, groups = lks_scales_for(actual->scaling.kind, width);
    int span = actual->scaling.kind == LKS_QUANTISE_PER_GROUP ? LKS_QUANTISATION_GROUP : width;
    for (int first = 0; first < width; first += span) {
        int count = (int)lks_min(span, width - first);
        float scale = actual->scaling.scales[groups ? row * groups + first / span : 0];
        if (groups) {
            interval peak = largest_magnitude(values + first, count);
            expect_within(test, "scales", row, first / span, scale,
                          (interval){lks_fp8_scale(peak.low), lks_fp8_scale(peak.high)});
        }
        for (int i = first; i < first + count; i++) {
            expect_within(test, "codes", row, i, fp8_value(actual->output[row * width + i]),
                          fp8_codes(values[i], scale));
        }
    }
}
