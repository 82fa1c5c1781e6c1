#include "tests/kernels/ops/harness.h"

#include <stdio.h>

#include "base/clock.h"
#include "base/memory.h"

enum {
    GUARD_BYTES = 1024 + 16
};

bool run_op_cases(op_test *test, const char *only) {
    static const struct {
        const char *name;
        void (*run)(op_test *);
    } suites[] = {
        {"runtime", runtime_cases},
        {"moves", move_cases},
        {"weights", weight_cases},
        {"add_norm", add_norm_cases},
        {"gate", gate_cases},
        {"rotate", rotate_cases},
        {"linear", linear_cases},
        {"decode_attention", decode_attention_cases},
        {"prefill_attention", prefill_attention_cases},
        {"vision", vision_cases},
        {"image_attention", image_attention_cases},
        {"blend", blend_cases},
        {"delta_rule", delta_rule_cases},
        {"route", route_cases},
        {"experts", experts_cases},
        {"sample", sample_cases},
        {"fill_codes", fill_codes_cases},
        {"quantise", quantise_cases},
        {"packed_linear", packed_linear_cases},
        {"fp8_linear", fp8_linear_cases},
        {"packed_experts", packed_experts_cases},
        {"fp8_experts", fp8_experts_cases},
        {"packed_rotate", packed_rotate_cases},
        {"packed_decode", packed_decode_cases},
        {"packed_prefill", packed_prefill_cases},
        {"adapt", adapt_cases},
        {"determinism", determinism_cases},
        {"any_chunks", any_chunks_cases},
    };
    bool found = false;
    for (size_t i = 0; i < LKS_LENGTH(suites); i++) {
        if (only && strcmp(only, suites[i].name) != 0) {
            continue;
        }
        found = true;
        op_test before = *test;
        double start = lks_now();
        suites[i].run(test);
        printf("%s: %-17s %4d cases, %d failed, %.2f s\n", test->title, suites[i].name,
               test->cases - before.cases, test->failures - before.failures, lks_now() - start);
        fflush(stdout);
    }
    free(test->buffers.items);
    memset(&test->buffers, 0, sizeof test->buffers);
    return found;
}

void expect(op_test *test, bool condition, const char *format, ...) {
    if (condition || test->failed) {
        return;
    }
    test->failed = true;
    test->failures++;
    printf("FAILED %s: %s: ", test->title, test->label);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    printf("\n");
    fflush(stdout);
}

/* After a fault the device is lost to this process, so later cases could only repeat the news. */
static void require(op_test *test, bool succeeded, const lks_error *error) {
    if (!succeeded) {
        printf("FAILED %s: %s: the device has failed: %s\n", test->title, test->label,
               error->message);
        exit(1);
    }
}

static void finish(op_test *test) {
    lks_error error;
    require(test, test->device->runtime->finish(test->device, &error), &error);
}

size_t begin_case(op_test *test, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(test->label, sizeof test->label, format, arguments);
    va_end(arguments);
    test->cases++;
    test->failed = false;
    test->random = (test_random){0};
    for (const char *letter = test->label; *letter; letter++) {
        test->random.key = lks_random(test->random.key, (uint8_t)*letter);
    }
    return test->buffers.count;
}

static void check_bytes(op_test *test, const op_buffer *buffer, size_t first, size_t bytes) {
    char *actual = lks_reallocate(NULL, bytes, 1);
    lks_device_copy(test->device, actual, buffer->device + first, bytes);
    finish(test);
    if (memcmp(actual, buffer->host + first, bytes) != 0) {
        size_t i = 0;
        while (actual[i] == buffer->host[first + i]) {
            i++;
        }
        expect(test, false, "byte %td of a %s buffer of %zu bytes was overwritten with 0x%02x",
               (ptrdiff_t)(first + i) - GUARD_BYTES, buffer->read_only ? "read-only" : "writable",
               buffer->bytes, (uint8_t)actual[i]);
    }
    free(actual);
}

void end_case(op_test *test, size_t scope) {
    finish(test);
    while (test->buffers.count > scope) {
        op_buffer *buffer = &test->buffers.items[--test->buffers.count];
        if (buffer->read_only) {
            check_bytes(test, buffer, 0, buffer->bytes + 2 * (size_t)GUARD_BYTES);
        } else if (buffer->device) {
            check_bytes(test, buffer, 0, GUARD_BYTES);
            check_bytes(test, buffer, GUARD_BYTES + buffer->bytes, GUARD_BYTES);
        }
        test->device->runtime->release(test->device, buffer->device);
        free(buffer->host);
    }
}

