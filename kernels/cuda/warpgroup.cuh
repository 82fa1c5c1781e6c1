/* Barriers in shared memory, and products of tiles that lie there.
 *
 * A tile's rows are 64 BF16 values, which is 128 bytes, with vector v of row r stored at v ^ r % 8:
 * the layout that wgmma calls the 128-byte swizzle. A tile starts on a multiple of 1,024 bytes. */
#pragma once

#include "kernels/cuda/primitives.cuh"

constexpr int WARPGROUP = 4 * WARP;
constexpr int TILE_DEPTH = 64;
constexpr int TILE_ROW_BYTES = TILE_DEPTH * sizeof(lks_bf16);
constexpr int TILE_ALIGNMENT = 8 * TILE_ROW_BYTES;

__device__ inline uint32_t tile_offset(int row, int vector) {
    return row * TILE_ROW_BYTES + (vector ^ row % 8) * 16;
}

struct shared_barrier {
    uint64_t state;

    __device__ void expect(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals));
    }

    __device__ void arrive() {
        asm volatile("{ .reg .b64 phase; mbarrier.arrive.shared.b64 phase, [%0]; }" ::"r"(
                         shared_address(this))
                     : "memory");
    }

    /* Arrives once this thread's copy_async calls so far have landed. */
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    __device__ bool has_passed(uint32_t parity) {
        uint32_t passed;
#if __CUDA_ARCH__ >= 900
#define LKS_POLL "mbarrier.try_wait" /* which also sleeps a little */
#else
#define LKS_POLL "mbarrier.test_wait"
#endif
        asm volatile("{ .reg .pred p; " LKS_POLL
                     ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(passed)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
        return passed;
    }

    /* Only the block's own warps are awaited, so a wait of a minute is a bug, and ends the kernel.
     */
    __device__ void await(uint32_t parity) {
        if (has_passed(parity)) {
            return;
        }
        for (long long start = clock64(); !has_passed(parity);) {
            if (clock64() - start > 100'000'000'000) {
                __trap();
            }
        }
    }
};

/* A warpgroup's sums [64, 256] += a [64, TILE_DEPTH] * b [256, TILE_DEPTH]^T. Warp w has rows 16w
 * to 16w + 15, and sums[j] are columns 8j to 8j + 7 of them, laid out as for mma().
 *
 * A product may still be running, and reading its tiles, when `add` returns: `await<N>` returns
 * once all but the last N have ended. */
using tile_sums = float[32][4];

struct portable_product {
    static __device__ void add(tile_sums &sums, uint32_t a, uint32_t b) {
        int lane = threadIdx.x % WARP;
        int row = threadIdx.x % WARPGROUP / WARP * 16 + lane % 16;
#pragma unroll 1
        for (int vector = 0; vector < TILE_DEPTH / VECTOR; vector += 4) {
            uint4 early = load_matrices(a + tile_offset(row, vector + lane / 16));
            uint4 late = load_matrices(a + tile_offset(row, vector + 2 + lane / 16));
#pragma unroll
            for (int j = 0; j < 32; j++) {
                uint4 columns = load_matrices(b + tile_offset(8 * j + lane % 8, vector + lane / 8));
                mma(sums[j], early, columns.x, columns.y);
                mma(sums[j], late, columns.z, columns.w);
            }
        }
    }

    template <int RUNNING>
    static __device__ void await(tile_sums &) {
    }
};

/* The same with `a` in registers, as four steps of mma()'s operand, against HALVES * 64 rows of b.
 * Its rows are 64 BF16 values or, with FP8, 128 codes. `observe_copies` comes before the first use
 * of new tiles, and the sums are ready after `await`. */
using half_sums = float[8][4];

struct portable_register_product {
    static __device__ void observe_copies() {
    }

