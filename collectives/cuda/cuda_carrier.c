#include "collectives/cuda/cuda_carrier.h"

#include <limits.h>

#include "collectives/cuda/ipc.h"
#include "collectives/cuda/nccl_library.h"

/* Where `bench allreduce` finds the paths crossing, with ranks sharing one H100. */
static long long one_shot_limit(const lks_team *team) {
    return team->ranks == 2 ? 1 << 20 : (8 << 20) / (team->ranks * team->ranks);
}

/* NCCL can join ranks on one GPU only through sockets, and then never wins. Between GPUs the limit
 * is not measured: it is the largest for which others report a fused allreduce to pay on Hopper. */
static long long two_shot_limit(const lks_team *team) {
    return team->sharers > 1 ? LLONG_MAX : 64 << 20;
}

const lks_carrier *lks_cuda_carrier(void) {
    static const lks_carrier carrier = {
        .peer_name = "CUDA IPC",
        .library_name = "NCCL",
        .one_shot_limit = one_shot_limit,
        .two_shot_limit = two_shot_limit,
        .map = lks_ipc_map,
        .unmap = lks_ipc_unmap,
        .empty_inbox = lks_cuda_empty_inbox,
        .one_shot = lks_cuda_one_shot,
        .two_shot = lks_cuda_two_shot,
        .push = lks_cuda_push,
        .dispatch = lks_cuda_dispatch,
        .combine = lks_cuda_combine,
        .open_library = lks_nccl_open,
        .close_library = lks_nccl_close,
        .library_sum = lks_nccl_sum,
        .library_exchange = lks_nccl_exchange,
    };
    return &carrier;
}
