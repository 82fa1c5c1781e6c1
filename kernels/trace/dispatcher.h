/* Runs solutions in place of a device's ops, through a table that wraps the one it had. A fused op
 * is run as its parts where one of them has a solution. */
#pragma once

#include "kernels/trace/candidates.h"

/* A call of an op that can be replaced. */
typedef struct {
    lks_definition definition; /* its form says which op */
    union {
        lks_add_norm_args norm;
        lks_linear_args linear; /* for a product or a gate */
        lks_experts_args experts;
    };
} lks_op_call;

/* The queue must be idle, for both. Wrappers of the op table end in the reverse of their order. */
void lks_dispatcher_start(lks_device *device);
void lks_dispatcher_stop(lks_device *device); /* does nothing without a dispatcher */

/* The first call of a definition since the start, in a way that a solution could serve; or NULL. */
const lks_op_call *lks_dispatcher_seen(const lks_device *device, const char *definition);

/* From now on the loaded candidate, which must outlive the dispatcher, serves its shape. */
void lks_dispatcher_apply(lks_device *device, lks_candidate *candidate);

/* Queues the call with this candidate alone, or with none if it is NULL. Returns false, with the
 * candidate's reason, if that failed. */
bool lks_dispatcher_run(lks_device *device, const lks_op_call *call, lks_candidate *candidate);
