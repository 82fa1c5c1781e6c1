/* --profile: the ranks' profiles as one file in Chrome's trace format, which Perfetto opens. */
#pragma once

#include "collectives/world.h"
#include "kernels/profile.h"

/* Collective. Makes sure that rank 0 can write the file, and starts all profiles together. */
bool lks_timeline_start(const lks_world *world, lks_device *device, const char *path,
                        lks_error *error);

/* Collective. If the file cannot be written after all, rank 0 logs why. */
void lks_timeline_save(const lks_world *world, const lks_device *device, const char *path);
