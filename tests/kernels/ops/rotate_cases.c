#include "tests/kernels/ops/cache_step.h"

/* `host` holds the op's arguments as host arrays. */
static void rotate_head(const lks_rotate_args *host, int row, int head, const lks_bf16 *before,
                        interval *after) {
    int head_dim = host->shape.head_dim;
    bool is_query = head < host->shape.heads;
    const lks_bf16 *norm = is_query ? host->query_norm : host->key_norm;
    double x[MAX_HEAD_DIM] = {0};
    double squares = 0;
    for (int i = 0; i < head_dim; i++) {
        x[i] = lks_from_bf16(before[i]);
        squares += x[i] * x[i];
    }
    for (int i = 0; norm && i < head_dim; i++) {
        x[i] *=
            (host->norm_offset + lks_from_bf16(norm[i])) / sqrt(squares / head_dim + host->epsilon);
    }
    int turned = head_dim - host->unturned;
    for (int i = turned; i < head_dim; i++) {
        after[i] = rounded(around(x[i], 0x1p-18 * fabs(x[i])));
    }
    for (int i = 0, j = turned / 2; j < turned; i++, j++) {
        int axis = i % 3 == 1 && i < 3 * host->sections.down     ? 1
                   : i % 3 == 2 && i < 3 * host->sections.across ? 2
                                                                 : 0;
        int position = host->places ? host->places[row].axes[axis] : host->positions[row];
        double angle = (float)position * host->frequencies[i];
        double cosine = cos(angle) * host->magnitude;
        double sine = sin(angle) * host->magnitude;
        double slack = 0x1p-18 * (fabs(x[i]) + fabs(x[j]));
        after[i] = rounded(around(x[i] * cosine - x[j] * sine, slack));
        after[j] = rounded(around(x[j] * cosine + x[i] * sine, slack));
    }
}

static void norm_value(const lks_rotate_args *host, const lks_bf16 *before, interval *after) {
    int head_dim = host->shape.head_dim;
    double squares = 0;
    for (int i = 0; i < head_dim; i++) {
        squares += (double)lks_from_bf16(before[i]) * lks_from_bf16(before[i]);
    }
    for (int i = 0; i < head_dim; i++) {
        double value = lks_from_bf16(before[i]) / sqrt(squares / head_dim + host->epsilon);
        after[i] = rounded(around(value, 0x1p-18 * fabs(value)));
    }
}

static double nearest_fp4(double value) {
    double best = 0;
    for (unsigned code = 0; code < 16; code++) {
        best = fabs(fp4_value(code) - value) < fabs(best - value) ? fp4_value(code) : best;
    }
    return best;
}

/* A head as the device left it, and where its BF16 values may lie. */
typedef struct {
    const char *what;
    int row, first; /* the token, and the head's first element in its qkv */
    const uint8_t *codes, *scales;
    lks_dtype dtype;
    float scale;
    interval values[MAX_HEAD_DIM];
} stored_head;

static void check_fp4_group(op_test *test, const stored_head *head, int first) {
    double shared = fp8_value(head->scales[first / FP4_GROUP]);
    interval peak = either_way(largest_magnitude(head->values + first, FP4_GROUP));
    expect_within(test, "a group's scale", head->row, head->first + first, shared,
                  fp8_codes(peak, 6 * head->scale));
    double inverse = shared == 0 ? 0 : 1 / (shared * head->scale);
    for (int i = first; i < first + FP4_GROUP; i++) {
        interval value = either_way(head->values[i]);
        expect_within(
            test, head->what, head->row, head->first + i,
            fp4_value(head->codes[i / 2] >> 4 * (i % 2) & 15),
            (interval){nearest_fp4(value.low * inverse), nearest_fp4(value.high * inverse)});
    }
}

static void check_head(op_test *test, const stored_head *head, int head_dim) {
    for (int i = 0; i < head_dim; i++) {
        if (head->dtype == LKS_BF16) {
            expect_bf16(test, head->what, head->row, head->first + i,
                        ((const lks_bf16 *)head->codes)[i], head->values[i]);
        } else if (head->dtype == LKS_FP8) {
            expect_within(test, head->what, head->row, head->first + i, fp8_value(head->codes[i]),
                          fp8_codes(either_way(head->values[i]), head->scale));
        } else if (i % FP4_GROUP == 0) {
            check_fp4_group(test, head, i);
        }
    }
}

