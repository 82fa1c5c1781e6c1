/* Times what a device does in its steps, by its own clock. While a device has a profile its ops
 * are timed, through a table that wraps the one it had; other work says LKS_SPAN. Work outside a
 * step is not timed. Without a profile, every call here but the first does nothing. */
#pragma once

#include "base/array.h"
#include "kernels/device.h"

typedef enum {
    LKS_SPAN_STEP,
    LKS_SPAN_OP,
    LKS_SPAN_COLLECTIVE, /* with the wait for the other ranks, and any op that is fused in */
    LKS_SPAN_GRAPH,      /* what it replays is not seen */
} lks_span_kind;

typedef struct {
    const char *name; /* a string literal */
    lks_span_kind kind;
    int tokens, rows;  /* of a step */
    double start, end; /* seconds since the profile began */
} lks_span;

typedef struct {
    const char *name;
    lks_span_kind kind;
    int64_t calls;
    double seconds;
} lks_span_total;

typedef struct {
    /* In the order of their starts. A long job has the parts of its first steps only. */
    LKS_ARRAY(lks_span) spans;
    int64_t left_out;
    /* Of all steps, and of their direct parts, by name. */
    LKS_ARRAY(lks_span_total) totals;
} lks_profile_results;

/* The queue must be idle, for both. Wrappers of the op table end in the reverse of their order. */
void lks_profile_start(lks_device *device);
void lks_profile_stop(lks_device *device);

/* Of the collected steps. NULL without a profile. */
const lks_profile_results *lks_profile_results_of(const lks_device *device);

void lks_profile_begin_step(lks_device *device, int tokens, int rows);
void lks_profile_end_step(lks_device *device);

/* Once the oldest step that has not been collected has run. */
void lks_profile_collect_step(lks_device *device);

/* Times what is queued from here to the end of the block. */
#define LKS_SPAN(device, kind, name)                                                               \
    __attribute__((cleanup(lks_span_end), unused)) lks_profile *const open_span =                  \
        lks_span_begin((device)->profile, (kind), (name))

/* For that macro. */
lks_profile *lks_span_begin(lks_profile *profile, lks_span_kind kind, const char *name);
void lks_span_end(lks_profile *const *profile);
