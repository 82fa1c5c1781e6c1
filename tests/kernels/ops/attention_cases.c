/* The two attentions. */
#include "tests/kernels/ops/cache_step.h"

#include <stdio.h>

#define OUTPUT_SCALE 0.002f /* small enough that some values saturate */

typedef struct {
    int window;
    float sharpness;
    bool sinks, fp8_output;
} variant;

/* What the reference reads beside the step. */
typedef struct {
    float *cached;         /* the cache's values, as cached_at counts them */
    const lks_bf16 *sinks; /* or NULL */
} host_values;

/* Draws a head's codes for values within about +-1.5, and decodes them. */
static void fill_head(op_test *test, const step *work, size_t at, float scale, float *values) {
    head_place place = place_of(work, at);
    uint8_t *codes = (uint8_t *)work->cache.pages + place.codes;
    lks_fp8 *scales = (uint8_t *)work->cache.pages + place.scales;
    for (size_t i = 0; i < place.scale_bytes; i++) {
        float size = random_below(&test->random, 32) ? random_factor(&test->random, -2, 0.5f) : 0;
        scales[i] = lks_to_fp8(size * 0.3f / scale);
    }
    for (int i = 0; i < work->shape.head_dim; i++) {
        uint64_t bits = random_bits(&test->random);
        float value = 1.5f * 0x1p-31f * (float)(int32_t)(bits >> 32);
        if (work->cache.dtype == LKS_BF16) {
            ((lks_bf16 *)codes)[i] = lks_to_bf16(value);
            values[i] = lks_from_bf16(lks_to_bf16(value));
        } else if (work->cache.dtype == LKS_FP8) {
            codes[i] = lks_to_fp8(value / scale);
            values[i] = (float)(fp8_value(codes[i]) * scale);
        } else {
            codes[i / 2] = i % 2 ? codes[i / 2] | (bits & 15) << 4 : bits & 15;
            values[i] = (float)(fp4_value(bits & 15) * fp8_value(scales[i / FP4_GROUP]) * scale);
        }
    }
}

/* Fills in every position that some token sees. All else stays NaN. */
static float *fill_cache(op_test *test, const step *work, int window) {
    float *values = HOST(test, float, work->cache_elements);
    for (int i = 0; i < work->count; i++) {
        lks_chunk chunk = work->chunks[i];
        int first = window ? lks_max(chunk.position + 1 - window, 0) : 0;
        for (int position = first; position < chunk.position + chunk.tokens; position++) {
            for (int head = 0; head < 2 * work->shape.kv_heads; head++) {
                size_t at = cached_at(work, chunk.slot, position, head);
                bool is_key = head < work->shape.kv_heads;
                fill_head(test, work, at, is_key ? work->cache.key_scale : work->cache.value_scale,
                          values + at);
            }
        }
    }
    return values;
}

/* Tensor cores take the weights in BF16, so each is off by up to 2^-8 of itself, independently of
 * the others. The slack is seven standard deviations of what that does to the result. */
static void attend(const step *work, host_values host, const lks_attention_args *args,
                   lks_attention_item token, int head, interval *expected) {
    const lks_attention_shape *shape = &work->shape;
    int kv_head = head / (shape->heads / shape->kv_heads);
    const lks_bf16 *query = work->qkv + qkv_at(work, token.row, head);
    double sums[MAX_HEAD_DIM] = {0};
    double squares[MAX_HEAD_DIM] = {0};
    double total = host.sinks ? exp((double)lks_from_bf16(host.sinks[head])) : 0;
    double total_squares = 0;
    int first = args->window ? lks_max(token.position + 1 - args->window, 0) : 0;
    for (int position = first; position <= token.position; position++) {
        const float *key = host.cached + cached_at(work, token.slot, position, kv_head);
        const float *value = key + shape->kv_heads * LKS_PAGE_TOKENS * shape->head_dim;
        double score = 0;
#pragma omp simd reduction(+ : score)
        for (int i = 0; i < shape->head_dim; i++) {
            score += (double)lks_from_bf16(query[i]) * key[i];
        }
        double weight = exp(score * args->scale);
        total += weight;
        total_squares += weight * weight;
#pragma omp simd
        for (int i = 0; i < shape->head_dim; i++) {
            double term = weight * value[i];
            sums[i] += term;
            squares[i] += term * term;
        }
    }
    for (int i = 0; i < shape->head_dim; i++) {
        double mean = sums[i] / total;
        double spread = (sqrt(squares[i]) + fabs(mean) * sqrt(total_squares)) / total;
        expected[i] = around(mean, 3 * 0x1p-8 * spread + 1e-6);
    }
}

