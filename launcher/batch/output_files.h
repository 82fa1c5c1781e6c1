/* The files behind `-o OUT`, and this job's claim on them.
 *
 * The claim is a lock on OUT.partial, so it ends with the process however that ends. Standard
 * output, a pipe or a device is a stream: it has no names, and its partial file is a nameless one
 * in $TMPDIR. */
#pragma once

#include <stddef.h>

#include "base/error.h"

typedef struct {
    char *out, *partial, *manifest, *draft; /* NULL for a stream; a draft is renamed when whole */
    int journal;                            /* the partial file, open to read and append */
    int stream;                             /* or -1 */
} lks_output_files;

/* Fails if another job has the claim, or if one of the files is among `sources`, which may hold
 * NULLs and "-". It changes no file that exists. Closing after a failure does nothing. */
bool lks_output_files_open(lks_output_files *files, const char *path, const char *const *sources,
                           size_t source_count, lks_error *error);

/* Starts an empty draft, and returns its descriptor or -1. */
int lks_output_files_draft(const lks_output_files *files, lks_error *error);

/* Makes the draft the partial file, with the claim, and takes over its descriptor. */
bool lks_output_files_adopt(lks_output_files *files, int draft, lks_error *error);

/* Gives up the claim, and removes the draft and the partial file too if it is finished or empty. */
void lks_output_files_close(lks_output_files *files, bool finished);
