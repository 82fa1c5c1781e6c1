/* A planned step as rank 0 remembers it, and the writing of its plan. A zeroed step is ready. */
#pragma once

#include "rank/schedule/plan.h"
#include "rank/schedule/sequence.h"

typedef struct {
    lks_plan plan;
    LKS_ARRAY(lks_sequence *) askers; /* of each row; each is a holder of its request */
    LKS_ARRAY(uint16_t) tally;        /* by token, for writing a history; all zero in between */
} lks_step;

/* Lets go of the rows' requests and empties the plan. */
void lks_step_clear(lks_step *step);
void lks_step_free(lks_step *step);

/* Tells the ranks of a sequence that has just been given its slot and pages. */
void lks_step_seat(lks_step *step, const lks_sequence *sequence);

/* Gives a seated sequence one more page in a group. */
void lks_step_add_page(lks_step *step, lks_sequence *sequence, int group, int page);

/* Computes the sequence's next `tokens` positions, and scores those that are due. */
void lks_step_compute(lks_step *step, lks_sequence *sequence, int tokens);

/* Draws the sequence's next token from the logits of the last position added to the step. */
void lks_step_draw(lks_step *step, lks_sequence *sequence);
