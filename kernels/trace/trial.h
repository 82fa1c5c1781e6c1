/* Tries a solution against the op that it would replace: with the model's own weights, random
 * activations and the candidate's tokens, as the job would run it. */
#pragma once

#include "kernels/trace/dispatcher.h"

/* Whether the loaded candidate agrees with the op and, on a device with graphs, does so in one too.
 * If so, sets its times; if not, its reason. It may have left the device broken. */
bool lks_trial_run(lks_device *device, const lks_op_call *seen, lks_candidate *candidate);
