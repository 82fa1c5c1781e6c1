#include "tests/kernels/ops/cache_step.h"

step make_step(op_test *test, cache_shape layout, const lks_chunk *chunks, int count, int history) {
    lks_attention_shape shape = layout.shape;
    step made = {.shape = shape,
                 .chunks = chunks,
                 .count = count,
                 .queries_only = layout.queries_only,
                 .cache = {.dtype = layout.dtype}};
    if (layout.dtype != LKS_BF16) { /* keys reach the largest FP8 numbers, and values the least */
        made.cache.key_scale = layout.dtype == LKS_FP8 ? 0.0037f : 0.0007f;
        made.cache.value_scale = 3.1f;
    }
    int pages = 1;
    int slots = 0;
    for (int i = 0; i < count; i++) {
        int end = chunks[i].position + chunks[i].tokens;
        made.tokens += chunks[i].tokens;
        made.cache.table_width = lks_max(made.cache.table_width, end / LKS_PAGE_TOKENS + 1);
        pages += (lks_min(history, chunks[i].position) + chunks[i].tokens) / LKS_PAGE_TOKENS + 2;
        slots = lks_max(slots, chunks[i].slot + 1);
    }
    made.table_entries = (size_t)slots * made.cache.table_width;
    int32_t *table = HOST(test, int32_t, made.table_entries);
    const int32_t *next = shuffled(test, pages - 1);
    for (int i = 0; i < count; i++) {
        int first = lks_max(chunks[i].position - history, 0) / LKS_PAGE_TOKENS;
        int last = (chunks[i].position + chunks[i].tokens - 1) / LKS_PAGE_TOKENS;
        for (int page = first; page <= last; page++) {
            table[chunks[i].slot * made.cache.table_width + page] = 1 + *next++;
        }
    }
    made.cache.page_table = table;
    made.cache_elements = (size_t)pages * 2 * shape.kv_heads * LKS_PAGE_TOKENS * shape.head_dim;
    made.cache_bytes = place_of(&made, made.cache_elements).codes;
    made.cache.pages = memset(host_array(test, made.cache_bytes, 1), POISON, made.cache_bytes);
    made.qkv_elements =
        (size_t)made.tokens * lks_row_heads(shape, made.queries_only) * shape.head_dim;
    made.qkv = random_bf16(test, made.qkv_elements, 0, 2);
    return made;
}

size_t cached_at(const step *work, int slot, int position, int head) {
    size_t page =
        work->cache.page_table[slot * work->cache.table_width + position / LKS_PAGE_TOKENS];
    size_t part = page * 2 * work->shape.kv_heads + head;
    return (part * LKS_PAGE_TOKENS + position % LKS_PAGE_TOKENS) * work->shape.head_dim;
}

head_place place_of(const step *work, size_t at) {
    size_t head_dim = work->shape.head_dim, values = LKS_PAGE_TOKENS * head_dim;
    size_t bits = lks_dtype_bits(work->cache.dtype);
    size_t scale_bytes = work->cache.dtype == LKS_NVFP4 ? head_dim / FP4_GROUP : 0;
    size_t block = at / values * (values * bits / 8 + LKS_PAGE_TOKENS * scale_bytes);
    return (head_place){.codes = block + at % values * bits / 8,
                        .code_bytes = head_dim * bits / 8,
                        .scales = block + values * bits / 8 + at % values / head_dim * scale_bytes,
                        .scale_bytes = scale_bytes};
}

size_t qkv_at(const step *work, int row, int head) {
    const lks_attention_shape *shape = &work->shape;
    return ((size_t)row * lks_row_heads(*shape, work->queries_only) + head) * shape->head_dim;
}

void list_rows(op_test *test, const step *work, int32_t **slots, int32_t **positions) {
    *slots = HOST(test, int32_t, work->tokens);
    *positions = HOST(test, int32_t, work->tokens);
    for (int i = 0, row = 0; i < work->count; i++) {
        for (int token = 0; token < work->chunks[i].tokens; token++, row++) {
            (*slots)[row] = work->chunks[i].slot;
            (*positions)[row] = work->chunks[i].position + token;
        }
    }
}

lks_kv_cache device_cache(op_test *test, const step *work, bool writable) {
    lks_kv_cache cache = work->cache;
    cache.pages = (writable ? device_state : device_input)(test, cache.pages, work->cache_bytes);
    cache.page_table = INPUT(test, cache.page_table, work->table_entries);
    return cache;
}

cache_shape shape_of(const op_test *test, int heads, int kv_heads, int head_dim) {
    return (cache_shape){.shape = {heads, kv_heads, head_dim, test->device->attention_parallelism}};
}

void for_each_shape(op_test *test, shape_check *check) {
    static const int head_dims[] = {16, 24, 64, 80, 128, 256, 328, 512, 2, 22};
    static const int groups[] = {4, 16, 3, 7, 4, 1};
    static const int all_groups[] = {1, 3, 4, 7, 16};
    int turn = 0;
    for (size_t i = 0; i < LKS_LENGTH(head_dims) && takes_size(test, head_dims[i]); i++) {
        for (size_t j = 0; j < (test->large ? LKS_LENGTH(all_groups) : 1); j++) {
            int group = test->large ? all_groups[j] : groups[i % LKS_LENGTH(groups)];
            int kv_heads = group > 4 ? 1 + i % 2 : 3 - i % 2;
            check(test, shape_of(test, group * kv_heads, kv_heads, head_dims[i]), turn++);
        }
    }
}

void for_each_packed_shape(op_test *test, shape_check *check) {
    static const int head_dims[] = {32, 64, 96, 128, 256, 24, 512};
    static const int groups[] = {4, 8, 1, 7, 16, 3, 2};
    static const lks_dtype dtypes[] = {LKS_FP8, LKS_NVFP4, LKS_BF16};
    int turn = 0;
    for (size_t i = 0; i < LKS_LENGTH(head_dims); i++) {
        for (int j = 0; j < (test->large ? 9 : 3); j++) {
            lks_dtype dtype = dtypes[j % 3];
            if ((dtype == LKS_NVFP4 && head_dims[i] % 32) || (dtype == LKS_BF16 && i % 2 == 0)) {
                continue;
            }
            int group = test->large ? groups[turn % LKS_LENGTH(groups)] : 1 + turn % 2;
            int kv_heads = 1 + (test->large ? turn % 3 : head_dims[i] <= 64);
            cache_shape layout = shape_of(test, group * kv_heads, kv_heads, head_dims[i]);
            layout.dtype = dtype;
            layout.queries_only = dtype == LKS_BF16 && head_dims[i] == 128;
            check(test, layout, turn++);
        }
    }
}
