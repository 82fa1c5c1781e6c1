#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"

static void *require(void *memory) {
    if (!memory) {
        lks_log("error: out of host memory");
        _exit(1);
    }
    return memory;
}

void *lks_allocate(size_t count, size_t element_bytes) {
    return require(calloc(count ? count : 1, element_bytes));
}

void *lks_reallocate(void *memory, size_t count, size_t element_bytes) {
    return require(reallocarray(memory, count ? count : 1, element_bytes));
}

void *lks_duplicate(const void *memory, size_t bytes) {
    char *copy = require(malloc(bytes + 1));
    if (bytes) {
        memcpy(copy, memory, bytes);
    }
    copy[bytes] = '\0';
    return copy;
}

char *lks_format(const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return require(length < 0 ? NULL : text);
}
