/* Growable bytes, for building text. A zeroed buffer is empty and ready. Once anything has been
 * appended, `data` is followed by a zero byte that `length` does not count. */
#pragma once

#include <stddef.h>

#include "base/error.h"

typedef struct {
    char *data;
    size_t length, capacity;
} lks_buffer;

void lks_buffer_append(lks_buffer *buffer, const void *bytes, size_t length);
void lks_buffer_append_string(lks_buffer *buffer, const char *string);
LKS_PRINTF(2) void lks_buffer_format(lks_buffer *buffer, const char *format, ...);

/* Keeps the first `length` bytes, and the memory. */
void lks_buffer_truncate(lks_buffer *buffer, size_t length);

/* Releases the memory and leaves the buffer empty. */
void lks_buffer_free(lks_buffer *buffer);
