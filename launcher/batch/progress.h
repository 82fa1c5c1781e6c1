/* Tells the user, on standard error, how far a job is and when it should end. */
#pragma once

#include "launcher/batch/tally.h"
#include "launcher/options.h"

typedef struct {
    lks_progress_style style; /* never LKS_PROGRESS_AUTO */
    double started, due;
    bool line_open;
} lks_progress;

lks_progress lks_progress_start(lks_progress_style style);

/* Reports if that is due. A live line is redrawn four times a second. A log gets whole lines, at
 * gaps that grow from 5 s to 5 min. `generated_tokens` includes those of running requests. */
void lks_progress_update(lks_progress *progress, const lks_tally *tally, int64_t generated_tokens);

/* Erases a live line, so that something else can be printed. */
void lks_progress_clear(lks_progress *progress);

/* Prints the closing lines, in any style. */
void lks_progress_summarise(const lks_progress *progress, const lks_tally *tally);
