/* One layer's keys and values.
 *
 * A page is [2 (K, V), kv_heads] blocks, and a block is [LKS_PAGE_TOKENS, head_dim] values:
 *
 *   BF16   x
 *   FP8    FP8(x * (1 / scale))
 *   NVFP4  FP4(x * (1 / (s * scale))), low nibble first, where each 16 values of a token share
 *          s = FP8(their largest magnitude * (1 / (6 * scale))), and s = 0 gives zeros. The block's
 *          codes are followed by its [LKS_PAGE_TOKENS, head_dim / 16] of s. head_dim is a multiple
 *          of 32.
 *
 * x is the value rounded to BF16, and `scale` is key_scale or value_scale. */
#pragma once

#include "kernels/attention_work.h"
#include "kernels/formats.h"

/* Position p of a sequence is in page page_table[slot][p / LKS_PAGE_TOKENS]. Entries for pages that
 * lie wholly behind a layer's window may be stale, and are not followed. */
typedef struct {
    void *pages;
    const int32_t *page_table; /* [slots, table_width] */
    int table_width;
    lks_dtype dtype;
    float key_scale, value_scale; /* not used with BF16 */
} lks_kv_cache;

LKS_INLINE int lks_kv_block_bytes(lks_dtype dtype, int head_dim) {
    int values = LKS_PAGE_TOKENS * head_dim;
    return values * lks_dtype_bits(dtype) / 8 + (dtype == LKS_NVFP4 ? values / 16 : 0);
}
