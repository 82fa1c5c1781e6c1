/* Who uses the pages of one group of the cache. A page that nobody uses keeps its name in the
 * prefix cache, and so can be used again, until it is taken for something else. */
#pragma once

#include "rank/schedule/cache_group.h"
#include "rank/schedule/prefix_cache.h"

typedef struct {
    int32_t users;
    int32_t previous, next; /* in the ring of unused pages, which starts at the dummy page */
} lks_page;

typedef struct {
    lks_page *pages;
    int unused;
    lks_prefix_cache *prefixes;
} lks_pages;

/* `count` includes the dummy page. */
void lks_pages_init(lks_pages *pool, int count);
void lks_pages_free(lks_pages *pool);

/* Gives an unused page, of which there must be one, its first user. Pages without a name go first,
 * and then the prefix that has been unused for longest. */
int lks_pages_take(lks_pages *pool);

/* The page that it would give. */
int lks_pages_next(const lks_pages *pool);

/* Adds a user to a page that is in use or has a name. */
void lks_pages_share(lks_pages *pool, int page);

/* Removes a user from each of a sequence's pages. Its last pages will be evicted before its first,
 * without which they could not be found. */
void lks_pages_release(lks_pages *pool, const int32_t *pages, int count);
