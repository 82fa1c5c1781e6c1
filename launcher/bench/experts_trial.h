/* One expert layer with dummy weights in its own format, timed from its router to its output, and
 * checked. */
#pragma once

#include "launcher/bench/timing.h"
#include "rank/models/architecture.h"

typedef struct lks_experts_trial lks_experts_trial;

typedef struct {
    lks_device *device;
    lks_feed_forward_description layer;
    int hidden, max_tokens;
} lks_experts_trial_setup;

typedef struct {
    lks_summary seconds; /* of one pass through the layer */
    double touched;      /* the mean number of experts that had a token */
    int64_t wrong;       /* sampled outputs that are not what the CPU's op gives */
} lks_experts_timing;

/* How the experts' input is quantised, as part of the timed layer: not at all on a device that does
 * not multiply FP8. */
lks_quantisation lks_experts_trial_activations(const lks_experts_trial_setup *setup);

lks_experts_trial *lks_experts_trial_open(const lks_experts_trial_setup *setup, lks_error *error);
void lks_experts_trial_close(lks_experts_trial *trial);

/* With `balanced`, the router runs but the experts follow routes that were dealt evenly. */
bool lks_experts_trial_run(lks_experts_trial *trial, int tokens, bool balanced,
                           lks_experts_timing *timing, lks_error *error);
