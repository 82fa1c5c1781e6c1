/* What the cases of the ops that use the paged cache share: a step, and the shapes to try. */
#pragma once

#include "tests/kernels/ops/format_reference.h"

enum {
    MAX_HEAD_DIM = 512,
    FP4_GROUP = 16,
};

/* A step's chunks, on the host. Page 0 belongs to nobody, and stands for stale entries in all the
 * unused places of the table. */
typedef struct {
    lks_attention_shape shape;
    const lks_chunk *chunks;
    int count, tokens;
    lks_bf16 *qkv;
    bool queries_only;
    lks_kv_cache cache;
    size_t qkv_elements, cache_elements, cache_bytes, table_entries;
} step;

typedef struct {
    lks_attention_shape shape;
    lks_dtype dtype;
    bool queries_only;
} cache_shape;

/* Gives shuffled, poisoned pages to each chunk's positions, and to the `history` before them. */
step make_step(op_test *test, cache_shape layout, const lks_chunk *chunks, int count, int history);

/* The index, among the cache's values, of a head of a position. Values follow keys, as heads
 * kv_heads and up. */
size_t cached_at(const step *work, int slot, int position, int head);

/* Where the pages keep the head that starts at that index, in bytes. */
typedef struct {
    size_t codes, code_bytes;
    size_t scales, scale_bytes;
} head_place;

head_place place_of(const step *work, size_t at);

size_t qkv_at(const step *work, int row, int head);
void list_rows(op_test *test, const step *work, int32_t **slots, int32_t **positions);

/* The step's cache, on the device. */
lks_kv_cache device_cache(op_test *test, const step *work, bool writable);

/* With a BF16 cache. */
cache_shape shape_of(const op_test *test, int heads, int kv_heads, int head_dim);

typedef void shape_check(op_test *test, cache_shape layout, int turn);

/* Every head size with every group size, or with one in turn unless the test is large. */
void for_each_shape(op_test *test, shape_check *check);

/* Every head size in FP8 and NVFP4, and a few in BF16, with group sizes in turn. */
void for_each_packed_shape(op_test *test, shape_check *check);
