/* Decides what one replica computes in each step: a token for every running sequence, and then as
 * much of the waiting prompts, oldest first, as the step and the cache can take.
 *
 * A step may be planned while the one before it is still in flight, but no further ahead. Steps run
 * in the order of their planning, so a page or a slot that is given up between two plans is free in
 * the second, whatever the device is doing with it now. */
#pragma once

#include "rank/schedule/ledger.h"
#include "rank/schedule/pools.h"

typedef struct lks_scheduler lks_scheduler;

typedef struct {
    int waiting, running; /* sequences */
    int free_pages;       /* as lks_pools_unused */
    int64_t load;         /* the sum over its unfinished sequences */
} lks_scheduler_counts;

/* The ledger must outlive it. */
lks_scheduler *lks_scheduler_create(const lks_capacity *capacity, bool prefix_caching,
                                    lks_ledger *ledger);
void lks_scheduler_destroy(lks_scheduler *scheduler);

lks_scheduler_counts lks_scheduler_count(const lks_scheduler *scheduler);
const lks_pools *lks_scheduler_pools(const lks_scheduler *scheduler);

/* Queues a sequence. A request's choices must come together and in order, to share their prompt. */
void lks_scheduler_add(lks_scheduler *scheduler, lks_sequence *sequence);

/* Starts the plan of an empty step with the running sequences. If their pages run out, the newest
 * are preempted: they go back to the head of the queue, to be swapped in or computed again. */
void lks_scheduler_continue(lks_scheduler *scheduler, lks_step *step);

/* Adds waiting sequences to that plan. Returns true if they ran out while there was room for more,
 * and may then be called again. A plan with any chunk in it must be run. */
bool lks_scheduler_admit(lks_scheduler *scheduler, lks_step *step);

/* Takes the samples of the oldest step in flight, posts what follows, and empties the step. */
void lks_scheduler_advance(lks_scheduler *scheduler, lks_step *step, const lks_sample *samples);

/* Ends an unfinished sequence, as lks_ledger_finish does. Its rows in flight will be dropped. Not
 * for use while a plan is being made. */
void lks_scheduler_finish(lks_scheduler *scheduler, lks_sequence *sequence, lks_finish finish);
