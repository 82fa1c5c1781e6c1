#include "rank/cache.h"

enum {
    /* Beside its sequences' windows, a pool holds the pages that a step writes. It has room for as
     * many again, so that a prompt does not evict the windows that prefix hits need. */
    STEPS_OF_PAGES = 2,
    TABLE_ALIGNMENT = 4, /* entries, so that each group's table starts on 16 bytes */
};

static int64_t reach(int window) {
    return window ? window : INT32_MAX;
}

static bool has_pages(const lks_layer_description *layer) {
    return layer->mixer == LKS_MIXER_ATTENTION && !layer->attention.borrows;
}

/* The widest reach of any layer that is below `limit`, or 0. */
static int64_t widest_below(const lks_architecture *architecture, int64_t limit) {
    int64_t widest = 0;
    for (int layer = 0; layer < architecture->layer_count; layer++) {
        int64_t own = reach(architecture->layers[layer].attention.window);
        widest =
            has_pages(&architecture->layers[layer]) && own < limit ? lks_max(widest, own) : widest;
    }
    return widest;
}

/* The narrowest group that keeps all that the layer reads. That has the layer's own window, unless
 * the model has more windows than there can be groups. */
static int group_of(const lks_cache *cache, int layer) {
    int64_t own = reach(cache->architecture->layers[layer].attention.window);
    int group = cache->group_count - 1;
    while (reach(cache->groups[group].window) < own) {
        group--;
    }
    return group;
}

lks_cache lks_cache_describe(const lks_architecture *architecture, lks_dtype dtype,
                             const lks_shard *shard) {
    lks_cache cache = {
        .architecture = architecture,
        .dtype = dtype,
        .delta = lks_shard_delta(architecture, shard),
        .token_by_token = shard->in_tree,
    };
    cache.groups[LKS_STATE_POOL] = (lks_cache_pool){
        .layers = lks_count_delta_layers(architecture, architecture->layer_count),
        .page_bytes = lks_delta_state_bytes(&cache.delta),
    };
    int64_t next = widest_below(architecture, INT64_MAX);
    do {
        cache.groups[cache.group_count++].window = next == reach(0) ? 0 : (int)next;
        next = widest_below(architecture, next);
    } while (next > 0 && cache.group_count < LKS_MAX_CACHE_GROUPS);
    for (int layer = 0; layer < architecture->layer_count; layer++) {
        if (has_pages(&architecture->layers[layer])) {
            const lks_attention_description *attention = &architecture->layers[layer].attention;
            lks_cache_pool *pool = &cache.groups[group_of(&cache, layer)];
            pool->layers++;
            pool->page_bytes = (size_t)2 * shard->attention[attention->kind].kv_heads.count *
                               lks_kv_block_bytes(dtype, attention->head_dim);
        }
    }
    return cache;
}

void lks_cache_choose_groups(const lks_architecture *architecture, lks_capacity *capacity) {
    lks_cache cache = lks_cache_describe(architecture, LKS_BF16, &(lks_shard){0});
    capacity->group_count = cache.group_count;
    for (int index = 0; index < cache.group_count; index++) {
        lks_cache_group group = {.window = cache.groups[index].window};
        if (index > 0) {
            int64_t useful = (int64_t)capacity->slots * lks_most_pages_seen(group) +
                             STEPS_OF_PAGES * lks_divide_up(capacity->step_tokens, LKS_PAGE_TOKENS);
            group.most_pages = (int)lks_min(1 + useful, INT32_MAX);
        }
        capacity->groups[index] = group;
    }
}

int lks_cache_table_width(const lks_capacity *capacity) {
    return (int)lks_round_up(lks_pages_for(capacity->max_model_len), TABLE_ALIGNMENT);
}

void lks_cache_place_tables(lks_cache *cache, const lks_capacity *capacity, lks_arena *memory) {
    cache->table_rows = capacity->slots + 1;
    cache->table_width = lks_cache_table_width(capacity);
    size_t entries = (size_t)cache->group_count * cache->table_rows * cache->table_width;
    cache->page_tables = LKS_TAKE(memory, int32_t, entries);
    for (int pool = 0; pool < LKS_POOLS; pool++) {
        cache->groups[pool].pages = lks_arena_take(memory, cache->groups[pool].page_bytes);
    }
}

size_t lks_cache_page_bytes(const lks_cache *cache, int pool) {
    return cache->groups[pool].page_bytes * cache->groups[pool].layers;
}

static size_t count_pages(const lks_capacity *capacity, int pool) {
    return pool == LKS_STATE_POOL ? capacity->states : lks_pool_pages(capacity, pool);
}

size_t lks_cache_bytes(const lks_cache *cache, const lks_capacity *capacity) {
    size_t bytes = 0;
    for (int pool = 0; pool < LKS_POOLS; pool++) {
        bytes += lks_cache_page_bytes(cache, pool) * count_pages(capacity, pool);
    }
    return bytes;
}

void lks_cache_place_pages(lks_cache *cache, const lks_capacity *capacity, char *memory) {
    for (int index = 0; index < LKS_POOLS; index++) {
        lks_cache_pool *pool = &cache->groups[index];
        pool->pages = memory;
        pool->layer_bytes = pool->page_bytes * count_pages(capacity, index);
        memory += pool->layer_bytes * pool->layers;
    }
}

lks_kv_cache lks_cache_of_layer(const lks_cache *cache, int layer) {
    int group = group_of(cache, layer);
    size_t place = 0;
    for (int earlier = 0; earlier < layer; earlier++) {
        place +=
            has_pages(&cache->architecture->layers[earlier]) && group_of(cache, earlier) == group;
    }
    return (lks_kv_cache){
        .pages = cache->groups[group].pages + place * cache->groups[group].layer_bytes,
        .page_table = cache->page_tables + (size_t)group * cache->table_rows * cache->table_width,
        .table_width = cache->table_width,
        .dtype = cache->dtype,
        .key_scale = 1,
        .value_scale = 1,
    };
}

void *lks_cache_states_of_layer(const lks_cache *cache, int layer) {
    size_t place = lks_count_delta_layers(cache->architecture, layer);
    return cache->groups[LKS_STATE_POOL].pages + place * cache->groups[LKS_STATE_POOL].layer_bytes;
}

void lks_cache_swap(const lks_cache *cache, lks_device *device, const lks_swap_moves *moves,
                    bool out, char *swap) {
    for (size_t i = 0; i < moves->count; i++) {
        const lks_swap_move *move = &moves->items[i];
        const lks_cache_pool *pool = &cache->groups[move->pool];
        char *kept = pool->pages + move->page * pool->page_bytes;
        char *saved = swap + move->offset;
        lks_copy_args copy = {
            .target = out ? saved : kept,
            .source = out ? kept : saved,
            .bytes = pool->page_bytes,
            .rows = pool->layers,
            .target_stride = out ? pool->page_bytes : pool->layer_bytes,
            .source_stride = out ? pool->layer_bytes : pool->page_bytes,
        };
        device->runtime->copy(device, &copy);
    }
}
