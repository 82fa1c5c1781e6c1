/* A job's result lines: appended to OUT.partial as they complete, and copied to OUT in input order
 * when all are there. A stream gets each line once those before it have gone.
 *
 * At no moment does killing the process lose an answer that was added or kept. */
#pragma once

#include "launcher/batch/result_line.h"

typedef struct lks_results lks_results;

typedef struct {
    const char *path;           /* OUT, or "-" */
    uint64_t model;             /* as in lks_stamp */
    bool overwrite;             /* whatever is there */
    bool resume;                /* keep the answers of earlier runs */
    const char *const *sources; /* files that the job reads, and so must not write */
    size_t source_count;
} lks_results_options;

/* Claims the output and reads what is there, but changes nothing. */
lks_results *lks_results_open(const lks_results_options *options, lks_error *error);

/* Leaves OUT.partial if the job is unfinished and has any line. */
void lks_results_close(lks_results *results);

/* When the job first started: now, unless it is resumed. */
int64_t lks_results_clock(const lks_results *results);

/* How many answers earlier runs left. */
int64_t lks_results_earlier(const lks_results *results);

/* NULL for a stream. */
const char *lks_results_manifest_path(const lks_results *results);

/* Call once, when nothing can refuse the job any more. It leaves OUT.partial with the earlier
 * answers and nothing else. */
bool lks_results_begin(lks_results *results, lks_error *error);

/* If an earlier run answered `request`, makes that line the one for `index`, and is true. One
 * thread may call this while another adds and flushes. */
bool lks_results_reuse(lks_results *results, int64_t index, lks_digest request, bool *cut_off);

/* `line` ends with its newline. It survives the process at once, and the machine after a flush. The
 * first one removes an earlier OUT, which is then out of date. */
bool lks_results_add(lks_results *results, int64_t index, const lks_buffer *line, lks_error *error);

bool lks_results_flush(lks_results *results, lks_error *error);

/* Ends a job whose requests all have their lines: OUT appears. */
bool lks_results_finish(lks_results *results, lks_error *error);

/* Ends any other job. A stream gets the lines that were waiting for a missing one. */
bool lks_results_suspend(lks_results *results, lks_error *error);
