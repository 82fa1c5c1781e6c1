/* The recurrent states of a replica: one for each running sequence, and snapshots in all the rest.
 *
 * A state sums up a whole prefix and cannot be wound back, so a prefix hit needs a snapshot from
 * exactly its end. Snapshots lie at the ends of pages, have those pages' names, and are never
 * written again. They cost no copy: a chunk is cut into spans, of which one ends in the snapshot
 * and the next starts from it, as may other prompts of the same step.
 *
 * States are the pages of a pool of their own. Its dummy page stands for none. */
#pragma once

#include "rank/schedule/demand.h"
#include "rank/schedule/pages.h"
#include "rank/schedule/step.h"

typedef struct {
    lks_pages pool;
    const lks_demand *demand;
    /* Of the plan being made. */
    lks_tokens pinned; /* the snapshots that it reads or writes */
    uint8_t *ready;    /* by state: the first wave that may read it */
    bool too_deep;     /* a snapshot is written in the last wave, so nobody more can start */
} lks_states;

/* The demand must outlive them. */
void lks_states_init(lks_states *states, int count, const lks_demand *demand);
void lks_states_free(lks_states *states);

/* Lets go of the snapshots that the last plan used. */
void lks_states_start_plan(lks_states *states);

/* The snapshot with that name, or none. */
int lks_states_find(const lks_states *states, lks_prefix name);

/* Has a waiting sequence start from the snapshot of its prefix, if there is one. */
void lks_states_take_hit(lks_states *states, lks_sequence *sequence);

/* Gives a sequence its own state. One must be unused. */
void lks_states_seat(lks_states *states, lks_sequence *sequence);
void lks_states_release(lks_states *states, lks_sequence *sequence);

/* As ranks number them, who keep no dummy state. */
static inline int lks_state_of_page(int page) {
    return page - 1;
}

/* The state that follows the positions that a sequence has computed, of which there are some. */
static inline int lks_current_state(const lks_sequence *sequence) {
    return sequence->snapshot ? sequence->snapshot : sequence->state;
}

/* Plans the spans of the chunk that the step gets next: the sequence's positions up to `end`.
 * Returns where the chunk must end, which is sooner if the waves run out. Snapshots that nobody
 * waits for leave `reserved` states unused. */
int lks_states_plan(lks_states *states, lks_step *step, lks_sequence *sequence, int end,
                    int reserved);
