/* One delta-rule layer without its projections, on dummy values, timed and checked. */
#pragma once

#include "launcher/bench/timing.h"

/* One token is a decode step, which goes on from a state; more are a prompt from its start. */
typedef struct {
    lks_delta_shape shape;
    int sequences, tokens; /* of each */
} lks_delta_trial;

typedef struct {
    lks_summary seconds;
    int wrong; /* of the first tokens, those whose output is not the CPU's */
} lks_delta_timing;

bool lks_delta_trial_run(lks_device *device, lks_delta_trial trial, lks_delta_timing *timing,
                         lks_error *error);
