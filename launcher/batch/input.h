/* The requests of a batch file, one at a time, each with an id of its own. It remembers about 40
 * bytes for each, to find an id that comes twice. */
#pragma once

#include "launcher/batch/digest_set.h"
#include "launcher/batch/envelope.h"
#include "launcher/options.h"

typedef struct lks_input lks_input;

typedef struct {
    lks_envelope envelope; /* its custom_id is always set */
    int64_t index;         /* among the shard's requests, from 0 */
    int64_t line;
    size_t bytes;
} lks_entry;

/* It borrows from the entry. */
lks_call lks_entry_call(const lks_entry *entry);

void lks_entry_free(lks_entry *entry);

/* Which of `shards` takes the request at `position` in the file, from 1. They take turns, so that
 * each gets a like share of a file that is sorted by length. */
static inline int lks_shard_taking(int64_t position, int shards) {
    return (int)(position % shards);
}

/* "-" is standard input. `path` must outlive the input. Only `shard`'s requests come out. */
lks_input *lks_input_open(const char *path, lks_batch_part shard, lks_error *error);
void lks_input_close(lks_input *input);

/* A request that is bad comes out too, with its refusal. A file without any fails. */
lks_read_status lks_input_next(lks_input *input, lks_entry *entry, lks_error *error);

/* From any thread: makes reading fail soon. */
void lks_input_interrupt(lks_input *input);

/* Of all the records so far, those of other shards too. */
lks_digest lks_input_digest(const lks_input *input);

/* Counts the shard's requests without parsing them, and so finds a file that cannot be read to its
 * end. The count is -1 for a pipe, which can be read only once. */
bool lks_input_count(const char *path, lks_batch_part shard, int64_t *count, lks_error *error);
