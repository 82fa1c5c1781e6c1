/* The cache is a list of groups. A group is the layers that look equally far back, and it has its
 * own pool of pages and its own page tables, so a page is free as soon as those layers are done
 * with it. */
#pragma once

#include <limits.h>

#include "base/numbers.h"
#include "kernels/attention_work.h"

enum {
    LKS_MAX_CACHE_GROUPS = 4,
    /* Recurrent states are the pages of one more pool, which has no page tables. */
    LKS_STATE_POOL = LKS_MAX_CACHE_GROUPS,
    LKS_POOLS,
};

typedef struct {
    int window;     /* how many positions a token sees, itself included; 0 for all */
    int most_pages; /* where its pool stops, however large the cache; 0 for nowhere */
} lks_cache_group;

static inline int lks_pages_for(int tokens) {
    return (int)lks_divide_up(tokens, LKS_PAGE_TOKENS);
}

/* The first of a sequence's pages that the token at `position` reads. */
static inline int lks_first_page_seen(lks_cache_group group, int position) {
    return group.window ? (int)lks_max(0, position - group.window + 1) / LKS_PAGE_TOKENS : 0;
}

/* The most pages that one token reads. */
static inline int lks_most_pages_seen(lks_cache_group group) {
    return group.window ? lks_pages_for(group.window - 1) + 1 : INT_MAX;
}
