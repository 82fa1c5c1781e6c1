/* The work that compiling one constraint has done, and its first failure. After a failure every
 * builder still returns something that is safe to use and to free, so callers check once, at the
 * end. Work is counted, not timed, so that a constraint passes on every machine or on none. */
#pragma once

#include <stdint.h>

#include "base/error.h"

enum {
    LKS_MOST_COMPILE_STEPS = 4000000
};

typedef struct {
    int64_t steps;
    const char *code; /* of the refusal; NULL while all is well */
    lks_error error;
} lks_effort;

/* Records the failure, unless there is an earlier one, and is false. */
#define LKS_GIVE_UP(effort, why, ...)                                                              \
    (!(effort)->code && ((effort)->code = (why), LKS_FAIL(&(effort)->error, __VA_ARGS__)))

/* Whether the work may go on. */
static inline bool lks_spend(lks_effort *effort, int64_t steps) {
    effort->steps += steps;
    return effort->steps <= LKS_MOST_COMPILE_STEPS
               ? !effort->code
               : LKS_GIVE_UP(effort, "limit_exceeded",
                             "compiling it takes more than the limit of %d million steps; use "
                             "fewer alternatives, or shorter lengths with patterns",
                             LKS_MOST_COMPILE_STEPS / 1000000);
}
