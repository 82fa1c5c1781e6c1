/* The runtime, and the ops whose results are exact copies. */
#include "tests/kernels/ops/harness.h"

static void check_allocation(op_test *test, size_t bytes) {
    size_t scope = begin_case(test, "allocate %zu bytes", bytes);
    lks_device *device = test->device;
    lks_error error;
    for (int round = 0; round < 2; round++) { /* the second may get the first one's memory back */
        char *memory = device->runtime->allocate(device, bytes, &error);
        expect(test, memory && (uintptr_t)memory % 256 == 0, "the address is %p", (void *)memory);
        if (memory) {
            char *copy = device_output(test, bytes);
            lks_device_copy(device, copy, memory, bytes);
            lks_device_copy(device, memory, device_output(test, bytes), bytes);
            expect_contents(test, "memory", copy, HOST(test, char, bytes), 1);
        }
        device->runtime->release(device, memory);
    }
    lks_device_memory memory = device->runtime->memory(device);
    expect(test, memory.free > 0 && memory.free <= memory.total, "%zu of %zu bytes are free",
           memory.free, memory.total);
    end_case(test, scope);
}

static void check_strided_copy(op_test *test, size_t rows, size_t columns) {
    size_t scope = begin_case(test, "copy and zero %zu x %zu", rows, columns);
    size_t source_stride = columns + 3;
    size_t target_stride = columns + 5;
    size_t count = (rows + 1) * target_stride;
    lks_bf16 *source = random_bf16(test, rows * source_stride, 0, 1);
    lks_bf16 *expected = random_bf16(test, count, 0, 1);
    lks_bf16 *target = STATE(test, expected, count);
    lks_copy_args args = {.target = target + 1,
                          .source = source,
                          .bytes = 2 * columns,
                          .rows = rows,
                          .target_stride = 2 * target_stride,
                          .source_stride = 2 * source_stride};
    test->device->runtime->copy(test->device, &args);
    test->device->runtime->zero(test->device, target + rows * target_stride + 1, 2 * columns);
    for (size_t row = 0; row < rows; row++) {
        memcpy(expected + row * target_stride + 1, source + row * source_stride, 2 * columns);
    }
    memset(expected + rows * target_stride + 1, 0, 2 * columns);
    expect_contents(test, "target", target, expected, 2);
    end_case(test, scope);
}

static void check_markers(op_test *test) {
    size_t scope = begin_case(test, "markers");
    lks_device *device = test->device;
    const lks_runtime *runtime = device->runtime;
    void *buffer = device_output(test, 1 << 20);
    lks_marker *start = runtime->create_marker(device);
    lks_marker *end = runtime->create_marker(device);
    runtime->mark(device, start);
    runtime->zero(device, buffer, 1 << 20);
    runtime->mark(device, end);
    download(test, buffer);
    lks_error error;
    expect(test, runtime->reached(device, end) && runtime->healthy(device, &error), "not reached");
    expect_within(test, "seconds", 0, 0, runtime->seconds_between(device, start, end),
                  (interval){1e-7, 60});
    runtime->destroy_marker(device, start);
    runtime->destroy_marker(device, end);
    end_case(test, scope);
}

void runtime_cases(op_test *test) {
    check_allocation(test, 1);
    check_allocation(test, 70001);
    check_strided_copy(test, 7, 13);
    check_strided_copy(test, 1, 13);
    check_strided_copy(test, 0, 13);
    check_strided_copy(test, 7, 0);
    check_markers(test);
}

static void check_gather(op_test *test, int count, int width) {
    size_t scope = begin_case(test, "gather count=%d width=%d", count, width);
    const int height = 37;
    lks_bf16 *input = random_bf16(test, height * width, 0, 1);
    lks_bf16 *expected = HOST(test, lks_bf16, count * width);
    int32_t *rows = HOST(test, int32_t, count);
    for (int i = 0; i < count; i++) {
        rows[i] = random_below(&test->random, height);
        memcpy(expected + i * width, input + rows[i] * width, sizeof *input * width);
    }
    lks_gather_args args = {.input = INPUT(test, input, height * width),
                            .rows = INPUT(test, rows, count),
                            .output = device_output(test, sizeof *input * count * width),
                            .count = count,
                            .width = width};
    test->device->ops->gather(test->device, &args);
    expect_contents(test, "output", args.output, expected, 2);
    end_case(test, scope);
}

