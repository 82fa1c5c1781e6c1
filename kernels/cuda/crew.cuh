/* The threads that work on one token: a block, or on Hopper a cluster of smaller blocks, which has
 * the memory pipes of several multiprocessors. Both combine their warps' values in the same order,
 * so results do not depend on which it was. */
#pragma once

#include "kernels/cuda/primitives.cuh"

struct block_crew {
    static constexpr int MOST_BLOCK_THREADS = 1024;

    /* Which crew of how many this is, and which of how many threads in it. */
    __device__ int number() const {
        return blockIdx.x;
    }

    __device__ int crews() const {
        return gridDim.x;
    }

    __device__ int member() const {
        return threadIdx.x;
    }

    __device__ int size() const {
        return blockDim.x;
    }

    /* Of values that are not negative. */
    template <typename Combine>
    __device__ float reduce(float value, Combine combine) {
        return reduce_block(value, combine, 0.0f);
    }

    /* Orders no memory. */
    __device__ void meet() const {
        __syncthreads();
    }
};

#if __CUDA_ARCH__ >= 900

/* Good for two reductions. Warps write their values into every block's shared memory, over a marker
 * that the readers poll: a barrier that ordered memory would also wait for stores to peers. */
struct cluster_crew {
    static constexpr int MOST_BLOCK_THREADS = 512;
    static constexpr uint32_t AWAITED = 0xFFFFFFFF; /* not the NaN that arithmetic gives */
    volatile uint32_t *board;

    __device__ cluster_crew() {
        __shared__ uint32_t boards[2 * WARP];
        if (threadIdx.x < WARP) {
            boards[threadIdx.x] = boards[WARP + threadIdx.x] = AWAITED;
        }
        board = boards;
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }

    __device__ int blocks() const {
        return __clusterSizeInBlocks();
    }

    __device__ int number() const {
        return __clusterIdx().x;
    }

    __device__ int crews() const {
        return __clusterGridDimInClusters().x;
    }

    __device__ int member() const {
        return __clusterRelativeBlockRank() * blockDim.x + threadIdx.x;
    }

    __device__ int size() const {
        return blocks() * blockDim.x;
    }

    template <typename Combine>
    __device__ float reduce(float value, Combine combine) {
        int lane = threadIdx.x % WARP;
        value = reduce_lanes(value, combine);
        if (lane < blocks()) {
            asm volatile("{ .reg .u32 a; mapa.shared::cluster.u32 a, %0, %1; "
                         "st.relaxed.cluster.shared::cluster.f32 [a], %2; }" ::"r"(
                             shared_address((const void *)(board + member() / WARP))),
                         "r"(lane), "f"(value)
                         : "memory");
        }
        uint32_t bits = 0;
        /* The cluster's blocks are resident together, and their own waits are bounded. */
        while (lane < size() / WARP && (bits = board[lane]) == AWAITED) {
        }
        board += WARP;
        return reduce_lanes(__uint_as_float(bits), combine);
    }

    __device__ void meet() const {
        __syncwarp();
        asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    }
};

#else

struct cluster_crew : block_crew {}; /* so that kernels have one name on all cards */

#endif