    template <bool FP8, int HALVES>
    static __device__ void add(half_sums (&sums)[HALVES], const uint4 (&a)[4], uint32_t b) {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < 16 * HALVES; i++) {
            int j = i % (8 * HALVES);
            int k = i / (8 * HALVES) * 2;
            uint4 columns = load_matrices(b + tile_offset(8 * j + lane % 8, 2 * k + lane / 8));
            (FP8 ? mma_fp8 : mma)(sums[j / 8][j % 8], a[k], columns.x, columns.y);
            (FP8 ? mma_fp8 : mma)(sums[j / 8][j % 8], a[k + 1], columns.z, columns.w);
        }
    }

    template <int HALVES>
    static __device__ void await(half_sums (&)[HALVES]) {
    }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct hopper_product {
    static __device__ uint64_t describe(uint32_t tile) {
        constexpr uint64_t SWIZZLE_128 = 1ull << 62;
        constexpr uint64_t EIGHT_ROWS_APART = (uint64_t)(TILE_ALIGNMENT / 16) << 32;
        return SWIZZLE_128 | EIGHT_ROWS_APART | 1 << 16 | (tile & 0x3FFFF) / 16;
    }

    static __device__ void wgmma(tile_sums &d, uint64_t a, uint64_t b) {
#define LKS_4(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define LKS_16(j) LKS_4(j), LKS_4(j + 1), LKS_4(j + 2), LKS_4(j + 3)
#define LKS_64(j) LKS_16(j), LKS_16(j + 4), LKS_16(j + 8), LKS_16(j + 12)
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
            "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, "
            "%13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, "
            "%26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, "
            "%39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, "
            "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, "
            "%65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, "
            "%78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, "
            "%91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, "
            "%104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, "
            "%117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}, "
            "%128, %129, 1, 1, 1, 0, 0;"
            : LKS_64(0), LKS_64(16)
            : "l"(a), "l"(b));
    }

    /* Keeps the compiler from moving uses of the sums across a wait. */
    static __device__ void pin(tile_sums &d) {
        asm volatile("" : LKS_64(0), LKS_64(16)::"memory");
    }

    /* The tiles were written by ordinary copies, and wgmma reads through another path. */
    static __device__ void observe_copies() {
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    static __device__ void add(tile_sums &sums, uint32_t a, uint32_t b) {
        observe_copies();
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int offset = 0; offset < TILE_ROW_BYTES; offset += 32) {
            wgmma(sums, describe(a + offset), describe(b + offset));
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    template <int RUNNING>
    static __device__ void await(tile_sums &sums) {
        asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
        if (RUNNING == 0) {
            pin(sums);
        }
    }
};

struct hopper_register_product : hopper_product {
    template <bool FP8>
    static __device__ void wgmma(half_sums &d, uint4 a, uint64_t b) {
#define LKS_OPERANDS                                                                               \
    " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                     \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, " \
    "%34, %35}, %36, 1, 1, 1"
        if (FP8) {
            asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3" LKS_OPERANDS ";"
                         : LKS_16(0), LKS_16(4)
                         : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
        } else {
            asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16" LKS_OPERANDS ", 0;"
                         : LKS_16(0), LKS_16(4)
                         : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
        }
    }

    template <bool FP8, int HALVES>
    static __device__ void add(half_sums (&sums)[HALVES], const uint4 (&a)[4], uint32_t b) {
        uint64_t tile = describe(b);
#pragma unroll
        for (uint4 step : a) { /* keeps the unpacking ahead of the fence */
            asm volatile("" ::"r"(step.x), "r"(step.y), "r"(step.z), "r"(step.w));
        }
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int i = 0; i < 4 * HALVES; i++) {
            int offset = i % HALVES * 64 * TILE_ROW_BYTES + i / HALVES * 32;
            wgmma<FP8>(sums[i % HALVES], a[i / HALVES], tile + offset / 16);
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    template <int HALVES>
    static __device__ void await(half_sums (&sums)[HALVES]) {
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
        for (half_sums &d : sums) {
            asm volatile("" : LKS_16(0), LKS_16(4)::"memory");
        }
    }
};

#else

/* So that kernels have one name on all cards. */
struct hopper_product : portable_product {};
struct hopper_register_product : portable_register_product {};

#endif