/* The rows of the other op's chunks must be left alone. */
static void check_attended(op_test *test, const step *work, host_values host,
                           const lks_attention_args *args, bool decode) {
    int heads = work->shape.heads;
    size_t head_dim = work->shape.head_dim;
    int32_t *slots;
    int32_t *positions;
    list_rows(test, work, &slots, &positions);
    bool *attended = HOST(test, bool, work->tokens);
    for (int i = 0, row = 0; i < work->count; row += work->chunks[i++].tokens) {
        memset(attended + row, (work->chunks[i].tokens == 1) == decode, work->chunks[i].tokens);
    }
    interval *expected = HOST(test, interval, work->tokens * heads * head_dim);
#pragma omp parallel for schedule(dynamic) if (test->large)
    for (int i = 0; i < work->tokens * heads; i++) {
        int row = i / heads;
        if (attended[row]) {
            lks_attention_item token = {.slot = slots[row], .row = row, .position = positions[row]};
            attend(work, host, args, token, i % heads, expected + i * head_dim);
        }
    }
    const void *output = download(test, args->output);
    bool fp8 = args->output_scale != NULL;
    for (int row = 0; row < work->tokens && !test->failed; row++) {
        char what[64];
        snprintf(what, sizeof what, "row %d (position %d) output", row, positions[row]);
        for (size_t i = 0, at = row * heads * head_dim; i < heads * head_dim; i++, at++) {
            unsigned bits = fp8 ? ((const lks_fp8 *)output)[at] : ((const lks_bf16 *)output)[at];
            if (!attended[row]) {
                expect(test, bits == (fp8 ? 0xFF : 0xFFFF), "%s, of no item, was written", what);
            } else if (fp8) {
                expect_within(test, what, i / head_dim, i % head_dim, fp8_value(bits),
                              fp8_codes(either_way(rounded(expected[at])), OUTPUT_SCALE));
            } else {
                expect_bf16(test, what, i / head_dim, i % head_dim, bits, expected[at]);
            }
        }
    }
}

static void *attention_output(op_test *test, const step *work, bool fp8) {
    const lks_attention_shape *shape = &work->shape;
    return device_output(test, (fp8 ? sizeof(lks_fp8) : sizeof(lks_bf16)) * work->tokens *
                                   shape->heads * shape->head_dim);
}

/* Three runs share the scratch. The second leaves other partial results in it, and the third has
 * `padded` items, as in a graph that was captured for more sequences. */
static void check_decode_runs(op_test *test, const step *work, host_values host,
                              lks_attention_args args, const lks_attention_item *items,
                              int padded) {
    lks_device *device = test->device;
    size_t scratch_bytes = lks_attention_scratch_bytes(&work->shape);
    args.scratch = STATE(test, HOST(test, char, scratch_bytes), scratch_bytes);
    device->ops->decode_attention(device, &args);
    check_attended(test, work, host, &args, true);
    const void *first_output = download(test, args.output);

    lks_attention_args other = args;
    other.scale /= 2;
    device->ops->decode_attention(device, &other);

    args.items = INPUT(test, items, padded);
    args.count = padded;
    args.output = attention_output(test, work, args.output_scale != NULL);
    device->ops->decode_attention(device, &args);
    expect_contents(test, "the third run's output", args.output, first_output, 1);
}

typedef struct {
    const char *name;
    bool decode;
    const lks_chunk *chunks;
    int count;
} batch;

#define BATCH(decode, chunks) ((batch){#chunks, (decode), (chunks), LKS_LENGTH(chunks)})

static void check_variant(op_test *test, cache_shape layout, batch input, variant kind) {
    lks_attention_shape shape = layout.shape;
    size_t scope = begin_case(test,
                              "%s_attention %s dtype=%d heads=%d kv_heads=%d head_dim=%d window=%d "
                              "sharpness=%g sinks=%d fp8_output=%d",
                              input.decode ? "decode" : "prefill", input.name, layout.dtype,
                              shape.heads, shape.kv_heads, shape.head_dim, kind.window,
                              kind.sharpness, kind.sinks, kind.fp8_output);
    step work = make_step(test, layout, input.chunks, input.count,
                          kind.window ? kind.window - 1 : INT32_MAX);
    host_values host = {.cached = fill_cache(test, &work, kind.window)};
    host.sinks = kind.sinks ? random_bf16(test, shape.heads, 3, 5) : NULL;

    int room = input.decode ? lks_decode_items_limit(&shape, input.count + 3) : work.tokens;
    lks_attention_item *items = HOST(test, lks_attention_item, room);
    int count = (input.decode ? lks_plan_decode : lks_plan_prefill)(&shape, input.chunks,
                                                                    input.count, items);
    lks_attention_args args = {
        .qkv = INPUT(test, work.qkv, work.qkv_elements),
        .queries_only = work.queries_only,
        .output = attention_output(test, &work, kind.fp8_output),
        .output_scale = kind.fp8_output ? INPUT(test, &(float){OUTPUT_SCALE}, 1) : NULL,
        .sinks = kind.sinks ? INPUT(test, host.sinks, shape.heads) : NULL,
        .cache = device_cache(test, &work, false),
        .shape = shape,
        .scale = kind.sharpness / sqrtf(shape.head_dim), /* the scores' standard deviation */
        .window = kind.window,
        .items = INPUT(test, items, count),
        .count = count,
        .sequences = input.count,
    };
    if (input.decode) {
        check_decode_runs(test, &work, host, args, items, room);
    } else {
        test->device->ops->prefill_attention(test->device, &args);
        check_attended(test, &work, host, &args, false);
    }
    end_case(test, scope);
}

