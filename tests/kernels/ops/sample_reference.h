/* kernels/sampling.h in FP64, by sorting. */
#pragma once

#include "kernels/sampling.h"

/* The filters keep every logit from some floor up. FP32 rounding can move that floor a little:
 * whatever is at `sure` or above must survive, and nothing below `possible` may. */
typedef struct {
    double peak, sure, possible;
} survivors;

/* The logits are those after edits and penalties, without NaN, and the temperature is not 0. */
survivors find_survivors(const float *logits, int count, const lks_sampling *sampling);

typedef struct {
    survivors kept;
    int winner;   /* among the sure survivors */
    double score; /* the winner's */
} reference_draw;

/* The logits are those after edits and penalties, without NaN. */
reference_draw draw_by_reference(const float *logits, int count, const lks_sample_row *row);

/* Whether the token is the winner, or can become it through rounding at a floor or in a score. */
bool may_be_drawn(const reference_draw *draw, const float *logits, int count,
                  const lks_sample_row *row, int token);
