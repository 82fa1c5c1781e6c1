/* Times allreduce + residual + RMSNorm on one path, and checks what each timed run computed. */
#pragma once

#include "collectives/group.h"
#include "launcher/bench/bench.h"

typedef struct lks_allreduce_trial lks_allreduce_trial;

typedef struct {
    const lks_bench *bench;
    const lks_placement *placement;
    lks_allreduce_path path;
    lks_quantisation quantisation;
    int hidden, max_tokens;
} lks_allreduce_trial_setup;

/* All calls are collective. NULL if the path cannot be had. */
lks_allreduce_trial *lks_allreduce_trial_open(const lks_allreduce_trial_setup *setup,
                                              lks_error *error);
void lks_allreduce_trial_close(lks_allreduce_trial *trial);

typedef struct {
    double seconds; /* of one call: the median of repeats, on the slowest rank */
    int64_t wrong;  /* values, among those checked on all ranks */
} lks_allreduce_timing;

/* A fault aborts the job. */
lks_allreduce_timing lks_allreduce_trial_run(lks_allreduce_trial *trial, int tokens, bool fused);
