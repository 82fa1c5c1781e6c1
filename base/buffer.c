#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"

/* Lengthens the buffer and returns the start of the new part. */
static char *extend(lks_buffer *buffer, size_t added) {
    buffer->data = lks_array_grow(buffer->data, &buffer->capacity, buffer->length + added + 1, 1);
    char *start = buffer->data + buffer->length;
    buffer->length += added;
    start[added] = '\0';
    return start;
}

void lks_buffer_append(lks_buffer *buffer, const void *bytes, size_t length) {
    char *start = extend(buffer, length);
    if (length) {
        memcpy(start, bytes, length);
    }
}

void lks_buffer_append_string(lks_buffer *buffer, const char *string) {
    lks_buffer_append(buffer, string, strlen(string));
}

void lks_buffer_format(lks_buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    va_start(arguments, format);
    vsnprintf(extend(buffer, length), length + 1, format, arguments);
    va_end(arguments);
}

void lks_buffer_truncate(lks_buffer *buffer, size_t length) {
    if (length < buffer->length) {
        buffer->length = length;
        buffer->data[length] = '\0';
    }
}

void lks_buffer_free(lks_buffer *buffer) {
    free(buffer->data);
    *buffer = (lks_buffer){0};
}
