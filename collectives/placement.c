#include "collectives/placement.h"

#include <string.h>

#include "base/memory.h"
#include "collectives/cores.h"

static int64_t sum_over_sharers(const lks_world *world, const lks_device *device, int64_t value) {
    struct entry {
        char address[sizeof device->address];
        int64_t value;
    } own = {.value = value};
    memcpy(own.address, device->address, sizeof own.address);
    struct entry *all = LKS_NEW(struct entry, world->node_size);
    MPI_Allgather(&own, sizeof own, MPI_BYTE, all, sizeof own, MPI_BYTE, world->node);
    int64_t sum = 0;
    for (int rank = 0; rank < world->node_size; rank++) {
        sum +=
            memcmp(all[rank].address, own.address, sizeof own.address) == 0 ? all[rank].value : 0;
    }
    free(all);
    return sum;
}

int64_t lks_sharers_mean(const lks_world *world, const lks_placement *placement, int64_t value) {
    return sum_over_sharers(world, placement->device, value) / placement->sharers;
}

bool lks_place(const lks_world *world, lks_device_kind kind, bool portable,
               lks_placement *placement, lks_error *error) {
    *placement = (lks_placement){0};
    lks_error why_none = {{0}};
    int gpus = kind == LKS_DEVICE_CPU ? 0 : lks_cuda_count(&why_none);
    if (kind == LKS_DEVICE_AUTO) {
        bool nobody_has_one = lks_ranks_least(world->all, gpus == 0);
        kind = nobody_has_one ? LKS_DEVICE_CPU : LKS_DEVICE_CUDA;
        placement->why_cpu = nobody_has_one ? why_none : placement->why_cpu;
    }

    lks_device *device = NULL;
    if (kind == LKS_DEVICE_CPU) {
        device = lks_cpu_open(world->threads);
    } else if (gpus > 0) {
        device = lks_cuda_open(world->node_rank % gpus, portable, error);
    } else {
        lks_error_set(error, "no GPU can be used: %s; --device cpu runs without one",
                      why_none.message);
    }
    if (!lks_world_agree(world, device != NULL, error)) {
        if (device) {
            device->runtime->close(device);
        }
        return false;
    }
    if (kind == LKS_DEVICE_CUDA) {
        lks_cores_move_near(device->sysfs_folder);
    }
    placement->device = device;
    placement->sharers = (int)sum_over_sharers(world, device, 1);
    return true;
}
