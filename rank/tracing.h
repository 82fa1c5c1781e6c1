/* --trace-dir: the ranks' calls as a FlashInfer-Bench trace set, and where rank 0's time went. */
#pragma once

#include "collectives/world.h"
#include "kernels/device.h"

/* Collective. Makes sure that the folder can be written, and starts the device's tracer, over a
 * profile that it starts if there is none. */
bool lks_tracing_start(const lks_world *world, lks_device *device, const char *folder,
                       lks_error *error);

/* If the folder cannot be written after all, it logs why. */
void lks_tracing_save(const lks_world *world, const lks_device *device, const char *folder);
