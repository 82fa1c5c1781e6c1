/* The resources of one compilation or render, and its limits.
 *
 * The state owns all the memory that the work takes. So a failure anywhere jumps straight back to
 * the entry point in jinja.c, and no function in this folder has an error path of its own. */
#pragma once

#include <setjmp.h>

#include "launcher/text/jinja/jinja.h"

/* Memory that is released in the reverse order of taking it. A copy is a mark to go back to. */
typedef struct {
    struct lks_jinja_chunk *chunk; /* the newest */
    size_t used;                   /* of that chunk */
    size_t total_bytes;
} lks_jinja_region;

typedef struct {
    lks_jinja_limits limits;
    time_t now;
    lks_jinja_region memory;
    lks_buffer text; /* a stack: the output, and on top of it the strings that are being built */
    int64_t steps;
    int64_t escapes; /* how often a value was stored where it outlives a loop's iteration */
    int depth;
    int line; /* of the source, for messages; 0 if there is none */
    lks_error *error;
    jmp_buf on_failure;
} lks_jinja_state;

_Noreturn LKS_PRINTF(2) void lks_jinja_fail(lks_jinja_state *state, const char *format, ...);

/* `count` zeroed elements. */
__attribute__((returns_nonnull)) void *lks_jinja_allocate(lks_jinja_state *state, size_t count,
                                                          size_t element_bytes);

#define LKS_JINJA_NEW(state, type, count)                                                          \
    ((type *)lks_jinja_allocate((state), (count), sizeof(type)))

/* Frees what was allocated since `mark` was copied from `region`. */
void lks_jinja_release(lks_jinja_region *region, lks_jinja_region mark);

/* Counts work against the limit. */
void lks_jinja_spend(lks_jinja_state *state, size_t steps);
void lks_jinja_spend_bytes(lks_jinja_state *state, size_t bytes);

/* Every recursion goes between these two. Entering costs a step. */
void lks_jinja_enter(lks_jinja_state *state);
void lks_jinja_leave(lks_jinja_state *state);

/* Fails if text of this size is over the limit. */
void lks_jinja_check_text(lks_jinja_state *state, size_t bytes);

/* These append to `state->text`. */
void lks_jinja_write(lks_jinja_state *state, const char *bytes, size_t length);
void lks_jinja_write_string(lks_jinja_state *state, const char *string);
void lks_jinja_write_code_point(lks_jinja_state *state, int32_t code_point);
