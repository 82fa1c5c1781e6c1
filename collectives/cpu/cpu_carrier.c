#include "collectives/cpu/cpu_carrier.h"

#include <limits.h>

/* The limits are where `bench allreduce --device cpu` finds the paths crossing. */

static long long one_shot_limit(const lks_team *team) {
    return 1024LL * team->ranks; /* it saves a barrier, and barriers grow with the ranks */
}

static long long two_shot_limit(const lks_team *team) {
    (void)team;
    return LLONG_MAX; /* within a node, MPI copies through shared memory too, and more often */
}

const lks_carrier *lks_cpu_carrier(void) {
    static const lks_carrier carrier = {
        .peer_name = "an MPI shared window",
        .library_name = "MPI",
        .one_shot_limit = one_shot_limit,
        .two_shot_limit = two_shot_limit,
        .map = lks_window_map,
        .unmap = lks_window_unmap,
        .one_shot = lks_cpu_one_shot,
        .two_shot = lks_cpu_two_shot,
        .push = lks_cpu_push,
        .dispatch = lks_cpu_dispatch,
        .combine = lks_cpu_combine,
        .open_library = lks_mpi_open,
        .close_library = lks_mpi_close,
        .library_sum = lks_mpi_sum,
        .library_exchange = lks_mpi_exchange,
    };
    return &carrier;
}
