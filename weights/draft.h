/* A large file that is being written beside its final name, as PATH.OWNER.PID.tmp.
 *
 * While a draft is open, a signal that would end the process waits until the draft is removed. One
 * that was killed outright is removed by the next draft for the same path. */
#pragma once

#include <signal.h>

#include "base/error.h"

typedef struct {
    const char *path; /* borrowed */
    char *temporary;
    int descriptor; /* open for reading and writing */
    sigset_t held, old_mask;
} lks_draft;

bool lks_draft_begin(const char *path, lks_draft *draft, lks_error *error);

/* Fails once such a signal has come. Call it often. */
bool lks_draft_proceed(const lks_draft *draft, lks_error *error);

/* If `ok`, makes the draft durable under its final name. Otherwise, or if that fails, removes it.
 */
bool lks_draft_end(lks_draft *draft, bool ok, lks_error *error);

/* Removes the abandoned drafts of `path`, and returns whether another is being written now. */
bool lks_draft_sweep(const char *path);
