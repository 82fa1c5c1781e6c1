#include "rank/schedule/pools.h"

#include <stdlib.h>

void lks_pools_init(lks_pools *pools, const lks_capacity *capacity, bool prefix_caching,
                    const lks_demand *demand) {
    *pools = (lks_pools){.capacity = capacity, .prefix_caching = prefix_caching};
    lks_states_init(&pools->states, capacity->states, demand);
    for (int group = 0; group < capacity->group_count; group++) {
        lks_pages_init(&pools->groups[group], lks_pool_pages(capacity, group));
    }
}

void lks_pools_free(lks_pools *pools) {
    for (int group = 0; group < pools->capacity->group_count; group++) {
        lks_pages_free(&pools->groups[group]);
    }
    lks_states_free(&pools->states);
    free(pools->names.items);
}

int lks_pools_unused(const lks_pools *pools) {
    const lks_capacity *capacity = pools->capacity;
    int64_t pages = lks_pool_pages(capacity, 0) - 1;
    int64_t unused = pages;
    for (int group = 0; group < capacity->group_count; group++) {
        unused = lks_min(unused, pages * pools->groups[group].unused /
                                     (lks_pool_pages(capacity, group) - 1));
    }
    return (int)unused;
}

/* Starts an empty holding at the first page that the token at `position` reads. */
static void skip_unseen(lks_holding *holding, lks_cache_group group, int position) {
    holding->first = lks_first_page_seen(group, position);
    while ((int)holding->pages.count < holding->first) {
        LKS_PUSH(&holding->pages, LKS_DUMMY_PAGE);
    }
}

static void share(lks_pages *pool, lks_holding *holding, int page) {
    lks_pages_share(pool, page);
    LKS_PUSH(&holding->pages, page);
}

/* Returns the pages in the longest hit, and leaves their names in `names`. A page that is missing
 * ends the search only if every longer hit would read it. */
static int find_longest_hit(lks_pools *pools, lks_sequence *sequence, int limit) {
    const lks_capacity *capacity = pools->capacity;
    int found_from[LKS_MAX_CACHE_GROUPS] = {0}; /* no page from there on is missing */
    int longest = 0;
    lks_prefix name = {0};
    pools->names.count = 0;
    for (int pages = 1; pages <= limit; pages++) {
        name = lks_sequence_extend_prefix(sequence, name, pages - 1);
        LKS_PUSH(&pools->names, name);
        bool hit = true;
        for (int group = 0; group < capacity->group_count; group++) {
            if (lks_prefix_cache_find(pools->groups[group].prefixes, name) == LKS_DUMMY_PAGE) {
                found_from[group] = pages;
            }
            lks_cache_group kind = capacity->groups[group];
            if (found_from[group] > lks_first_page_seen(kind, limit * LKS_PAGE_TOKENS)) {
                return longest;
            }
            hit = hit && found_from[group] <= lks_first_page_seen(kind, pages * LKS_PAGE_TOKENS);
        }
        sequence->branch_page = hit ? pages : sequence->branch_page;
        hit = hit && (!capacity->states || lks_states_find(&pools->states, name));
        longest = hit ? pages : longest;
    }
    return longest;
}

void lks_pools_take_hits(lks_pools *pools, lks_sequence *sequence) {
    int limit = pools->prefix_caching ? lks_sequence_first_row(sequence) / LKS_PAGE_TOKENS : 0;
    int pages = find_longest_hit(pools, sequence, limit);
    if (pages == 0) {
        return;
    }
    sequence->computed = pages * LKS_PAGE_TOKENS;
    sequence->shared_pages = pages;
    sequence->named_pages = pages;
    sequence->prefix = pools->names.items[pages - 1];
    lks_states_take_hit(&pools->states, sequence);
    for (int group = 0; group < pools->capacity->group_count; group++) {
        lks_pages *pool = &pools->groups[group];
        lks_holding *holding = &sequence->holdings[group];
        skip_unseen(holding, pools->capacity->groups[group], sequence->computed);
        for (int index = holding->first; index < pages; index++) {
            share(pool, holding, lks_prefix_cache_find(pool->prefixes, pools->names.items[index]));
        }
    }
}

void lks_pools_resume(lks_pools *pools, lks_sequence *sequence) {
    sequence->computed = sequence->swapped_tokens;
    int full = pools->prefix_caching ? sequence->computed / LKS_PAGE_TOKENS : 0;
    lks_prefix name = {0};
    pools->names.count = 0;
    for (int index = 0; index < full; index++) {
        name = lks_sequence_extend_prefix(sequence, name, index);
        LKS_PUSH(&pools->names, name);
    }
    sequence->shared_pages = full;
    for (int group = 0; group < pools->capacity->group_count; group++) {
        lks_pages *pool = &pools->groups[group];
        lks_holding *holding = &sequence->holdings[group];
        skip_unseen(holding, pools->capacity->groups[group], sequence->computed);
        for (holding->found = holding->first; holding->found < full; holding->found++) {
            int page = lks_prefix_cache_find(pool->prefixes, pools->names.items[holding->found]);
            if (page == LKS_DUMMY_PAGE) {
                break;
            }
            share(pool, holding, page);
        }
        sequence->shared_pages = (int)lks_min(sequence->shared_pages, holding->found);
    }
}

