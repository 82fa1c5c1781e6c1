/* All2All among all ranks of the job: takes tokens to the ranks that hold their experts, and the
 * results back. collectives/peers.h describes the protocol.
 *
 * Calls are queued on the device like ops and can be captured in graphs. Every rank makes the same
 * calls with the same capacity, whether or not it has tokens, and a combine follows each dispatch.
 * With a NULL all2all they only count rows, which serves the dry run. */
#pragma once

#include "collectives/channel.h"
#include "collectives/settings.h"

typedef struct lks_all2all lks_all2all;

typedef struct {
    int ranks, hidden, top_k;
    int capacity; /* the most tokens that any rank brings */
} lks_all2all_size;

typedef struct {
    const lks_world *world;
    const lks_placement *placement;
    const lks_collective_settings *settings;
    const lks_carrier *carrier;    /* NULL for the device's own */
    lks_all2all_size size;         /* of the largest call */
    lks_collective_counts *counts; /* each dispatch adds to it */
} lks_all2all_setup;

/* The device memory that it takes on each rank, the library's own aside. */
size_t lks_all2all_bytes(lks_all2all_size size);

/* Collective over the world; fails on all ranks or none. Peer memory is used only after tokens have
 * come back through it unharmed. */
lks_all2all *lks_all2all_create(const lks_all2all_setup *setup, lks_error *error);
void lks_all2all_destroy(lks_all2all *all2all);

/* Logs which path it takes, and why. */
void lks_all2all_explain(const lks_all2all *all2all);
bool lks_all2all_uses_peers(const lks_all2all *all2all);

/* False once a peer has failed to arrive. NULL is healthy. */
bool lks_all2all_healthy(const lks_all2all *all2all, lks_error *error);

/* The journey of one rank's tokens. */
typedef struct {
    const void *input;              /* [tokens, hidden] */
    lks_scaling scaling;            /* FP8 input travels as it is; of one kind on all ranks */
    const lks_expert_route *routes; /* [tokens, top_k] */
    lks_bf16 *output;               /* [tokens, hidden] */
    void *scratch; /* lks_all2all_scratch_bytes; free for other use between the two calls */
    lks_expert_spread spread;
    int tokens;
    int capacity; /* the same on all ranks: at least 1, and no less than any rank's tokens */
} lks_journey;

size_t lks_all2all_scratch_bytes(lks_all2all_size size);

/* Work for a rank's experts. */
typedef struct {
    const void *values;             /* [count, hidden]; stale in rows with no route to this rank */
    lks_scaling scaling;            /* of the values; a static scale is the journey's own */
    const lks_expert_route *routes; /* [count, top_k] */
    lks_bf16 *results;              /* [count, hidden], for the experts to fill */
    int count;
} lks_routed_rows;

/* Returns `capacity` rows from each rank. */
lks_routed_rows lks_dispatch(lks_all2all *all2all, const lks_journey *journey);

/* Gives each token the sum of its results, in rank order or in the settings' tree; zeros if it
 * went nowhere. */
void lks_combine(lks_all2all *all2all, const lks_journey *journey);
