/* Waiting for peers inside kernels. Peers may be other GPUs, so every access that orders anything
 * has system scope. */
#pragma once

#include "collectives/cuda/cuda_carrier.h"
#include "kernels/cuda/primitives.cuh"

__device__ inline uint32_t load_acquire(const uint32_t *address) {
    uint32_t value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

__device__ inline void store_release(uint32_t *address, uint32_t value) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

/* Past this multiprocessor's cache. Each of the four words is atomic; the vector is not. */
__device__ inline uint4 load_relaxed(const void *address) {
    uint4 v;
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address)
                 : "memory");
    return v;
}

__device__ inline void store_relaxed(void *address, uint4 v) {
    asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.x),
                 "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

__device__ inline uint64_t nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* Bounds a spin. A wait that runs out tells the host who was missing and lets the kernel finish
 * with what it has, and all later waits follow suit, so the queue drains and the GPU never hangs.
 */
struct patience {
    uint32_t spins = 0;
    uint64_t start = 0;

    __device__ bool runs_out(const lks_peers &peers, int awaited) {
        if (++spins % 256 != 0) {
            return false;
        }
        volatile uint32_t *gave_up = &lks_header_of(&peers, peers.rank)->gave_up;
        if (*gave_up) {
            return true;
        }
        uint64_t now = nanoseconds();
        start = start ? start : now;
        if ((float)(int64_t)(now - start) < (float)peers.timeout * 1e9f) {
            return false;
        }
        *peers.missing = 1 + awaited;
        *gave_up = 1;
        return true;
    }
};

__device__ inline lks_lane *lane_of(const lks_peers &peers, int rank, int number) {
    return lks_header_of(&peers, rank)->lanes + number;
}

/* Returns once this block and its namesakes on all ranks have called it, and then shows each the
 * others' earlier writes. */
__device__ inline void meet_peers(const lks_peers &peers) {
    lks_lane *own = lane_of(peers, peers.rank, blockIdx.x);
    uint32_t barrier = own->barriers + 1;
    __syncthreads(); /* the release below then covers the whole block's writes */
    if (int peer = threadIdx.x; peer < peers.ranks) {
        store_release(&lane_of(peers, peer, blockIdx.x)->arrivals[peers.rank], barrier);
        patience wait;
        while ((int32_t)(load_acquire(&own->arrivals[peer]) - barrier) < 0 &&
               !wait.runs_out(peers, peer)) {
        }
    }
    if (threadIdx.x == 0) {
        own->barriers = barrier;
    }
    __syncthreads();
}

/* On a shared GPU, a successor that starts early could take the places that a peer needs in order
 * to arrive, so there it starts only after the last wait. */
__device__ inline void admit_successor_early(const lks_peers &peers) {
    if (!peers.shares_device) {
        admit_successor();
    }
}

/* How many blocks of `threads` every rank can keep resident, at up to 64 registers a thread. Blocks
 * spread over the whole card, so a rank that shares one has no more than its multiprocessors. */
inline int resident_lanes(const lks_peers *peers, int threads) {
    int each = peers->shares_device ? 1 : (int)lks_min(1024 / threads, 4);
    return (int)lks_min(peers->processors * each, LKS_MAX_LANES);
}

/* Queues a meeting of all ranks in one warp each. */
void queue_meeting(lks_device *device, const lks_peers *peers);

/* Launches a kernel that waits for peers, and takes them as its first argument.
 *
 * A waiting block, however small, keeps a large matrix kernel off its multiprocessor, and such a
 * kernel may need eight free ones in one part of the card. So where the blocks of early ranks could
 * cover half of a shared card, they start only once every rank has ended its product. */
template <typename Kernel, typename... Arguments>
void launch_with_peers(lks_device *device, const char *name, Kernel kernel, launch_shape shape,
                       const lks_peers *peers, Arguments... arguments) {
    if (peers->shares_device &&
        2 * (int)shape.blocks.x * (peers->ranks - 1) > peers->processors * peers->ranks) {
        queue_meeting(device, peers);
    }
    launch(device, name, kernel, shape, *peers, arguments...);
}
