#include "rank/determinism.h"

#include <string.h>

static bool allows_layout(lks_layout layout, lks_error *error) {
    if (!lks_ranks_fit_tree(layout.tp)) {
        return LKS_FAIL(error,
                        "--deterministic cuts each sum into %d parts, which %d ranks cannot share; "
                        "give --tp 1, 2, 4 or 8, with any number of replicas",
                        LKS_LEAVES, layout.tp);
    }
    return !layout.ep || lks_ranks_fit_tree(layout.ep) ||
           LKS_FAIL(error,
                    "--deterministic deals the experts into %d sets, which %d ranks cannot share; "
                    "run on 1, 2, 4 or 8 ranks, or without expert parallelism",
                    LKS_LEAVES, layout.ep);
}

bool lks_determinism_allows(const lks_architecture *architecture, lks_layout layout,
                            lks_error *error) {
    if (!layout.in_tree) {
        return true;
    }
    if (architecture->adapters.count > 0) {
        return LKS_FAIL(
            error, "--deterministic does not cover --lora-modules: ranks divide an adapter's sums "
                   "outside the fixed tree; merge the adapter into its model");
    }
    return allows_layout(layout, error);
}

bool lks_devices_are_alike(const lks_world *world, const lks_device *device, lks_error *error) {
    char first[sizeof device->instructions];
    memcpy(first, device->instructions, sizeof first);
    MPI_Bcast(first, sizeof first, MPI_CHAR, 0, world->all);
    bool alike = strcmp(first, device->instructions) == 0 ||
                 LKS_FAIL(error,
                          "--deterministic needs one kind of device, but this rank computes with "
                          "%s and rank 0 with %s",
                          device->instructions, first);
    return lks_world_agree(world, alike, error);
}