static void check_scatter(op_test *test, int count, int element_bytes) {
    size_t scope = begin_case(test, "scatter count=%d element_bytes=%d", count, element_bytes);
    const int length = 5002;
    char *expected = (char *)random_bf16(test, length * element_bytes / 2, 0, 1);
    char *target = STATE(test, expected, length * element_bytes);
    int32_t *order = shuffled(test, length);
    lks_patch *patches = HOST(test, lks_patch, count);
    for (int i = 0; i < count; i++) {
        patches[i] = (lks_patch){order[i], random_bits(&test->random) >> (64 - 8 * element_bytes)};
        memcpy(expected + order[i] * element_bytes, &patches[i].value, element_bytes);
    }
    lks_scatter_args args = {.target = target,
                             .element_bytes = element_bytes,
                             .patches = INPUT(test, patches, count),
                             .count = count};
    test->device->ops->scatter(test->device, &args);
    expect_contents(test, "target", target, expected, element_bytes);
    end_case(test, scope);
}

static void check_copy_pages(op_test *test, int count, int layers, size_t page_bytes) {
    size_t scope =
        begin_case(test, "copy_pages count=%d layers=%d page_bytes=%zu", count, layers, page_bytes);
    const int pages = 11;
    size_t layer_bytes = pages * page_bytes + 256;
    char *expected = (char *)random_bf16(test, layers * layer_bytes / 2, 0, 1);
    char *cache = STATE(test, expected, layers * layer_bytes);
    int32_t *order = shuffled(test, pages);
    lks_page_copy *copies = HOST(test, lks_page_copy, count);
    for (int i = 0; i < count; i++) {
        copies[i] = (lks_page_copy){.source = order[i % 2], .target = order[2 + i]};
        for (char *layer = expected; layer < expected + layers * layer_bytes;
             layer += layer_bytes) {
            memcpy(layer + copies[i].target * page_bytes, layer + copies[i].source * page_bytes,
                   page_bytes);
        }
    }
    lks_copy_pages_args args = {.pages = cache,
                                .layer_bytes = layer_bytes,
                                .page_bytes = page_bytes,
                                .layers = layers,
                                .copies = INPUT(test, copies, count),
                                .count = count};
    test->device->ops->copy_pages(test->device, &args);
    expect_contents(test, "pages", cache, expected, 2);
    end_case(test, scope);
}

static void check_remember(op_test *test, int count) {
    size_t scope = begin_case(test, "remember count=%d", count);
    static const uint16_t counts[] = {0, 1, 0x7FFE, 0x7FFF, 0x8000, 0x8005, 0xFFFE, 0xFFFF};
    static const uint16_t counted[] = {1, 2, 0x7FFF, 0x7FFF, 0x8001, 0x8006, 0xFFFF, 0xFFFF};
    const int stride = LKS_LENGTH(counts);
    int slots = count + 2;
    uint16_t *histories = HOST(test, uint16_t, slots * stride);
    for (int slot = 0; slot < slots; slot++) {
        memcpy(histories + slot * stride, counts, sizeof counts);
    }
    int32_t *last_tokens = shuffled(test, slots);
    lks_remember_args args = {.last_tokens = STATE(test, last_tokens, slots),
                              .histories = STATE(test, histories, slots * stride),
                              .count = count,
                              .stride = stride};
    int32_t *order = shuffled(test, slots);
    lks_sample_row *rows = HOST(test, lks_sample_row, count);
    lks_sample *samples = HOST(test, lks_sample, count);
    for (int i = 0; i < count; i++) {
        int token = samples[i].token = random_below(&test->random, stride + 1) - 1;
        rows[i] = (lks_sample_row){.sampling = {.repetition_penalty = i % 4 == 1 ? 1.1f : 1,
                                                .frequency_penalty = i % 4 == 2,
                                                .presence_penalty = i % 4 == 3},
                                   .slot = order[i],
                                   .forced_token = i % 5 == 4 ? 0 : LKS_NO_TOKEN};
        if (rows[i].forced_token == LKS_NO_TOKEN) {
            last_tokens[order[i]] = token;
            if (i % 4 != 0 && token != LKS_NO_TOKEN) {
                histories[order[i] * stride + token] = counted[token];
            }
        }
    }
    args.rows = INPUT(test, rows, count);
    args.samples = INPUT(test, samples, count);
    test->device->ops->remember(test->device, &args);
    expect_contents(test, "last_tokens", args.last_tokens, last_tokens, 4);
    expect_contents(test, "histories", args.histories, histories, 2);
    end_case(test, scope);
}

