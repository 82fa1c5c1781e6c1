/* Hopper's wgmma, in the shapes that are used.
 *
 * A warpgroup's sums [64, N] += a [64, 32 bytes] * b [N, 32 bytes]^T. Warp w has rows 16w to
 * 16w + 15, and sums[j] are columns 8j to 8j + 7 of them, laid out as for mma(). So is an `a` in
 * registers. Products are issued between `begin_products` and `commit_products`, and go on reading
 * and writing their operands until `await_products`. */
#pragma once

#include "kernels/cuda/barrier.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* An operand in shared memory, whose rows are 128 swizzled bytes. A transposed b has N along its
 * rows, in panels of 64 values that lie `panel_bytes` apart. */
__device__ inline uint64_t describe_tile(uint32_t address, uint32_t panel_bytes = 16) {
    constexpr uint64_t SWIZZLE_128 = 1ull << 62;
    constexpr uint64_t EIGHT_ROWS_APART = (1024ull / 16) << 32;
    return SWIZZLE_128 | EIGHT_ROWS_APART | panel_bytes / 16 << 16 | (address & 0x3FFFF) / 16;
}

/* The same operand, so many bytes on. */
__device__ inline uint64_t skip_bytes(uint64_t description, int bytes) {
    return description + bytes / 16;
}

__device__ inline void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Returns once all but the last RUNNING commits have ended. */
template <int RUNNING>
__device__ inline void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

/* Keeps the compiler from moving uses of the sums across a wait. */
template <int N>
__device__ inline void pin_sums(float (*sums)[4]) {
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
    }
}

/* Keeps the making of an operand ahead of `begin_products`. */
__device__ inline void pin_operand(uint4 a) {
    asm volatile("" ::"r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));
}

#define LKS_SUMS_8(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define LKS_SUMS_16(j) LKS_SUMS_8(j), LKS_SUMS_8(j + 1)
#define LKS_SUMS_32(j) LKS_SUMS_16(j), LKS_SUMS_16(j + 2)
#define LKS_SUMS_64(j) LKS_SUMS_32(j), LKS_SUMS_32(j + 4)
#define LKS_SUMS_128(j) LKS_SUMS_64(j), LKS_SUMS_64(j + 8)
#define LKS_SUMS_256(j) LKS_SUMS_128(j), LKS_SUMS_128(j + 16)

#define LKS_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define LKS_NAMES_32 LKS_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LKS_NAMES_64                                                                               \
    LKS_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, "   \
                 "%31"
#define LKS_NAMES_128                                                                              \
    LKS_NAMES_64                                                                                   \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"             \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LKS_NAMES_256                                                                              \
    LKS_NAMES_128                                                                                  \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126"   \
    ", %127"

#define LKS_WGMMA(N, TYPES, OPERANDS, ...)                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" LKS_NAMES_##N "}, " OPERANDS    \
                                                                                 ";"               \
                 : LKS_SUMS_##N(0)                                                                 \
                 : __VA_ARGS__)

/* The strings name the operands that follow the sums. */
#define LKS_FROM_REGISTERS(N, A_B_ADDS, TRANSPOSES)                                                \
    if constexpr (FP8) {                                                                           \
        LKS_WGMMA(N, "k32.f32.e4m3.e4m3", A_B_ADDS ", 1, 1", "r"(a.x), "r"(a.y), "r"(a.z),         \
                  "r"(a.w), "l"(b), "n"((int)ADDS));                                               \
    } else {                                                                                       \
        LKS_WGMMA(N, "k16.f32.bf16.bf16", A_B_ADDS ", 1, 1, " TRANSPOSES, "r"(a.x), "r"(a.y),      \
                  "r"(a.z), "r"(a.w), "l"(b), "n"((int)ADDS), "n"((int)TRANSPOSED));               \
    }

/* Unless it ADDS, the product replaces the sums. Only a BF16 b can be TRANSPOSED. */
template <int N, bool FP8, bool ADDS = true, bool TRANSPOSED = false>
__device__ inline void wgmma(float (*d)[4], uint4 a, uint64_t b) {
    if constexpr (N == 16) {
        LKS_FROM_REGISTERS(16, "{%8, %9, %10, %11}, %12, %13", "%14")
    } else if constexpr (N == 32) {
        LKS_FROM_REGISTERS(32, "{%16, %17, %18, %19}, %20, %21", "%22")
    } else if constexpr (N == 64) {
        LKS_FROM_REGISTERS(64, "{%32, %33, %34, %35}, %36, %37", "%38")
    } else {
        static_assert(N == 128);
        LKS_FROM_REGISTERS(128, "{%64, %65, %66, %67}, %68, %69", "%70")
    }
}

/* With both operands in shared memory, in BF16. */
template <int N, bool ADDS = true>
__device__ inline void wgmma(float (*d)[4], uint64_t a, uint64_t b) {
    if constexpr (N == 64) {
        LKS_WGMMA(64, "k16.f32.bf16.bf16", "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b),
                  "n"((int)ADDS));
    } else if constexpr (N == 128) {
        LKS_WGMMA(128, "k16.f32.bf16.bf16", "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b),
                  "n"((int)ADDS));
    } else {
        static_assert(N == 256);
        LKS_WGMMA(256, "k16.f32.bf16.bf16", "%128, %129, %130, 1, 1, 0, 0", "l"(a), "l"(b),
                  "n"((int)ADDS));
    }
}

/* A whole warpgroup gives up registers, or waits for those that another has given up. */
template <int REGISTERS>
__device__ inline void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ inline void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

#endif
