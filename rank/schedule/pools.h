/* The pages and states that sequences hold, in every group of a replica's cache.
 *
 * Where a group has no window, a sequence has pages for all its tokens from the time it is seated.
 * Where it has one, the sequence takes pages as its chunks are planned, and gives back those that
 * the window has passed. */
#pragma once

#include "rank/schedule/states.h"

typedef struct {
    const lks_capacity *capacity;
    bool prefix_caching;
    lks_pages groups[LKS_MAX_CACHE_GROUPS];
    lks_states states;
    LKS_ARRAY(lks_prefix) names; /* of the pages of the sequence being looked up */
} lks_pools;

/* The capacity and the demand must outlive them. */
void lks_pools_init(lks_pools *pools, const lks_capacity *capacity, bool prefix_caching,
                    const lks_demand *demand);
void lks_pools_free(lks_pools *pools);

/* The unused share of the fullest pool, in pages of the first. */
int lks_pools_unused(const lks_pools *pools);

/* ---- A waiting sequence ---- */

/* Starts one that has no pages after its longest prefix for which every group still has the pages
 * that the next token reads, and of which there is a snapshot if the model needs one. */
void lks_pools_take_hits(lks_pools *pools, lks_sequence *sequence);

/* Starts one that has no pages where it was swapped out, on its first pages that are still cached.
 */
void lks_pools_resume(lks_pools *pools, lks_sequence *sequence);

/* Starts one that has no pages where `parent` is now, on the parent's full pages. */
void lks_pools_inherit(lks_pools *pools, lks_sequence *sequence, const lks_sequence *parent);

/* How far its pages in a group must go, counted from position 0, when it is seated. */
int lks_pools_pages_to_seat(const lks_pools *pools, const lks_sequence *sequence, int group);

/* Gives it those that it lacks, and a state, which the pools must have. */
void lks_pools_seat(lks_pools *pools, lks_sequence *sequence);

/* ---- A running sequence ---- */

/* Gives back the pages that its next token does not read. Only before its chunk is planned, since
 * others may write to them in this step. */
void lks_pools_slide(lks_pools *pools, lks_sequence *sequence);

/* How many positions it would have pages for, if it took all the unused ones. */
int64_t lks_pools_reach(const lks_pools *pools, const lks_sequence *sequence);

/* Gives it pages for the positions before `end`, which is within its reach. */
void lks_pools_extend(lks_pools *pools, lks_step *step, lks_sequence *sequence, int end);

/* Names each full page whose tokens are known and planned: whoever finds it runs no earlier. */
void lks_pools_name(lks_pools *pools, lks_sequence *sequence);

/* ---- Either ---- */

/* Takes all its pages and states away, so that it has nothing computed. */
void lks_pools_release(lks_pools *pools, lks_sequence *sequence);
