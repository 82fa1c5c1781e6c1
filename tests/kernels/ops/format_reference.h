/* Random weights and activations in every format, with their values decoded apart from the
 * product's own conversions; and checks of quantised outputs. */
#pragma once

#include "tests/kernels/ops/harness.h"

double fp8_value(lks_fp8 code);
double fp4_value(unsigned code);

/* Between 2^low and 2^high, evenly in the exponent. */
float random_factor(test_random *random, float low, float high);

/* What a linear op's weights and input are kept in. */
typedef struct {
    lks_dtype dtype;
    int group;
    lks_quantisation input;
} linear_format;

enum {
    PACKED_FORMATS = 7,
    FP8_FORMATS = 3,
};

extern const linear_format packed_formats[PACKED_FORMATS]; /* with BF16 input */
extern const linear_format fp8_formats[FP8_FORMATS];

typedef struct {
    char text[48];
} format_name;

format_name name_of(linear_format format);

typedef struct {
    lks_matrix first;    /* on the device, and packed; the others follow it */
    const float *values; /* [count, rows, columns] */
} matrix_stack;

/* Weights within +-spread or, if they are quantised, with scales that vary widely below that. */
matrix_stack random_matrices(op_test *test, linear_format format, int count, int rows, int columns,
                             float spread);

/* Tokens draw their inputs from a few distinct rows. The reference is then small whatever the
 * number of tokens, and every output is checked. */
enum {
    INPUT_ROWS = 11,
    NO_INPUT = -1,
};

typedef struct {
    lks_quantisation kind;
    int columns;
    const void *codes;   /* [INPUT_ROWS, columns], BF16 or FP8 */
    const float *scales; /* as lks_scaling has them */
    const float *values; /* [INPUT_ROWS, columns] */
} input_rows;

input_rows random_inputs(op_test *test, lks_quantisation kind, int columns);

/* A device input with row picks[t] for token t, or NaN for NO_INPUT. */
const void *device_rows(op_test *test, const input_rows *rows, const int *picks, int tokens,
                        lks_scaling *scaling);

/* Scales for an op to write, or the static one for it to read. */
lks_scaling device_scaling(op_test *test, lks_quantisation kind, int tokens, int width,
                           float static_scale);

/* A hair wider, so that a value on the edge between two codes may go to either. */
interval either_way(interval range);

interval largest_magnitude(const interval *values, int count);

/* The values of the FP8 codes that `range` may get. */
interval fp8_codes(interval range, float scale);

/* Checks a row of FP8 codes and its scales, all on the host, against its BF16 `values`. */
void expect_quantised(op_test *test, const lks_quantise_args *actual, size_t row,
                      const interval *values);
