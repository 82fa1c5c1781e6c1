/* Finds the page that holds the keys and values of a prefix. A full page is named by a hash of its
 * tokens and of the page before it, so one name stands for the whole prefix that ends there. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Wide enough that names are trusted without comparing tokens. */
typedef struct {
    uint64_t low, high;
} lks_prefix;

/* What comes before a sequence's first page. An adapter changes keys and values, so each has its
 * own. */
static inline lks_prefix lks_empty_prefix(int adapter) {
    return (lks_prefix){.low = (uint64_t)adapter};
}

/* `prefix` followed by LKS_PAGE_TOKENS tokens. */
lks_prefix lks_prefix_extend(lks_prefix prefix, const int32_t *tokens);

typedef struct lks_prefix_cache lks_prefix_cache;

/* For pages 1 to `pages` - 1. */
lks_prefix_cache *lks_prefix_cache_create(int pages);
void lks_prefix_cache_destroy(lks_prefix_cache *cache);

/* The page with that name, or LKS_DUMMY_PAGE. */
int lks_prefix_cache_find(const lks_prefix_cache *cache, lks_prefix prefix);

/* Names a page. If another page has the name already, it keeps it. */
void lks_prefix_cache_add(lks_prefix_cache *cache, lks_prefix prefix, int page);

bool lks_prefix_cache_holds(const lks_prefix_cache *cache, int page);

/* The name of a page that it holds. */
lks_prefix lks_prefix_cache_name(const lks_prefix_cache *cache, int page);

/* Takes away the page's name, if it has one. */
void lks_prefix_cache_forget(lks_prefix_cache *cache, int page);