void lks_pools_inherit(lks_pools *pools, lks_sequence *sequence, const lks_sequence *parent) {
    sequence->computed = parent->computed;
    sequence->shared_pages = parent->computed / LKS_PAGE_TOKENS;
    sequence->named_pages = parent->named_pages;
    sequence->prefix = parent->prefix;
    for (int group = 0; group < pools->capacity->group_count; group++) {
        lks_holding *holding = &sequence->holdings[group];
        skip_unseen(holding, pools->capacity->groups[group], sequence->computed);
        for (int index = holding->first; index < sequence->shared_pages; index++) {
            share(&pools->groups[group], holding, parent->holdings[group].pages.items[index]);
        }
    }
}

int lks_pools_pages_to_seat(const lks_pools *pools, const lks_sequence *sequence, int group) {
    int64_t first = sequence->holdings[group].first;
    return (int)lks_min(lks_pages_for(lks_sequence_length(sequence)),
                        first + lks_most_pages_seen(pools->capacity->groups[group]));
}

void lks_pools_seat(lks_pools *pools, lks_sequence *sequence) {
    for (int group = 0; group < pools->capacity->group_count; group++) {
        lks_tokens *pages = &sequence->holdings[group].pages;
        while ((int)pages->count < lks_pools_pages_to_seat(pools, sequence, group)) {
            LKS_PUSH(pages, lks_pages_take(&pools->groups[group]));
        }
    }
    if (pools->capacity->states) {
        lks_states_seat(&pools->states, sequence);
    }
}

/* One at a time, so that those nearest the window, which a hit is likeliest to need, last longest.
 */
void lks_pools_slide(lks_pools *pools, lks_sequence *sequence) {
    for (int group = 0; group < pools->capacity->group_count; group++) {
        lks_holding *holding = &sequence->holdings[group];
        int first = lks_first_page_seen(pools->capacity->groups[group], sequence->computed);
        for (; holding->first < first; holding->first++) {
            lks_pages_release(&pools->groups[group], &holding->pages.items[holding->first], 1);
        }
    }
}

int64_t lks_pools_reach(const lks_pools *pools, const lks_sequence *sequence) {
    int64_t pages = INT32_MAX;
    for (int group = 0; group < pools->capacity->group_count; group++) {
        pages = lks_min(pages, (int64_t)sequence->holdings[group].pages.count +
                                   pools->groups[group].unused);
    }
    return pages * LKS_PAGE_TOKENS;
}

void lks_pools_extend(lks_pools *pools, lks_step *step, lks_sequence *sequence, int end) {
    for (int group = 0; group < pools->capacity->group_count; group++) {
        while ((int)sequence->holdings[group].pages.count < lks_pages_for(end)) {
            lks_step_add_page(step, sequence, group, lks_pages_take(&pools->groups[group]));
        }
    }
}

void lks_pools_name(lks_pools *pools, lks_sequence *sequence) {
    int full = (int)lks_min(sequence->computed, lks_sequence_known(sequence)) / LKS_PAGE_TOKENS;
    while (pools->prefix_caching && sequence->named_pages < full) {
        int index = sequence->named_pages++;
        sequence->prefix = lks_sequence_extend_prefix(sequence, sequence->prefix, index);
        for (int group = 0; group < pools->capacity->group_count; group++) {
            const lks_holding *holding = &sequence->holdings[group];
            if (index >= holding->first) {
                lks_prefix_cache_add(pools->groups[group].prefixes, sequence->prefix,
                                     holding->pages.items[index]);
            }
        }
    }
}

void lks_pools_release(lks_pools *pools, lks_sequence *sequence) {
    for (int group = 0; group < pools->capacity->group_count; group++) {
        lks_holding *holding = &sequence->holdings[group];
        int held = (int)holding->pages.count - holding->first;
        if (held > 0) {
            lks_pages_release(&pools->groups[group], &holding->pages.items[holding->first], held);
        }
        holding->pages.count = 0;
        holding->first = 0;
    }
    lks_states_release(&pools->states, sequence);
    sequence->computed = 0;
    sequence->branch_page = 0;
    sequence->shared_pages = 0;
    sequence->named_pages = 0;
    sequence->prefix = (lks_prefix){0};
}
