#include "kernels/cpu/cpu.h"

/* One token's rotation, and room for one head. */
typedef struct {
    float *cosines, *sines; /* [lks_rotary_pairs], times the magnitude */
    float *head;            /* [head_dim] */
} rotation;

static void widen(const lks_bf16 *source, float *head, int head_dim) {
#pragma omp simd
    for (int i = 0; i < head_dim; i++) {
        head[i] = lks_from_bf16(source[i]);
    }
}

/* The weight may be NULL. */
static void normalise(const lks_rotate_args *args, float *head, const lks_bf16 *weight) {
    int head_dim = args->shape.head_dim;
    float squares = 0;
    for (int i = 0; i < head_dim; i++) {
        squares += head[i] * head[i];
    }
    float inverse = 1 / sqrtf(squares / head_dim + args->epsilon);
#pragma omp simd
    for (int i = 0; i < head_dim; i++) {
        head[i] = head[i] * inverse * (weight ? lks_from_bf16(weight[i]) + args->norm_offset : 1);
    }
}

/* Leaves the rotated head in turn->head. */
static void rotate_head(const lks_rotate_args *args, const rotation *turn, const lks_bf16 *source,
                        const lks_bf16 *norm) {
    int pairs = lks_rotary_pairs(args);
    float *head = turn->head;
    widen(source, head, args->shape.head_dim);
    if (norm) {
        normalise(args, head, norm);
    }
#pragma omp simd
    for (int i = 0; i < pairs; i++) {
        float x = head[i];
        float y = head[pairs + i];
        head[i] = x * turn->cosines[i] - y * turn->sines[i];
        head[pairs + i] = y * turn->cosines[i] + x * turn->sines[i];
    }
}

/* Writes the codes of 16 values, and returns their scale. */
static lks_fp8 to_nvfp4(const lks_bf16 *values, float scale, uint8_t *codes) {
    lks_fp8 shared = lks_to_fp8(lks_cpu_peak(values, 16) * (1 / (6 * scale)));
    float inverse = shared ? 1 / (lks_from_fp8(shared) * scale) : 0;
    for (int i = 0; i < 16; i += 2) {
        codes[i / 2] = (uint8_t)(lks_to_fp4(lks_from_bf16(values[i]) * inverse) |
                                 lks_to_fp4(lks_from_bf16(values[i + 1]) * inverse) << 4);
    }
    return shared;
}

/* `place` is the token's, in its page. */
static void store_head(const lks_rotate_args *args, const lks_bf16 *head, float scale,
                       uint8_t *block, int place) {
    int head_dim = args->shape.head_dim, first = place * head_dim;
    if (args->cache.dtype == LKS_BF16) {
        memcpy(block + sizeof *head * first, head, sizeof *head * head_dim);
    } else if (args->cache.dtype == LKS_FP8) {
        lks_cpu_to_fp8(head, head_dim, scale, block + first);
    } else {
        lks_fp8 *scales = block + LKS_PAGE_TOKENS * head_dim / 2;
        for (int i = 0; i < head_dim; i += 16) {
            scales[(first + i) / 16] = to_nvfp4(head + i, scale, block + (first + i) / 2);
        }
    }
}

static void rotate_token(lks_cpu_worker *worker, const void *context, int token) {
    const lks_rotate_args *args = context;
    size_t heads = args->shape.heads;
    size_t kv_heads = args->shape.kv_heads;
    int head_dim = args->shape.head_dim;
    int position = args->positions[token];

    float *scratch = lks_cpu_reserve(&worker->scratch, sizeof(float) * 3 * head_dim);
    lks_bf16 *rounded = (lks_bf16 *)(scratch + 2 * (size_t)head_dim);
    rotation turn = {
        .cosines = scratch, .sines = scratch + head_dim / 2, .head = scratch + head_dim};
    for (int i = 0; i < lks_rotary_pairs(args); i++) {
        float angle = lks_rotary_angle(args, token, i);
        turn.cosines[i] = cosf(angle) * args->magnitude;
        turn.sines[i] = sinf(angle) * args->magnitude;
    }

    lks_bf16 *source =
        args->qkv + (size_t)token * lks_row_heads(args->shape, args->queries_only) * head_dim;
    for (size_t head = 0; head < heads; head++, source += head_dim) {
        rotate_head(args, &turn, source, args->query_norm);
        worker->simd->narrow(turn.head, NULL, source, head_dim);
    }
    if (args->queries_only) {
        return;
    }

    size_t entry =
        (size_t)args->slots[token] * args->cache.table_width + position / LKS_PAGE_TOKENS;
    const lks_kv_cache *cache = &args->cache;
    size_t block_bytes = lks_kv_block_bytes(cache->dtype, head_dim);
    uint8_t *block =
        (uint8_t *)cache->pages + cache->page_table[entry] * 2 * kv_heads * block_bytes;
    int place = position % LKS_PAGE_TOKENS;
    for (size_t head = 0; head < kv_heads; head++, source += head_dim, block += block_bytes) {
        rotate_head(args, &turn, source, args->key_norm);
        worker->simd->narrow(turn.head, NULL, rounded, head_dim);
        store_head(args, rounded, cache->key_scale, block, place);
        const lks_bf16 *value = source + kv_heads * head_dim;
        if (args->norms_values) {
            widen(value, turn.head, head_dim);
            normalise(args, turn.head, NULL);
            worker->simd->narrow(turn.head, NULL, rounded, head_dim);
            value = rounded;
        }
        store_head(args, value, cache->value_scale, block + kv_heads * block_bytes, place);
    }
}

void lks_cpu_rotate(lks_device *device, const lks_rotate_args *args) {
    const lks_attention_shape *shape = &args->shape;
    int64_t cost = (20 + 2 * (int64_t)(shape->heads + shape->kv_heads)) * shape->head_dim;
    lks_cpu_run(device, rotate_token, args, shape->kv_heads ? args->tokens : 0, cost);
}
