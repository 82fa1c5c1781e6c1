#include "rank/schedule/prefix_cache.h"

#include <string.h>
#include <xxhash.h>

#include "base/memory.h"
#include "rank/schedule/plan.h"

typedef struct {
    lks_prefix prefix;
    int32_t next; /* in the same bucket */
    bool named;
} entry;

/* A hash table whose chains run through the pages. The dummy page, which is zero, ends them. */
struct lks_prefix_cache {
    entry *entries;
    int32_t *buckets;
    int pages;
};

lks_prefix lks_prefix_extend(lks_prefix prefix, const int32_t *tokens) {
    unsigned char bytes[sizeof prefix + LKS_PAGE_TOKENS * sizeof *tokens];
    memcpy(bytes, &prefix, sizeof prefix);
    memcpy(bytes + sizeof prefix, tokens, LKS_PAGE_TOKENS * sizeof *tokens);
    XXH128_hash_t hash = XXH3_128bits(bytes, sizeof bytes);
    return (lks_prefix){.low = hash.low64, .high = hash.high64};
}

lks_prefix_cache *lks_prefix_cache_create(int pages) {
    lks_prefix_cache *cache = LKS_NEW(lks_prefix_cache, 1);
    cache->entries = LKS_NEW(entry, pages);
    cache->buckets = LKS_NEW(int32_t, pages);
    cache->pages = pages;
    return cache;
}

void lks_prefix_cache_destroy(lks_prefix_cache *cache) {
    free(cache->entries);
    free(cache->buckets);
    free(cache);
}

/* The link that leads to the page with that name, or else the one that ends its chain. */
static int32_t *link_to(const lks_prefix_cache *cache, lks_prefix prefix) {
    int32_t *link = &cache->buckets[prefix.low % (uint64_t)cache->pages];
    while (*link != LKS_DUMMY_PAGE) {
        entry *candidate = &cache->entries[*link];
        if (candidate->prefix.low == prefix.low && candidate->prefix.high == prefix.high) {
            break;
        }
        link = &candidate->next;
    }
    return link;
}

int lks_prefix_cache_find(const lks_prefix_cache *cache, lks_prefix prefix) {
    return *link_to(cache, prefix);
}

void lks_prefix_cache_add(lks_prefix_cache *cache, lks_prefix prefix, int page) {
    int32_t *link = link_to(cache, prefix);
    if (*link == LKS_DUMMY_PAGE) {
        *link = page;
        cache->entries[page] = (entry){.prefix = prefix, .next = LKS_DUMMY_PAGE, .named = true};
    }
}

bool lks_prefix_cache_holds(const lks_prefix_cache *cache, int page) {
    return cache->entries[page].named;
}

lks_prefix lks_prefix_cache_name(const lks_prefix_cache *cache, int page) {
    return cache->entries[page].prefix;
}

void lks_prefix_cache_forget(lks_prefix_cache *cache, int page) {
    entry *forgotten = &cache->entries[page];
    if (forgotten->named) {
        *link_to(cache, forgotten->prefix) = forgotten->next;
        forgotten->named = false;
    }
}
