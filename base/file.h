/* Reading and writing files without short transfers or half-written results. Messages name the
 * path where the call knows it. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

/* Appends the whole file to `contents`. A file over `limit` bytes is an error. */
bool lks_file_read(const char *path, size_t limit, lks_buffer *contents, lks_error *error);

/* Reads exactly `bytes` at `offset`; the end of the file coming first is an error. */
bool lks_file_read_at(int descriptor, void *target, size_t bytes, int64_t offset, lks_error *error);

/* Writes all of `bytes` at the descriptor's position. */
bool lks_file_write(int descriptor, const void *source, size_t bytes, lks_error *error);

/* Flushes `temporary` to the disk and renames it to `path`, durably. */
bool lks_file_commit(const char *temporary, const char *path, lks_error *error);

/* Replaces `path` with `bytes`, so that a reader sees the old contents or the new. */
bool lks_file_replace(const char *path, const void *source, size_t bytes, lks_error *error);

/* Creates a folder and its missing parents. */
bool lks_file_make_folders(const char *path, lks_error *error);
