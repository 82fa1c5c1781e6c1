/* What --deterministic refuses, since it could not give the same bits as other jobs do. */
#pragma once

#include "collectives/world.h"
#include "rank/layout.h"

/* True for any job without the flag. */
bool lks_determinism_allows(const lks_architecture *architecture, lks_layout layout,
                            lks_error *error);

/* Collective. Refuses ranks whose devices round differently. */
bool lks_devices_are_alike(const lks_world *world, const lks_device *device, lks_error *error);
