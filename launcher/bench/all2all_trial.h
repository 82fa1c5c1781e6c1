/* Times a dispatch and a combine under uniform routing, with no experts between them, and checks
 * what each timed run delivered in both directions. */
#pragma once

#include "collectives/all2all.h"
#include "launcher/bench/bench.h"

typedef struct lks_all2all_trial lks_all2all_trial;

typedef struct {
    const lks_bench *bench;
    const lks_placement *placement;
    lks_expert_spread spread;
    lks_all2all_size size;
} lks_all2all_trial_setup;

/* All calls are collective. */
lks_all2all_trial *lks_all2all_trial_open(const lks_all2all_trial_setup *setup, lks_error *error);
void lks_all2all_trial_close(lks_all2all_trial *trial);

bool lks_all2all_trial_uses_peers(const lks_all2all_trial *trial);

typedef struct {
    double seconds; /* of the pair: the median of repeats, on the slowest rank */
    double copies;  /* ranks that a token of this one goes to, on average */
    int64_t wrong;  /* values, among those checked on all ranks */
} lks_all2all_timing;

/* Every rank brings `tokens`. A fault aborts the job. */
lks_all2all_timing lks_all2all_trial_run(lks_all2all_trial *trial, int tokens);