static void check_attention(op_test *test, cache_shape layout, batch input, int window,
                            float sharpness) {
    check_variant(test, layout, input, (variant){.window = window, .sharpness = sharpness});
}

static const int windows[] = {1, 5, 16, 17, 100, 128, 300};

static const lks_chunk mixed_decodes[] = {{3, 0, 1},   {0, 14, 1},  {7, 15, 1},  {2, 7, 3},
                                          {5, 16, 1},  {1, 127, 1}, {9, 128, 1}, {4, 2300, 1},
                                          {6, 256, 1}, {8, 63, 1},  {11, 600, 1}};

static void check_decodes(op_test *test, cache_shape shape, int turn) {
    check_attention(test, shape, BATCH(true, mixed_decodes), 0, 1.5f);
    check_attention(test, shape, BATCH(true, mixed_decodes), windows[turn % LKS_LENGTH(windows)],
                    1);
}

/* With so many sequences and KV heads, a GPU's blocks take two or four of those heads each. */
static void check_many(op_test *test, cache_shape layout, lks_dtype dtype) {
    lks_chunk many[300];
    for (int i = 0; i < (int)LKS_LENGTH(many); i++) {
        many[i] = (lks_chunk){.slot = i, .position = i % 97 ? i % 70 : 9 * i, .tokens = 1};
    }
    layout.dtype = dtype;
    check_variant(test, layout, BATCH(true, many), (variant){0, 1.5f, true, false});
}

void decode_attention_cases(op_test *test) {
    static const lks_chunk long_alone[] = {{0, 8999, 1}};
    static const lks_chunk no_items[] = {{0, 3, 2}};
    for_each_shape(test, check_decodes);
    cache_shape shape = test->large ? shape_of(test, 32, 8, 128) : shape_of(test, 4, 2, 16);
    check_attention(test, shape, BATCH(true, long_alone), 0, 1.5f);
    check_attention(test, shape, BATCH(true, long_alone), 1024, 1.5f);
    check_attention(test, shape_of(test, 4, 1, 64), BATCH(true, long_alone), 0, 30);
    check_attention(test, shape_of(test, 40, 1, 16), BATCH(true, long_alone), 0, 1.5f);
    check_many(test, shape_of(test, 4, 2, 16), LKS_BF16);
    check_many(test, shape_of(test, 54, 6, 16), LKS_BF16);
    check_attention(test, shape, BATCH(true, no_items), 0, 1);
    check_attention(test, shape_of(test, 0, 0, 64), BATCH(true, long_alone), 0, 1);
}

static const lks_chunk mixed_prefills[] = {{3, 0, 2},   {0, 0, 17},   {6, 20, 1},  {2, 5, 43},
                                           {5, 0, 131}, {1, 1003, 5}, {4, 245, 20}};

static void check_prefills(op_test *test, cache_shape shape, int turn) {
    check_attention(test, shape, BATCH(false, mixed_prefills), 0, 1.5f);
    check_attention(test, shape, BATCH(false, mixed_prefills), windows[turn % LKS_LENGTH(windows)],
                    1);
}

void prefill_attention_cases(op_test *test) {
    static const lks_chunk whole_prompt[] = {{0, 0, 600}};
    static const lks_chunk late[] = {{1, 4090, 37}};
    static const lks_chunk no_items[] = {{0, 3, 1}};
    for_each_shape(test, check_prefills);
    cache_shape shape = test->large ? shape_of(test, 32, 8, 128) : shape_of(test, 2, 2, 16);
    check_attention(test, shape, BATCH(false, whole_prompt), 0, 1.5f);
    check_attention(test, shape, BATCH(false, whole_prompt), 200, 1.5f);
    check_attention(test, shape, BATCH(false, late), 0, 1.5f);
    check_attention(test, shape, BATCH(false, late), 1024, 1.5f);
    check_attention(test, shape_of(test, 2, 1, 64), BATCH(false, late), 0, 30);
    check_attention(test, shape, BATCH(false, no_items), 0, 1);
    check_attention(test, shape_of(test, 0, 0, 64), BATCH(false, late), 0, 1);
}