void *host_array(op_test *test, size_t count, size_t element_bytes) {
    char *array = lks_allocate(count, element_bytes);
    LKS_PUSH(&test->buffers, (op_buffer){.host = array});
    return array;
}

lks_bf16 *random_bf16(op_test *test, size_t count, float mean, float spread) {
    lks_bf16 *values = HOST(test, lks_bf16, count);
    lks_dummy dummy = {.key = random_bits(&test->random), .mean = mean, .spread = spread};
#pragma omp parallel for if (test->large && count > 100000)
    for (size_t i = 0; i < count; i++) {
        values[i] = lks_dummy_value(dummy, i);
    }
    return values;
}

int32_t *shuffled(op_test *test, int count) {
    int32_t *order = HOST(test, int32_t, count);
    for (int i = 0; i < count; i++) {
        int other = random_below(&test->random, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

/* A buffer that starts with `filled` bytes of `contents`, and is `rest` from there on. */
static void *upload(op_test *test, op_buffer buffer, const void *contents, size_t filled,
                    int rest) {
    size_t total = buffer.bytes + 2 * (size_t)GUARD_BYTES;
    buffer.host = lks_reallocate(NULL, total, 1);
    char *inside = buffer.host + GUARD_BYTES;
    memset(buffer.host, POISON, GUARD_BYTES);
    if (filled) {
        memcpy(inside, contents, filled);
    }
    memset(inside + filled, rest, buffer.bytes - filled);
    memset(inside + buffer.bytes, POISON, GUARD_BYTES);

    lks_error error;
    buffer.device = test->device->runtime->allocate(test->device, total, &error);
    require(test, buffer.device != NULL, &error);
    lks_device_copy(test->device, buffer.device, buffer.host, total);
    LKS_PUSH(&test->buffers, buffer);
    return buffer.device + GUARD_BYTES;
}

void *device_input(op_test *test, const void *contents, size_t bytes) {
    return upload(test, (op_buffer){.bytes = bytes, .read_only = true}, contents, bytes, 0);
}

void *device_state(op_test *test, const void *contents, size_t bytes) {
    return upload(test, (op_buffer){.bytes = bytes}, contents, bytes, 0);
}

void *device_output(op_test *test, size_t bytes) {
    return upload(test, (op_buffer){.bytes = bytes}, NULL, 0, POISON);
}

lks_matrix device_matrix(op_test *test, const lks_bf16 *values, int rows, int columns) {
    lks_matrix matrix = {.dtype = LKS_BF16, .rows = rows, .columns = columns};
    matrix.data = upload(test, (op_buffer){.bytes = lks_matrix_bytes(&matrix)}, values,
                         sizeof *values * rows * columns, 0);
    test->device->ops->pack(test->device, &matrix);
    return matrix;
}

static size_t bytes_of(const op_test *test, const void *buffer) {
    size_t i = 0;
    while (test->buffers.items[i].device != (const char *)buffer - GUARD_BYTES) {
        i++;
    }
    return test->buffers.items[i].bytes;
}

void *download(op_test *test, const void *buffer) {
    size_t bytes = bytes_of(test, buffer);
    void *contents = host_array(test, bytes, 1);
    lks_device_copy(test->device, contents, buffer, bytes);
    finish(test);
    return contents;
}

interval rounded(interval range) {
    return (interval){lks_from_bf16(lks_to_bf16((float)range.low)),
                      lks_from_bf16(lks_to_bf16((float)range.high))};
}

void expect_within(op_test *test, const char *what, size_t row, size_t column, double actual,
                   interval range) {
    if (!(actual >= range.low && actual <= range.high)) {
        expect(test, false, "%s[%zu][%zu] is %.9g, not within [%.9g, %.9g]", what, row, column,
               actual, range.low, range.high);
    }
}

void expect_bf16(op_test *test, const char *what, size_t row, size_t column, lks_bf16 actual,
                 interval before_rounding) {
    expect_within(test, what, row, column, lks_from_bf16(actual), rounded(before_rounding));
}

void expect_contents(op_test *test, const char *what, const void *buffer, const void *expected,
                     size_t element_bytes) {
    const char *actual = download(test, buffer);
    size_t count = bytes_of(test, buffer) / element_bytes;
    for (size_t i = 0; i < count && !test->failed; i++) {
        uint32_t found = 0;
        uint32_t wanted = 0;
        memcpy(&found, actual + i * element_bytes, element_bytes);
        memcpy(&wanted, (const char *)expected + i * element_bytes, element_bytes);
        expect(test, found == wanted, "%s[%zu] is 0x%x, not 0x%x", what, i, found, wanted);
    }
}
