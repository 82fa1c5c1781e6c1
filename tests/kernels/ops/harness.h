/* Runs the ops' cases on any device, against plain FP64 formulas.
 *
 * A case makes host arrays, gives the device copies between guard bytes, runs an op, and checks
 * what comes back. The first failure of each case is printed, and the run goes on. */
#pragma once

#include "base/array.h"
#include "kernels/device.h"
#include "tests/testing.h"

enum {
    POISON = 0xFF /* as BF16, FP8 or FP32 it is NaN, and as an integer -1 */
};

typedef struct {
    char *host;   /* what the device was given, guards included; or a plain host array */
    char *device; /* NULL for a plain host array */
    size_t bytes; /* without the guards */
    bool read_only;
} op_buffer;

typedef struct {
    lks_device *device;
    const char *title; /* starts each message */
    bool large;        /* also run every combination of shapes, and those of real models */
    int cases, failures;

    char label[256];
    bool failed;
    test_random random;
    LKS_ARRAY(op_buffer) buffers;
} op_test;

/* Runs the cases of one op, or of all if `only` is NULL. Returns false if there is no such op. */
bool run_op_cases(op_test *test, const char *only);

void runtime_cases(op_test *test);
void move_cases(op_test *test);
void weight_cases(op_test *test);
void add_norm_cases(op_test *test);
void gate_cases(op_test *test);
void linear_cases(op_test *test);
void rotate_cases(op_test *test);
void decode_attention_cases(op_test *test);
void prefill_attention_cases(op_test *test);
void vision_cases(op_test *test);
void image_attention_cases(op_test *test);
void blend_cases(op_test *test);
void delta_rule_cases(op_test *test);
void route_cases(op_test *test);
void experts_cases(op_test *test);
void sample_cases(op_test *test);
void fill_codes_cases(op_test *test);
void quantise_cases(op_test *test);
void packed_linear_cases(op_test *test);
void fp8_linear_cases(op_test *test);
void packed_experts_cases(op_test *test);
void fp8_experts_cases(op_test *test);
void packed_rotate_cases(op_test *test);
void packed_decode_cases(op_test *test);
void packed_prefill_cases(op_test *test);
void adapt_cases(op_test *test);
void determinism_cases(op_test *test);
void any_chunks_cases(op_test *test);

/* The CPU takes any size, and CUDA only multiples of 8. */
static inline bool takes_size(const op_test *test, int size) {
    return test->device->kind == LKS_DEVICE_CPU || size % 8 == 0;
}

/* Names a case and seeds its random numbers from the name. Cases nest, so that several can share
 * costly data. Pass the result to end_case, which checks the guards and the read-only buffers made
 * since, and releases them and the host arrays. */
LKS_PRINTF(2) size_t begin_case(op_test *test, const char *format, ...);
void end_case(op_test *test, size_t scope);

/* Host arrays: zeroed, uniform in mean +- spread, and a shuffle of [0, count). */
void *host_array(op_test *test, size_t count, size_t element_bytes);
lks_bf16 *random_bf16(op_test *test, size_t count, float mean, float spread);
int32_t *shuffled(op_test *test, int count);

#define HOST(test, type, count) ((type *)host_array((test), (count), sizeof(type)))

/* Device buffers. They are aligned to 16 bytes and no more, which is all that ops may assume. */
void *device_input(op_test *test, const void *contents, size_t bytes); /* must not change */
void *device_state(op_test *test, const void *contents, size_t bytes);
void *device_output(op_test *test, size_t bytes); /* poisoned */

#define INPUT(test, array, count) device_input((test), (array), sizeof *(array) * (count))
#define STATE(test, array, count) device_state((test), (array), sizeof *(array) * (count))

/* A packed matrix with these values. */
lks_matrix device_matrix(op_test *test, const lks_bf16 *values, int rows, int columns);

/* Waits for the device, and returns a host array with a whole buffer's contents. */
void *download(op_test *test, const void *buffer);

/* Where a correct value may lie. */
typedef struct {
    double low, high;
} interval;

static inline interval around(double value, double slack) {
    return (interval){value - slack, value + slack};
}

/* The same values after rounding to BF16. */
interval rounded(interval range);

/* Each names the element as what[row][column]. NaN is never within an interval. */
LKS_PRINTF(3) void expect(op_test *test, bool condition, const char *format, ...);
void expect_within(op_test *test, const char *what, size_t row, size_t column, double actual,
                   interval range);
void expect_bf16(op_test *test, const char *what, size_t row, size_t column, lks_bf16 actual,
                 interval before_rounding);

/* Compares a whole device buffer with a host array, bit for bit. */
void expect_contents(op_test *test, const char *what, const void *buffer, const void *expected,
                     size_t element_bytes);
