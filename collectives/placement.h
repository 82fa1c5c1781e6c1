/* Which device each rank runs on. */
#pragma once

#include "collectives/world.h"
#include "kernels/device.h"

typedef struct {
    lks_device *device; /* the caller closes it */
    int sharers;        /* ranks on this device, this one included; on the CPU, the node's ranks */
    lks_error why_cpu;  /* why an automatic choice fell on the CPU; otherwise empty */
} lks_placement;

/* Collective. Deals a node's visible GPUs to its ranks in turn, and moves each rank to the cores
 * near its GPU. LKS_DEVICE_AUTO takes GPUs if every rank has one and the CPU if none has. */
bool lks_place(const lks_world *world, lks_device_kind kind, bool portable,
               lks_placement *placement, lks_error *error);

/* Collective. The mean of `value` over the ranks on this rank's device. */
int64_t lks_sharers_mean(const lks_world *world, const lks_placement *placement, int64_t value);