/* With and without a window, of which one has sinks, and one now and then an FP8 output. */
static void check_packed(op_test *test, cache_shape layout, batch input, int turn) {
    check_variant(test, layout, input, (variant){0, 1.5f, turn % 2, turn % 3 == 0});
    check_variant(
        test, layout, input,
        (variant){windows[(turn + turn / 7) % LKS_LENGTH(windows)], 1, !(turn % 2), turn % 3 == 1});
}

/* With gpt-oss's heads, if the test is large. */
static void check_long(op_test *test, batch input) {
    static const lks_dtype dtypes[] = {LKS_BF16, LKS_FP8, LKS_NVFP4};
    cache_shape layout = test->large ? shape_of(test, 16, 2, 64) : shape_of(test, 1, 1, 32);
    for (size_t i = 0; i < LKS_LENGTH(dtypes); i++) {
        layout.dtype = dtypes[i];
        check_variant(test, layout, input, (variant){0, 1.5f, true, false});
        check_variant(test, layout, input, (variant){128, 1.5f, true, false});
        check_variant(test, layout, input, (variant){1024, 30, true, true});
    }
}

static void check_packed_decodes(op_test *test, cache_shape layout, int turn) {
    check_packed(test, layout, BATCH(true, mixed_decodes), turn);
}

void packed_decode_cases(op_test *test) {
    static const lks_chunk long_alone[] = {{0, 8999, 1}};
    for_each_packed_shape(test, check_packed_decodes);
    check_long(test, BATCH(true, long_alone));
    check_many(test, test->large ? shape_of(test, 48, 24, 128) : shape_of(test, 4, 4, 32), LKS_FP8);
}

static void check_packed_prefills(op_test *test, cache_shape layout, int turn) {
    check_packed(test, layout, BATCH(false, mixed_prefills), turn);
}

void packed_prefill_cases(op_test *test) {
    static const lks_chunk long_prompts[] = {{0, 0, 300}, {1, 4090, 37}};
    for_each_packed_shape(test, check_packed_prefills);
    check_long(test, BATCH(false, long_prompts));
}

/* Runs the step's one sequence again in chunks of `size`, each of which sees only its past. */
static void attend_in_chunks(op_test *test, const step *work, lks_attention_args args, int size) {
    lks_chunk *chunks = HOST(test, lks_chunk, work->tokens);
    int count = 0;
    for (int done = 0; done < work->tokens; done += size) {
        chunks[count++] = (lks_chunk){0, work->chunks[0].position + done,
                                      (int)lks_min(size, work->tokens - done)};
    }
    lks_attention_item *items = HOST(test, lks_attention_item, work->tokens);
    args.count = lks_plan_prefill(&args.shape, chunks, count, items);
    args.items = INPUT(test, items, args.count);
    test->device->ops->prefill_attention(test->device, &args);
    args.count = lks_plan_decode(&args.shape, chunks, count, items);
    args.items = INPUT(test, items, args.count);
    test->device->ops->decode_attention(test->device, &args);
}

static void check_any_chunks(op_test *test, cache_shape layout, int turn) {
    static const lks_chunk whole = {0, 110, 29};
    int window = turn % 2 ? 50 : 0;
    layout.shape.parallelism = 0;
    size_t scope =
        begin_case(test, "attention in any chunks dtype=%d heads=%d head_dim=%d window=%d",
                   layout.dtype, layout.shape.heads, layout.shape.head_dim, window);
    step work = make_step(test, layout, &whole, 1, window ? window - 1 : INT32_MAX);
    host_values host = {.cached = fill_cache(test, &work, window)};
    host.sinks = random_bf16(test, layout.shape.heads, 3, 5);
    lks_attention_args args = {
        .qkv = INPUT(test, work.qkv, work.qkv_elements),
        .queries_only = work.queries_only,
        .output = attention_output(test, &work, false),
        .sinks = INPUT(test, host.sinks, layout.shape.heads),
        .cache = device_cache(test, &work, false),
        .shape = layout.shape,
        .scale = 1.5f / sqrtf(layout.shape.head_dim),
        .window = window,
    };
    attend_in_chunks(test, &work, args, whole.tokens);
    check_attended(test, &work, host, &args, false);
    const void *expected = download(test, args.output);
    for (int size = 1; size <= 7; size += 6) {
        args.output = attention_output(test, &work, false);
        attend_in_chunks(test, &work, args, size);
        expect_contents(test, size == 1 ? "decoded" : "in chunks", args.output, expected,
                        sizeof(lks_bf16));
    }
    end_case(test, scope);
}

void any_chunks_cases(op_test *test) {
    test->device->deterministic = true;
    for_each_packed_shape(test, check_any_chunks);
    check_any_chunks(test, shape_of(test, 20, 1, 16), 0);
    check_any_chunks(test, shape_of(test, 40, 1, 16), 1);
    test->device->deterministic = false;
}
