/* One op with dummy weights and inputs, timed alone. A timed run is several passes, each with its
 * own weights or cache, so that a pass finds as little in the caches as a model's layer does. */
#pragma once

#include "launcher/bench/timing.h"
#include "rank/models/architecture.h"

typedef enum {
    LKS_TRIAL_LINEAR,
    LKS_TRIAL_ADD_NORM,
    LKS_TRIAL_ROTATE,
    LKS_TRIAL_PREFILL,
    LKS_TRIAL_DECODE,
    LKS_TRIAL_SAMPLE,
} lks_trial_op;

typedef struct {
    const char *name;
    lks_trial_op op;
    int tokens;          /* of one prompt, or for decoding, one of each sequence */
    int inputs, outputs; /* values of a token */
    /* Of a product. The activations are those that the device takes. */
    lks_tensor_format format;
    lks_gate_kind gate;
    lks_dtype output_dtype;
    /* Of the ops on the cache. */
    lks_attention_description attention;
    lks_dtype cache_dtype;
    int context; /* the tokens of a sequence, the step's included */
} lks_op_case;

/* The seconds of one pass. Its results are not checked: the tests of the ops do that. */
bool lks_time_op(lks_device *device, const lks_op_case *which, lks_summary *seconds,
                 lks_error *error);
