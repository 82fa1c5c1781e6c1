/* A ring of stages in shared memory, which a block's last warps fill and the others read. */
#pragma once

#include "kernels/cuda/barrier.cuh"

constexpr int MOST_RING_STAGES = 12;

struct ring_shape {
    int stages, stage_bytes;
};

/* One thread's place in it. */
class stage_ring {
    const ring_shape &shape;
    shared_barrier full, empty;
    uint32_t first_stage;
    int index = 0;
    uint32_t parity = 0;

  public:
    /* The whole block makes it. A stage is full once so many copiers have published it, and
     * empty once so many warps have released it. */
    __device__ stage_ring(const ring_shape &of, int copiers, int readers, int alignment)
        : shape(of) {
        extern __shared__ uint4 memory[];
        __shared__ uint64_t barriers[2 * MOST_RING_STAGES];
        full = {kept_address(barriers)};
        empty = full[MOST_RING_STAGES];
        first_stage = (kept_address(memory) + alignment - 1) / alignment * alignment;
        if (threadIdx.x < shape.stages) {
            full[threadIdx.x].expect(copiers);
            empty[threadIdx.x].expect(readers);
            fence_async_path();
        }
        __syncthreads();
    }

    __device__ int place() const {
        return index;
    }

    __device__ void advance() {
        if (++index == shape.stages) {
            index = 0;
            parity ^= 1;
        }
    }

    /* The place, for `release`, of a stage that is still in use when the thread moves on. */
    __device__ int take_place() {
        int taken = index;
        advance();
        return taken;
    }

    __device__ uint32_t stage() const {
        return first_stage + index * shape.stage_bytes;
    }

    /* Both return the stage. */
    __device__ uint32_t await_empty() {
        empty[index].await(parity ^ 1);
        return stage();
    }

    __device__ uint32_t await_full() {
        full[index].await(parity);
        return stage();
    }

    /* What the stage's bulk copies report to. They come before their thread publishes. */
    __device__ shared_barrier landing() const {
        return full[index];
    }

    __device__ void publish_copies() {
        full[index].arrive_after_copies();
    }

    /* By a whole warp. A place of -1 is none. */
    __device__ void release(int which) {
        __syncwarp();
        if (which >= 0 && threadIdx.x % WARP == 0) {
            empty[which].arrive();
        }
    }
};

/* A thread's copies must not outlive it. */
__device__ inline void finish_gathering() {
    commit_copies();
    await_copies<0>();
}