void move_cases(op_test *test) {
    static const int counts[] = {0, 1, 1500};
    for (size_t i = 0; i < LKS_LENGTH(counts); i++) {
        check_gather(test, counts[i], takes_size(test, 13) ? 13 : 72);
        check_scatter(test, counts[i], 2);
        check_scatter(test, counts[i], 4);
        check_remember(test, counts[i]);
    }
    check_gather(test, 5, 8200);
    check_gather(test, 5, 0);
    check_copy_pages(test, 0, 2, 512);
    check_copy_pages(test, 1, 1, 512);
    check_copy_pages(test, 5, 3, 1536);
    check_copy_pages(test, 3, 2, 65536);
    check_copy_pages(test, 3, 2, 0);
    check_copy_pages(test, 3, 0, 512);
}

static void check_fill_dummy(op_test *test, int rows, int columns) {
    size_t scope = begin_case(test, "fill_dummy %d x %d", rows, columns);
    int stride = columns + 3;
    lks_bf16 *expected = random_bf16(test, rows * stride + 1, 0, 1);
    lks_bf16 *target = STATE(test, expected, rows * stride + 1);
    lks_fill_dummy_args args = {.target = target + 1,
                                .rows = rows,
                                .columns = columns,
                                .target_stride = stride,
                                .dummy = {.key = 77, .mean = 0.3f, .spread = 0.7f},
                                .first_index = 5000000001,
                                .index_stride = 3000000007};
    test->device->ops->fill_dummy(test->device, &args);
    for (int row = 0; row < rows; row++) {
        for (int column = 0; column < columns; column++) {
            expected[1 + row * stride + column] =
                lks_dummy_value(args.dummy, args.first_index + row * args.index_stride + column);
        }
    }
    expect_contents(test, "target", target, expected, 2);
    end_case(test, scope);
}

static void check_embed(op_test *test, int count, int rows, int columns, int first_token) {
    size_t scope = begin_case(test, "embed count=%d table=%dx%d first_token=%d", count, rows,
                              columns, first_token);
    int vocabulary = first_token + rows + 9;
    lks_bf16 *table = random_bf16(test, rows * columns, 0, 1);
    lks_bf16 *expected = HOST(test, lks_bf16, count * columns);
    int32_t *tokens = HOST(test, int32_t, count);
    int32_t *last_tokens = HOST(test, int32_t, count);
    int32_t *slots = shuffled(test, count);
    for (int i = 0; i < count; i++) {
        int token = (i + first_token + 1) % (vocabulary + 1) - 1; /* a failed draw is among them */
        bool pending = i % 3 == 0 || token == LKS_NO_TOKEN;
        tokens[i] = pending ? LKS_NO_TOKEN : token;
        last_tokens[slots[i]] = pending ? token : first_token;
        if (token >= first_token && token < first_token + rows) {
            memcpy(expected + i * columns, table + (token - first_token) * columns,
                   sizeof *table * columns);
        }
    }
    lks_embed_args args = {.tokens = INPUT(test, tokens, count),
                           .slots = INPUT(test, slots, count),
                           .last_tokens = INPUT(test, last_tokens, count),
                           .table = device_matrix(test, table, rows, columns),
                           .first_token = first_token,
                           .output = device_output(test, sizeof *table * count * columns),
                           .count = count};
    test->device->ops->embed(test->device, &args);
    expect_contents(test, "output", args.output, expected, 2);
    end_case(test, scope);
}

void weight_cases(op_test *test) {
    check_fill_dummy(test, 0, 5);
    check_fill_dummy(test, 5, 0);
    check_fill_dummy(test, 37, 1031);
    check_fill_dummy(test, 70001, 1);
    check_embed(test, 0, 40, 72, 0);
    check_embed(test, 1, 40, 8, 0);
    check_embed(test, 5, 0, 72, 8);
    check_embed(test, 200, 104, 72, 0);
    check_embed(test, 200, 104, 576, 56);
    check_embed(test, 60, 40, 5376, 8);
    if (takes_size(test, 13)) {
        check_embed(test, 100, 67, 13, 5);
    }
}
