/* Errors as values. A call that can fail returns false or NULL and fills the caller's lks_error
 * with a sentence that names the thing, the cause and, where there is one, the way out. */
#pragma once

#include <stdbool.h>

#define LKS_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

typedef struct {
    char message[1024]; /* cut on a character boundary when it is too long */
} lks_error;

/* Sets the message. */
LKS_PRINTF(2) void lks_error_set(lks_error *error, const char *format, ...);

/* Puts the formatted context and ": " in front of the message that is there. */
LKS_PRINTF(2) void lks_error_prefix(lks_error *error, const char *format, ...);

/* The same as expressions that are false, for `return LKS_FAIL(error, ...)`. */
#define LKS_FAIL(...) (lks_error_set(__VA_ARGS__), false)
#define LKS_FAIL_WITHIN(...) (lks_error_prefix(__VA_ARGS__), false)
