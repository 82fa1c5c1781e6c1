#include "collectives/cuda/lanes.cuh"

static __global__ void meeting(const __grid_constant__ lks_peers peers) {
    await_predecessor();
    meet_peers(peers);
}

void queue_meeting(lks_device *device, const lks_peers *peers) {
    launch(device, "meeting", meeting, {1, WARP}, *peers);
}
