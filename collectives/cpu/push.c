#include "collectives/cpu/cpu_carrier.h"

void lks_cpu_push(lks_device *device, const lks_peers *peers, const lks_push_args *args) {
    lks_window_barrier(peers); /* the targets are free */
    for (int peer = 0; peer < peers->ranks; peer++) {
        lks_copy_args copy = {
            .target = lks_on_peer(peers, peer, args->to[peer].target),
            .source = args->to[peer].source,
            .bytes = args->bytes,
            .rows = args->to[peer].rows,
            .target_stride = args->target_stride,
            .source_stride = args->source_stride,
        };
        device->runtime->copy(device, &copy);
    }
    lks_window_barrier(peers);
}
