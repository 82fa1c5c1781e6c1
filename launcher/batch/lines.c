#include "launcher/batch/lines.h"
#include "base/byte_order_mark.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

lks_lines lks_lines_open(const char *path) {
    FILE *file = fopen(path, "re");
    return (lks_lines){.path = path, .file = file, .failure = file ? 0 : errno};
}

bool lks_lines_next(lks_lines *lines) {
    while (!lines->failure) {
        ssize_t got = getline(&lines->storage, &lines->capacity, lines->file);
        if (got < 0) {
            lines->failure = feof(lines->file) ? 0 : errno;
            return false;
        }
        const char *first = lines->storage;
        const char *end = first + got;
        first += lks_byte_order_mark_bytes(first, (size_t)got);
        while (end > first && isspace((unsigned char)end[-1])) {
            end--;
        }
        lines->text = first;
        lines->length = (size_t)(end - first);
        lines->offset = lines->bytes_read + (first - lines->storage);
        lines->number++;
        lines->bytes_read += got;
        if (lines->length > 0) {
            return true;
        }
    }
    return false;
}

bool lks_lines_close(lks_lines *lines, lks_error *error) {
    if (lines->file) {
        fclose(lines->file);
    }
    free(lines->storage);
    return !lines->failure ||
           LKS_FAIL(error, "cannot read %s: %s", lines->path, strerror(lines->failure));
}
