/* --apply: which of a trace set's solutions the ranks run in place of their ops. */
#pragma once

#include "collectives/world.h"
#include "kernels/trace/candidates.h"
#include "rank/settings.h"

/* Collective. Reads the folder, and starts the device's dispatcher, which from then on learns what
 * the model calls. Free the candidates even after a failure, once the dispatcher has stopped. */
bool lks_applying_start(const lks_world *world, lks_device *device, const lks_settings *settings,
                        lks_candidates *candidates, lks_error *error);

/* Collective, once each op has been called. Tries the candidates of up to `most_tokens`, and
 * applies the first for each shape that is good on every rank that runs it. Fails only if one has
 * broken the device. */
bool lks_applying_choose(const lks_world *world, lks_device *device, const lks_settings *settings,
                         int most_tokens, lks_candidates *candidates, lks_error *error);

/* For the manifest: what was applied, and what was left out and why. */
json_t *lks_applying_json(const lks_candidates *candidates);
