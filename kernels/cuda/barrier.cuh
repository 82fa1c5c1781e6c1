/* Barriers in shared memory, and Hopper's bulk copies, which report to them.
 *
 * A bulk copy is one thread's one instruction. It takes no registers and no room in L1, so that any
 * number of bytes can be on their way while ordinary loads still come back at once. */
#pragma once

#include <cuda.h>

#include "kernels/cuda/primitives.cuh"

/* The address of shared memory, which the compiler would otherwise work out afresh at every use. */
__device__ inline uint32_t kept_address(const void *pointer) {
    return uniform((int)shared_address(pointer));
}

/* Names a uint64_t in shared memory. */
struct shared_barrier {
    uint32_t address;

    /* In an array of them. */
    __device__ shared_barrier operator[](int index) const {
        return {address + index * (uint32_t)sizeof(uint64_t)};
    }

    __device__ void expect(int arrivals) const {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
    }

    __device__ void arrive() const {
        asm volatile("{ .reg .b64 phase; mbarrier.arrive.shared.b64 phase, [%0]; }" ::"r"(address)
                     : "memory");
    }

    /* Arrives once this thread's copy_async calls so far have landed. */
    __device__ void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
    }

    /* Makes the phase also wait for so many bytes of bulk copies. It is no arrival, so the thread
     * must still be due to arrive. */
    __device__ void expect_bytes(uint32_t bytes) const {
#if __CUDA_ARCH__ >= 900
        asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address), "r"(bytes)
                     : "memory");
#endif
    }

    __device__ bool has_passed(uint32_t parity) const {
        uint32_t passed;
#if __CUDA_ARCH__ >= 900
#define LKS_POLL "mbarrier.try_wait" /* which also sleeps a little */
#else
#define LKS_POLL "mbarrier.test_wait"
#endif
        asm volatile("{ .reg .pred p; " LKS_POLL
                     ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(passed)
                     : "r"(address), "r"(parity)
                     : "memory");
        return passed;
    }

    /* Only the block's own work is awaited, so a wait of a minute is a bug, and ends the kernel
     * with a stray write. With a trap here, ptxas would not use the registers that a warpgroup
     * gains. */
    __device__ void await(uint32_t parity) const {
        if (has_passed(parity)) {
            return;
        }
        for (long long start = clock64(); !has_passed(parity);) {
            if (clock64() - start > 100'000'000'000) {
                asm volatile("st.global.u32 [%0], %1;" ::"l"(0ull), "r"(0));
                return;
            }
        }
    }
};

/* Bulk copies and wgmma reach shared memory by another path than ordinary writes do. This comes
 * between such writes, a barrier's set-up among them, and their use on that path. */
__device__ inline void fence_async_path() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* For weights, which a step reads once. L2 drops those first, and so keeps the kernels' code and
 * the small things that they wait for. */
constexpr bool PASSING = true;

/* Addresses and the size are multiples of 16. */
template <bool IS_PASSING = false>
__device__ inline void copy_bulk(uint32_t target, const void *source, uint32_t bytes,
                                 shared_barrier landed) {
#if __CUDA_ARCH__ >= 900
#define LKS_BULK "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    if constexpr (IS_PASSING) {
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        asm volatile(LKS_BULK ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(target),
                     "l"(source), "r"(bytes), "r"(landed.address), "l"(policy)
                     : "memory");
    } else {
        asm volatile(LKS_BULK " [%0], [%1], %2, [%3];" ::"r"(target), "l"(source), "r"(bytes),
                     "r"(landed.address)
                     : "memory");
    }
#endif
}

/* A box of a map from kernels/cuda/tensor_map.h, which is a __grid_constant__ parameter. It starts
 * at the given places along three axes, or along the first and last of five. */
__device__ inline void copy_box(uint32_t target, const CUtensorMap &map, int3 start,
                                shared_barrier landed) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(target),
                 "l"(&map), "r"(start.x), "r"(start.y), "r"(start.z), "r"(landed.address)
                 : "memory");
#endif
}

__device__ inline void copy_box(uint32_t target, const CUtensorMap &map, int first, int last,
                                shared_barrier landed) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %3, %3, %4}], [%5];" ::"r"(target),
                 "l"(&map), "r"(first), "r"(0), "r"(last), "r"(landed.address)
                 : "memory");
#endif
}
