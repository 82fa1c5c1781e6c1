#include "kernels/attention_work.h"

#include <stdbool.h>
#include <stdlib.h>

#include "base/numbers.h"

enum {
    /* Below this, merging the splits costs more than sharing the reads saves. */
    MIN_SPLIT_TOKENS = 256,
};

/* How many items fill the device, given that each is run once for each KV head. */
static int wanted_items(const lks_attention_shape *shape) {
    return shape->kv_heads ? (int)lks_divide_up(shape->parallelism, shape->kv_heads) : 0;
}

int lks_decode_items_limit(const lks_attention_shape *shape, int sequences) {
    return sequences + wanted_items(shape);
}

int lks_split_items_limit(const lks_attention_shape *shape) {
    /* A split sequence is longer than one share, so rounding up at most doubles its items. */
    return 2 * wanted_items(shape);
}

size_t lks_attention_scratch_bytes(const lks_attention_shape *shape) {
    /* For each item and head: an arrival counter, a log-sum-exp and the partial output. */
    return sizeof(float) * lks_split_items_limit(shape) * shape->heads * (2 + shape->head_dim);
}

static int64_t split_tokens(const lks_attention_shape *shape, const lks_chunk *chunks, int count) {
    int wanted = wanted_items(shape);
    if (wanted == 0) {
        return INT32_MAX;
    }
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
        total += chunks[i].tokens == 1 ? chunks[i].position + 1 : 0;
    }
    return lks_max(MIN_SPLIT_TOKENS, lks_divide_up(total, wanted));
}

int lks_plan_decode(const lks_attention_shape *shape, const lks_chunk *chunks, int count,
                    lks_attention_item *items) {
    int64_t share = split_tokens(shape, chunks, count);
    int written = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0, row = 0; i < count; row += chunks[i++].tokens) {
            int splits = (int)lks_divide_up(chunks[i].position + 1, share);
            bool in_this_pass = chunks[i].tokens == 1 && (splits > 1) == (pass == 0);
            for (int split = 0; in_this_pass && split < splits; split++) {
                items[written++] = (lks_attention_item){.slot = chunks[i].slot,
                                                        .row = row,
                                                        .position = chunks[i].position,
                                                        .tokens = 1,
                                                        .split = split,
                                                        .splits = splits};
            }
        }
    }
    return written;
}

static int compare_cost(const void *left, const void *right) {
    const lks_attention_item *a = left;
    const lks_attention_item *b = right;
    return a->position != b->position ? b->position - a->position : a->row - b->row;
}

int lks_plan_prefill(const lks_attention_shape *shape, const lks_chunk *chunks, int count,
                     lks_attention_item *items) {
    if (shape->heads == 0) {
        return 0;
    }
    int tile = (int)lks_max(1, LKS_PREFILL_TILE_ROWS / (shape->heads / shape->kv_heads));
    int written = 0;
    for (int i = 0, row = 0; i < count; row += chunks[i++].tokens) {
        for (int done = 0; chunks[i].tokens > 1 && done < chunks[i].tokens; done += tile) {
            items[written++] = (lks_attention_item){
                .slot = chunks[i].slot,
                .row = row + done,
                .position = chunks[i].position + done,
                .tokens = (int)lks_min(tile, chunks[i].tokens - done),
                .splits = 1,
            };
        }
    }
    qsort(items, written, sizeof *items, compare_cost);
    return written;
}
