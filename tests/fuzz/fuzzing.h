/* What the fuzzers share. A broken promise aborts, which libFuzzer reports with its input. */
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static inline void require(bool promise) {
    if (!promise) {
        abort();
    }
}

static inline void require_utf8(const char *text, size_t length) {
    json_t *checked = json_stringn(length ? text : "", length);
    require(checked);
    json_decref(checked);
}

/* A file that lives in memory until its descriptor is closed. */
typedef struct {
    int descriptor;
    char path[32];
} memory_file;

static inline memory_file memory_file_of(const void *bytes, size_t length) {
    memory_file file = {.descriptor = memfd_create("fuzz", 0)};
    require(lks_file_write(file.descriptor, bytes, length, &(lks_error){{0}}));
    snprintf(file.path, sizeof file.path, "/proc/self/fd/%d", file.descriptor);
    return file;
}
