/* Host memory in which preempted sequences keep their pages and state.
 *
 * A sequence takes one run of bytes: each group's pages from the first that its next token reads,
 * and then its state. Sizes are those of the rank that needs most, so offsets suit every rank. */
#pragma once

#include "rank/schedule/pools.h"

typedef struct {
    int64_t offset, bytes;
} lks_extent;

/* A zeroed one is empty. */
typedef struct {
    LKS_ARRAY(lks_extent) taken; /* by offset */
} lks_swap;

void lks_swap_free(lks_swap *swap);

/* Has the step save a running sequence, if there is room and that is cheaper than computing it
 * again. Its pages can then be released. */
bool lks_swap_out(lks_swap *swap, const lks_capacity *capacity, lks_step *step,
                  lks_sequence *sequence);

/* Has the step restore one that lks_pools_resume has started and that has been seated since. */
void lks_swap_in(lks_swap *swap, const lks_capacity *capacity, lks_step *step,
                 lks_sequence *sequence);

/* Frees what a sequence has there, if anything. */
void lks_swap_forget(lks_swap *swap, lks_sequence *sequence);
