/* A rank's keys, values and recurrent states on its device: which layers make each group of the
 * cache, and where their pages and page tables are. rank/schedule/ decides what the pages hold. */
#pragma once

#include "base/arena.h"
#include "kernels/device.h"
#include "rank/models/shard.h"
#include "rank/schedule/plan.h"

typedef struct {
    int window, layers;
    char *pages; /* [layers] of layer_bytes */
    size_t layer_bytes;
    size_t page_bytes; /* of one layer; 0 on a rank without its heads */
} lks_cache_pool;

typedef struct {
    const lks_architecture *architecture;
    lks_dtype dtype;
    int group_count;
    /* From the widest window to the narrowest, and then LKS_STATE_POOL, of the delta layers. */
    lks_cache_pool groups[LKS_POOLS];
    int32_t *page_tables; /* [group_count, table_rows, table_width] */
    int table_rows, table_width;
    lks_delta_shape delta; /* this rank's */
    bool token_by_token;   /* as lks_plan_delta takes it */
} lks_cache;

/* Sorts the layers that make keys into groups, of which there is at least one. The result has no
 * memory yet. */
lks_cache lks_cache_describe(const lks_architecture *architecture, lks_dtype dtype,
                             const lks_shard *shard);

/* Sets the groups of a capacity whose slots and step_tokens have been chosen. The widest may grow
 * with the cache; the others stop at what those limits can use. */
void lks_cache_choose_groups(const lks_architecture *architecture, lks_capacity *capacity);

int lks_cache_table_width(const lks_capacity *capacity);

/* Gives it page tables for the slots and one more, and a dummy page that a group's layers share
 * until lks_cache_place_pages. `memory` is zeroed or only counts. */
void lks_cache_place_tables(lks_cache *cache, const lks_capacity *capacity, lks_arena *memory);

size_t lks_cache_bytes(const lks_cache *cache, const lks_capacity *capacity);

/* Of one page or state of a pool, in all its layers. */
size_t lks_cache_page_bytes(const lks_cache *cache, int pool);

/* `memory` has lks_cache_bytes. */
void lks_cache_place_pages(lks_cache *cache, const lks_capacity *capacity, char *memory);

/* One layer's part, with scales of 1. */
lks_kv_cache lks_cache_of_layer(const lks_cache *cache, int layer);

/* A delta layer's states. */
void *lks_cache_states_of_layer(const lks_cache *cache, int layer);

/* Queues copies to or from `swap`, which is staging memory. */
void lks_cache_swap(const lks_cache *cache, lks_device *device, const lks_swap_moves *moves,
                    bool out, char *swap);
