/* Messages for the user, on standard error. Each is one write, so ranks do not interleave. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Prints "lockstep: ", the message and a newline. Control characters other than newline are shown
 * as '?', since messages quote users' text. */
LKS_PRINTF(1) void lks_log(const char *format, ...);

/* A number spelled for people. Use it in place: lks_log("%s tokens", lks_count(n).text). */
typedef struct {
    char text[32];
} lks_spelled;

lks_spelled lks_count(int64_t count); /* 9,100 */
lks_spelled lks_bytes(int64_t bytes); /* 14.96 GiB */
