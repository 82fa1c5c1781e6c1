/* Host allocation that cannot return NULL: sizes are checked against stated limits first, so
 * running out of memory is a fault and ends the process. Release with free(). */
#pragma once

#include <stddef.h>
#include <stdlib.h>

#include "base/error.h"

#define LKS_NEVER_NULL __attribute__((returns_nonnull, warn_unused_result))

/* `count` zeroed elements. */
LKS_NEVER_NULL void *lks_allocate(size_t count, size_t element_bytes);

/* As realloc; added elements are not zeroed. */
LKS_NEVER_NULL void *lks_reallocate(void *memory, size_t count, size_t element_bytes);

/* A copy of `bytes` bytes with a zero byte after them, so it also copies strings. */
LKS_NEVER_NULL void *lks_duplicate(const void *memory, size_t bytes);

/* A new formatted string. */
LKS_NEVER_NULL LKS_PRINTF(1) char *lks_format(const char *format, ...);

#define LKS_NEW(type, count) ((type *)lks_allocate((count), sizeof(type)))
