/* Turns a step plan into the arrays that ops read, laid out in one block so that one copy takes
 * them to the device. Steps of the same padded size get the same layout, as a graph needs. */
#pragma once

#include "rank/models/forward.h"
#include "rank/schedule/plan.h"

enum {
    /* Of each kind, in one block. A plan seldom has more; the rest go ahead in blocks of their own.
     */
    LKS_STAGED_PATCHES = 1 << 16,
};

/* How large a step is run, which is no smaller than its plan. */
typedef struct {
    int tokens, rows;
    int most_tokens; /* as in lks_batch */
    bool fixed_grid; /* pad the decode items and the spans to their limit */
} lks_step_size;

typedef struct {
    const lks_state *state;
    int history_stride;
    char *device; /* where the block will be copied */
    lks_arena host;
} lks_stager;

/* Where something in the host's block will be on the device. */
static inline void *lks_staged_at(const lks_stager *stager, const void *staged) {
    return stager->device + ((const char *)staged - stager->host.base);
}

/* The largest block that steps within `capacity` need. */
size_t lks_staging_bytes(const lks_capacity *capacity, const lks_state *state);

/* Must come first in the block. */
lks_batch lks_stage_batch(lks_stager *stager, const lks_plan *plan, lks_step_size size);

lks_scatter_args lks_stage_page_updates(lks_stager *stager, const lks_slot_update *updates,
                                        int count);
lks_scatter_args lks_stage_history_updates(lks_stager *stager, const lks_slot_update *updates,
                                           int count);
lks_copy_pages_args lks_stage_page_copies(lks_stager *stager, const lks_plan *plan, int group);
