#include "collectives/cuda/ipc.h"

#include "base/memory.h"
#include "collectives/world.h"
#include "kernels/cuda/cuda_device.h"

struct lks_mapping {
    void *block;
    uint32_t
        *missing; /* pinned, so that kernels can write it and the host read it without a copy */
};

static bool succeeded(cudaError_t status, const char *what, lks_error *error) {
    cudaGetLastError(); /* the caller falls back; it is no fault of the queue */
    return status == cudaSuccess || LKS_FAIL(error, "%s (%s)", what, cudaGetErrorString(status));
}

/* Kernels that wait for each other must be resident together, so ranks on one GPU divide it. MPS
 * has already done that if it was given a share for each client. */
static int usable_processors(const lks_team *team) {
    int processors = lks_cuda(team->device)->processors;
    const char *share = getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
    bool divided = share && strtod(share, NULL) * team->sharers <= 100;
    return (int)lks_ranks_least(team->comm,
                                divided ? processors : lks_max(1, processors / team->sharers));
}

static bool open_blocks(const lks_team *team, const cudaIpcMemHandle_t *handles, lks_peers *peers,
                        lks_error *error) {
    for (int peer = 0; peer < team->ranks; peer++) {
        void *block = peers->blocks[peer];
        if (!block &&
            !succeeded(cudaIpcOpenMemHandle(&block, handles[peer], cudaIpcMemLazyEnablePeerAccess),
                       "the GPUs cannot map each other's memory", error)) {
            return false;
        }
        peers->blocks[peer] = block;
    }
    return true;
}

lks_mapping *lks_ipc_map(const lks_team *team, size_t bytes, lks_peers *peers, lks_error *error) {
    lks_device *device = team->device;
    lks_mapping *mapping = LKS_NEW(lks_mapping, 1);
    mapping->block = device->runtime->allocate(device, bytes, error);
    mapping->missing = device->runtime->allocate_staging(device, sizeof(uint32_t), error);
    peers->blocks[team->rank] = mapping->block;
    peers->missing = mapping->missing;
    peers->processors = usable_processors(team);

    cudaIpcMemHandle_t handles[LKS_MAX_PEERS] = {0};
    bool ok = mapping->block && mapping->missing && device->runtime->finish(device, error) &&
              succeeded(cudaIpcGetMemHandle(&handles[team->rank], mapping->block),
                        "this GPU's memory cannot be shared", error);
    if (lks_ranks_agree(team->comm, ok, error)) {
        MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, handles, sizeof *handles, MPI_BYTE, team->comm);
        if (lks_ranks_agree(team->comm, open_blocks(team, handles, peers, error), error)) {
            return mapping;
        }
    }
    lks_ipc_unmap(team, mapping, peers);
    return NULL;
}

void lks_ipc_unmap(const lks_team *team, lks_mapping *mapping, lks_peers *peers) {
    lks_device *device = team->device;
    device->runtime->finish(device, &(lks_error){{0}});
    for (int peer = 0; peer < team->ranks; peer++) {
        if (peer != team->rank && peers->blocks[peer]) {
            cudaIpcCloseMemHandle(peers->blocks[peer]);
        }
    }
    MPI_Barrier(team->comm); /* a block may be freed only once nobody maps it */
    device->runtime->release(device, mapping->block);
    device->runtime->release_staging(device, mapping->missing);
    free(mapping);
    *peers = (lks_peers){0};
}
