/* A result line, in OpenAI's batch format. Its `id` is opaque to users, and holds all that resuming
 * needs to know of the line:
 *
 *   batch_req_v1_<model: 16 hex digits>_<clock: hex seconds>_<request: 32 hex digits>
 *
 * So a line and its bookkeeping reach the disk in one write, and results can be moved, filtered or
 * joined with no other file to keep in step. */
#pragma once

#include "launcher/api/call.h"
#include "launcher/batch/digest_set.h"

typedef struct {
    uint64_t model;     /* sums up the weights, the tokenizer and the chat template */
    int64_t clock;      /* when the job first started, in seconds since 1970 */
    lks_digest request; /* sums up the custom_id and what was asked */
} lks_stamp;

/* Appends the line and its newline. `input_line` is reported if the reply is an error. */
void lks_result_line_write(lks_buffer *line, const lks_stamp *stamp, const lks_buffer *custom_id,
                           int64_t input_line, const lks_reply *reply);

typedef enum {
    LKS_LINE_ANSWER,
    LKS_LINE_ERROR,
    LKS_LINE_OTHER_VERSION, /* lockstep's, in a format that this version does not know */
    LKS_LINE_FOREIGN,       /* a JSON object that lockstep did not write */
    LKS_LINE_DAMAGED,       /* not a JSON object */
} lks_line_kind;

typedef struct {
    lks_line_kind kind;
    lks_stamp stamp; /* of an answer or an error */
    bool cut_off;    /* at max_tokens */
} lks_result_line;

lks_result_line lks_result_line_read(const char *text, size_t length);