/* The step's own pages take on what has been checked, and the device's must hold nothing else. */
static void check_rotation(op_test *test, const step *work, const lks_rotate_args *host,
                           const lks_rotate_args *args) {
    const lks_attention_shape *shape = &work->shape;
    const lks_bf16 *qkv = download(test, args->qkv);
    const uint8_t *pages = download(test, args->cache.pages);
    uint8_t *expected = work->cache.pages;
    for (int row = 0; row < work->tokens; row++) {
        for (int head = 0; head < lks_row_heads(*shape, work->queries_only); head++) {
            const lks_bf16 *before = work->qkv + qkv_at(work, row, head);
            stored_head stored = {.what = "query",
                                  .row = row,
                                  .first = head * shape->head_dim,
                                  .codes = (const uint8_t *)(qkv + qkv_at(work, row, head))};
            bool is_value = head >= shape->heads + shape->kv_heads;
            for (int i = 0; i < shape->head_dim; i++) {
                stored.values[i] = around(lks_from_bf16(before[i]), 0);
            }
            if (!is_value) {
                rotate_head(host, row, head, before, stored.values);
            } else if (host->norms_values) {
                norm_value(host, before, stored.values);
            }
            if (head >= shape->heads) {
                head_place place =
                    place_of(work, cached_at(work, host->slots[row], host->positions[row],
                                             head - shape->heads));
                stored.what = is_value ? "value" : "key";
                stored.codes =
                    memcpy(expected + place.codes, pages + place.codes, place.code_bytes);
                stored.scales =
                    memcpy(expected + place.scales, pages + place.scales, place.scale_bytes);
                stored.dtype = work->cache.dtype;
                stored.scale = is_value ? work->cache.value_scale : work->cache.key_scale;
            }
            check_head(test, &stored, shape->head_dim);
        }
    }
    expect_contents(test, "pages", args->cache.pages, expected, 1);
}

/* So that neighbouring groups get different scales, and some get zero. */
static void vary_sizes(op_test *test, const step *work) {
    float size = 1;
    for (size_t i = 0; i < work->qkv_elements; i++) {
        if (i % FP4_GROUP == 0) {
            int kind = random_below(&test->random, 16);
            size = kind == 0 ? 0 : random_factor(&test->random, kind < 3 ? -12 : -3, 1);
        }
        work->qkv[i] = lks_to_bf16(lks_from_bf16(work->qkv[i]) * size);
    }
}

static const lks_rotary_place *random_places(op_test *test, int tokens) {
    lks_rotary_place *places = HOST(test, lks_rotary_place, tokens);
    for (int i = 0; i < 3 * tokens; i++) {
        places[i / 3].axes[i % 3] = random_below(&test->random, 5000);
    }
    return places;
}

static void check_rotate(op_test *test, cache_shape layout, int count, bool normed) {
    lks_attention_shape shape = layout.shape;
    static const lks_chunk chunks[] = {{2, 0, 3}, {0, 13, 5}, {4, 131071, 1}, {1, 4095, 2}};
    size_t scope =
        begin_case(test, "rotate dtype=%d heads=%d kv_heads=%d head_dim=%d chunks=%d normed=%d",
                   layout.dtype, shape.heads, shape.kv_heads, shape.head_dim, count, normed);
    step work = make_step(test, layout, chunks, count, 0);
    if (layout.dtype != LKS_BF16) {
        vary_sizes(test, &work);
    }
    float *frequencies = HOST(test, float, shape.head_dim / 2);
    for (int i = 0; i < shape.head_dim / 2; i++) {
        frequencies[i] = powf(500000, -2.0f * i / shape.head_dim);
    }
    int32_t *slots;
    int32_t *positions;
    list_rows(test, &work, &slots, &positions);
    lks_rotate_args host = {
        .positions = positions,
        .slots = slots,
        .query_norm = normed ? random_bf16(test, shape.head_dim, 1, 1) : NULL,
        .key_norm = normed ? random_bf16(test, shape.head_dim, 1, 1) : NULL,
        .norms_values = normed && shape.head_dim > 64,
        .queries_only = layout.queries_only,
        .epsilon = 0.05f,
        .norm_offset = (float)(shape.heads % 2),
        .unturned = count == 3 && shape.head_dim % 128 == 0 ? shape.head_dim / 4 * 3 : 0,
        .frequencies = frequencies,
        .magnitude = shape.kv_heads % 2 ? 1 : 1.14f,
        .shape = shape,
        .tokens = work.tokens};
    lks_rotate_args args = host;
    if (count == 3) {
        host.places = random_places(test, work.tokens);
        args.places = INPUT(test, host.places, work.tokens);
        args.sections = host.sections = (lks_rotary_sections){.down = 5, .across = 3};
    }
    args.qkv = STATE(test, work.qkv, work.qkv_elements);
    args.positions = INPUT(test, positions, work.tokens);
    args.slots = INPUT(test, slots, work.tokens);
    args.query_norm = normed ? INPUT(test, host.query_norm, shape.head_dim) : NULL;
    args.key_norm = normed ? INPUT(test, host.key_norm, shape.head_dim) : NULL;
    args.frequencies = INPUT(test, frequencies, shape.head_dim / 2);
    args.cache = device_cache(test, &work, true);
    test->device->ops->rotate(test->device, &args);
    check_rotation(test, &work, &host, &args);
    end_case(test, scope);
}

static void check_rotations(op_test *test, cache_shape shape, int turn) {
    check_rotate(test, shape, 4, turn % 2);
    check_rotate(test, shape, 3, !(turn % 2));
}

void rotate_cases(op_test *test) {
    for_each_shape(test, check_rotations);
    check_rotations(test, shape_of(test, 32, 8, 128), 0);
    check_rotations(test, shape_of(test, 0, 0, 64), 0);
    check_rotate(test, shape_of(test, 4, 2, 64), 0, false);
}

void packed_rotate_cases(op_test *test) {
    for_each_packed_shape(test, check_rotations);
}
