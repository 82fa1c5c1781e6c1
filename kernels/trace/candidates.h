/* The solutions of a trace set that has been through `flashinfer-bench run`. */
#pragma once

#include "base/array.h"
#include "kernels/trace/ffi.h"

/* One solution at one shape. */
typedef struct {
    const char *name, *definition_name;
    const json_t *solution, *definition_json;
    int tokens;         /* 0 if the definition's shapes are more than that */
    const char *status; /* of its last trace */
    double latency;     /* likewise */

    /* What becomes of it. */
    lks_ffi_function *function;
    lks_definition definition;
    lks_operands operands;
    bool applied;
    lks_error reason; /* if not */
    double seconds, built_in_seconds;
    int64_t calls; /* queued by the job, or captured in its graphs */
} lks_candidate;

typedef struct {
    char *folder;
    json_t *definitions, *solutions; /* by name */
    json_t *statuses;                /* which the candidates point to */
    /* By definition and tokens, and then fastest first. lockstep's own baselines are left out. */
    LKS_ARRAY(lks_candidate) all;
} lks_candidates;

/* Runs none of the folder's code. Free the result even after a failure. */
bool lks_candidates_read(const char *folder, lks_candidates *candidates, lks_error *error);
void lks_candidates_free(lks_candidates *candidates);

/* Whether it passed, and is of a kind that this device can call. */
bool lks_candidate_suits(const lks_candidate *candidate, lks_device_kind device, lks_error *reason);

/* Binds it to our definition of that name and opens its library, which runs that library's code. */
bool lks_candidate_load(const lks_candidates *candidates, lks_candidate *candidate,
                        const lks_definition *definition, lks_error *reason);
