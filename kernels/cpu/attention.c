/* Decode and prefill are one op here, so a token's bits do not depend on how its sequence was cut
 * into chunks. A task is one item and one KV head. No item is ever split. */
#include "kernels/cpu/cpu.h"

typedef struct {
    const lks_attention_args *args;
    int positions; /* that every query sees, or 0 for those up to its own */
} attention_job;

/* Lays out the task's queries in the worker's scratch. */
static lks_simd_attention prepare(lks_cpu_worker *worker, const attention_job *job,
                                  const lks_attention_item *item, int kv_head) {
    const lks_attention_args *args = job->args;
    const lks_attention_shape *shape = &args->shape;
    int count = item->tokens * (shape->heads / shape->kv_heads);
    size_t width = lks_round_up(shape->head_dim, worker->simd->lanes);
    size_t floats = LKS_PAGE_TOKENS * width + count * (2 * width + LKS_SIMD_SPAN_TOKENS);
    float *scratch =
        lks_cpu_reserve(&worker->scratch, sizeof(float) * floats + sizeof(lks_simd_query) * count);

    size_t block_bytes = lks_kv_block_bytes(args->cache.dtype, shape->head_dim);
    const uint8_t *pages = args->cache.pages;
    lks_simd_attention attention = {
        .queries = (lks_simd_query *)(scratch + floats),
        .count = count,
        .head_dim = shape->head_dim,
        .width = (int)width,
        .cache = &args->cache,
        .keys = pages + kv_head * block_bytes,
        .values = pages + (shape->kv_heads + kv_head) * block_bytes,
        .page_bytes = block_bytes * 2 * shape->kv_heads,
        .page_table = args->cache.page_table + (size_t)item->slot * args->cache.table_width,
        .page = scratch,
        .scale = args->scale,
    };
    float *next = scratch + LKS_PAGE_TOKENS * width;
    for (int i = 0; i < count; i++, next += 2 * width + LKS_SIMD_SPAN_TOKENS) {
        int end = job->positions ? job->positions : item->position + i / (count / item->tokens) + 1;
        memset(next, 0, sizeof(float) * 2 * width);
        attention.queries[i] = (lks_simd_query){
            .query = next,
            .sum = next + width,
            .weights = next + 2 * width,
            .peak = -INFINITY,
            .first = args->window ? (int)lks_max(end - args->window, 0) : 0,
            .end = end,
        };
    }
    return attention;
}

static void store_head(const lks_simd *simd, const lks_attention_args *args,
                       const lks_simd_query *query, size_t head) {
    int head_dim = args->shape.head_dim;
    float *sum = query->sum;
    float inverse = 1 / query->total;
#pragma omp simd
    for (int d = 0; d < head_dim; d++) {
        sum[d] *= inverse;
    }
    if (!args->output_scale) {
        simd->narrow(sum, NULL, (lks_bf16 *)args->output + head * head_dim, head_dim);
        return;
    }
    lks_bf16 *values = (lks_bf16 *)query->query; /* which has served its purpose */
    simd->narrow(sum, NULL, values, head_dim);
    lks_cpu_to_fp8(values, head_dim, *args->output_scale,
                   (lks_fp8 *)args->output + head * head_dim);
}

static void attend_item(lks_cpu_worker *worker, const void *context, int index) {
    const attention_job *job = context;
    const lks_attention_args *args = job->args;
    const lks_attention_shape *shape = &args->shape;
    const lks_attention_item *item = &args->items[index / shape->kv_heads];
    if (item->tokens == 0) {
        return;
    }
    int kv_head = index % shape->kv_heads;
    int group = shape->heads / shape->kv_heads;
    int head_dim = shape->head_dim;
    lks_simd_attention attention = prepare(worker, job, item, kv_head);

    for (int i = 0; i < attention.count; i++) {
        size_t row = item->row + i / group;
        size_t head = row * lks_row_heads(*shape, args->queries_only) + kv_head * group + i % group;
        float *query = attention.queries[i].query;
#pragma omp simd
        for (int d = 0; d < head_dim; d++) {
            query[d] = lks_from_bf16(args->qkv[head * head_dim + d]);
        }
        if (args->sinks) { /* a first position, which adds nothing to the sum */
            attention.queries[i].peak = lks_from_bf16(args->sinks[kv_head * group + i % group]);
            attention.queries[i].total = 1;
        }
    }
    worker->simd->attend(&attention);
    for (int i = 0; i < attention.count; i++) {
        size_t row = item->row + i / group;
        size_t head = row * shape->heads + kv_head * group + i % group;
        store_head(worker->simd, args, &attention.queries[i], head);
    }
}

void lks_cpu_attention_to_all(lks_device *device, const lks_attention_args *args, int positions) {
    int tasks = args->count * args->shape.kv_heads;
    if (tasks == 0 || args->shape.heads == 0) {
        return;
    }
    int64_t pairs = 0;
    for (int i = 0; i < args->count; i++) {
        const lks_attention_item *item = &args->items[i];
        pairs += item->tokens * lks_max(positions, (int64_t)item->position + item->tokens);
    }
    int64_t cost = pairs * args->shape.heads * args->shape.head_dim / 4;
    lks_cpu_run(device, attend_item, &(attention_job){args, positions}, tasks, cost / tasks);
}

void lks_cpu_attention(lks_device *device, const lks_attention_args *args) {
    lks_cpu_attention_to_all(device, args, 0);
}
