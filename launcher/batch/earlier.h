/* The answers that earlier runs left in OUT.partial and OUT, found by what their requests asked.
 * It holds where each lies, in about 60 bytes, and none of their text. */
#pragma once

#include "launcher/batch/result_line.h"

/* A line of a file, without its newline. */
typedef struct {
    int64_t offset, length;
} lks_line_span;

typedef struct {
    lks_line_span span;
    bool in_partial, cut_off;
} lks_earlier_answer;

/* Start from `{.model = ...}`. */
typedef struct {
    uint64_t model;
    int64_t clock; /* of the first line that was read, or 0 */
    lks_digest_set requests;
    LKS_ARRAY(lks_earlier_answer) answers; /* one for each of `requests`, in the order read */
} lks_earlier;

/* Adds the answers in a file, if there is one, and passes over errors and torn lines. It fails on a
 * file that lockstep did not write, or wrote with another model. */
bool lks_earlier_read(lks_earlier *earlier, const char *path, bool is_partial, lks_error *error);

/* Forgets the answers and the clock. */
void lks_earlier_clear(lks_earlier *earlier);
