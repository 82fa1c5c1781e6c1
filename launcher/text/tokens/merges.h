/* Byte-pair merging: while two neighbours have a rule, the pair with the earliest rule merges, and
 * of several such pairs the leftmost. */
#pragma once

#include "base/array.h"

/* The rules, hashed by their pair. */
typedef struct {
    struct lks_merge_rule *slots;
    int slot_bits;
    uint32_t count;
} lks_merges;

/* An empty table with room for `capacity` rules. */
lks_merges lks_merges_create(size_t capacity);

/* Adds a rule that ranks after those before it. A pair that has a rule loses the old one. */
void lks_merges_add(lks_merges *merges, int32_t left, int32_t right, int32_t merged);

void lks_merges_free(lks_merges *merges);

/* One thread's memory for merging. A zeroed one is ready. */
typedef struct {
    LKS_ARRAY(struct lks_merge_node) nodes;
    LKS_ARRAY(uint64_t) queue;
    LKS_ARRAY(size_t) ends;
} lks_merge_scratch;

/* Appends the tokens that `count` symbols (under 2^31) merge into, in time linear in `count`. */
void lks_merges_apply(const lks_merges *merges, const int32_t *symbols, size_t count,
                      lks_merge_scratch *scratch, lks_tokens *tokens);

void lks_merge_scratch_free(lks_merge_scratch *scratch);
