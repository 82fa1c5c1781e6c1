/* How fast a layout could answer a long job of equal requests, if each step took only its floor
 * (launcher/bench/floor.h) and the time for its collectives' bytes to cross the card's links. */
#pragma once

#include "launcher/plan/cards.h"

typedef struct {
    int input_len, output_len;
} lks_request_lengths;

typedef struct {
    double sequences;         /* that run at once, in all replicas */
    double tokens_per_second; /* of output, in all replicas */
} lks_estimate;

/* Both are NaN if such a request is longer than the plan allows. */
lks_estimate lks_estimate_speed(const lks_architecture *architecture, const lks_card *card,
                                const lks_job_plan *plan, lks_request_lengths lengths);
