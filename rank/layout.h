/* How a job's ranks are arranged: `dp` replicas of `tp` neighbouring ranks each. */
#pragma once

#include "base/error.h"
#include "rank/models/architecture.h"
#include "rank/settings.h"

typedef struct {
    int tp, dp;
    int ep; /* groups that the job's one copy of the experts is dealt to; 0 if replicas have their
               own */
    bool in_tree; /* sums that ranks divide are those of kernels/tree.h, for --deterministic */
    lks_tower_split tower_split;
} lks_layout;

/* Replicas that share experts must take every step together. */
static inline bool lks_layout_in_step(lks_layout layout) {
    return layout.ep > 0 && layout.dp > 1;
}

/* Completes the user's choice for `ranks` ranks, or says why it does not fit them. `default_tp` is
 * taken when the user chose nothing. */
bool lks_layout_choose(const lks_settings *settings, int ranks, int default_tp, lks_layout *layout,
                       lks_error *error);

/* Refuses expert parallelism for a model without experts. */
bool lks_layout_suits(const lks_settings *settings, const lks_architecture *architecture,
                      lks_error *error);
