/* The lines of a results file that are not blank, one at a time. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "base/error.h"

typedef struct {
    const char *text; /* without the white space around it; valid until the next line */
    size_t length;
    int64_t offset; /* of `text` in the file */
    int64_t number; /* from 1 */

    const char *path;
    FILE *file;
    char *storage;
    size_t capacity;
    int64_t bytes_read;
    int failure; /* an errno */
} lks_lines;

/* `path` is borrowed. A file that does not open has no lines, and closing says why. */
lks_lines lks_lines_open(const char *path);

bool lks_lines_next(lks_lines *lines);

/* False if the lines ended because the file could not be read. */
bool lks_lines_close(lks_lines *lines, lks_error *error);
