#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Ends a message that overflowed with an ellipsis, leaving no half of a UTF-8 character. */
static void mark_as_cut(lks_error *error) {
    size_t end = sizeof error->message - sizeof "...";
    while (end > 0 && (error->message[end] & 0xC0) == 0x80) {
        end--;
    }
    memcpy(error->message + end, "...", sizeof "...");
}

void lks_error_set(lks_error *error, const char *format, ...) {
    lks_error result; /* the arguments may point into `error` */
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(result.message, sizeof result.message, format, arguments);
    va_end(arguments);
    if (length >= (int)sizeof result.message) {
        mark_as_cut(&result);
    }
    *error = result;
}

void lks_error_prefix(lks_error *error, const char *format, ...) {
    char context[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    lks_error_set(error, "%s: %s", context, error->message);
}
