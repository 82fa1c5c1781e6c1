/* A warpgroup's products of tiles in shared memory, by wgmma or by what every card has.
 *
 * A tile's rows are 64 BF16 values or 128 FP8 codes, which is 128 bytes, with vector v of row r
 * stored at v ^ r % 8: the 128-byte swizzle. A tile starts on a multiple of 1,024 bytes. */
#pragma once

#include "kernels/cuda/wgmma.cuh"

constexpr int WARPGROUP = 4 * WARP;
constexpr int TILE_DEPTH = 64;
constexpr int TILE_ROW_BYTES = TILE_DEPTH * sizeof(lks_bf16);
constexpr int TILE_ALIGNMENT = 8 * TILE_ROW_BYTES;

__device__ inline uint32_t tile_offset(int row, int vector) {
    return row * TILE_ROW_BYTES + (vector ^ row % 8) * 16;
}

/* `add` is sums [64, N] += a [64, a tile's row] * b [N, a tile's row]^T, with the sums laid out as
 * kernels/cuda/wgmma.cuh says. `a` is a tile in BF16, or else four steps of mma()'s operand.
 *
 * `observe_copies` comes before the first use of new tiles. A product may still be running when
 * `add` returns: `await` returns once all but the last RUNNING have ended, and `finish` once all
 * have, and the sums can be read. */
struct portable_product {
    static constexpr bool HOPPER = false, BUILT = true;

    static __device__ void observe_copies() {
    }

    template <int N>
    static __device__ void add(float (*sums)[4], uint32_t a, uint32_t b) {
        int lane = threadIdx.x % WARP;
        int row = threadIdx.x % WARPGROUP / WARP * 16 + lane % 16;
#pragma unroll 1
        for (int vector = 0; vector < TILE_DEPTH / VECTOR; vector += 4) {
            add_half<N>(sums, load_matrices(a + tile_offset(row, vector + lane / 16)),
                        load_matrices(a + tile_offset(row, vector + 2 + lane / 16)), b, vector);
        }
    }

    template <int N, bool FP8, bool ADDS = true>
    static __device__ void add(float (*sums)[4], const uint4 (&a)[4], uint32_t b) {
        static_assert(!FP8, "only Hopper is given FP8 activations");
#pragma unroll
        for (int i = 0; i < N / 2 && !ADDS; i++) {
            sums[i / 4][i % 4] = 0;
        }
        add_half<N>(sums, a[0], a[1], b, 0);
        add_half<N>(sums, a[2], a[3], b, 4);
    }

    template <int RUNNING>
    static __device__ void await() {
    }

    template <int N>
    static __device__ void finish(float (*)[4]) {
    }

    template <int REGISTERS>
    static __device__ void keep_registers() {
    }

  private:
    template <int N>
    static __device__ void add_half(float (*sums)[4], uint4 early, uint4 late, uint32_t b,
                                    int vector) {
        uint32_t first = b + tile_offset(threadIdx.x % 8, vector + threadIdx.x % WARP / 8);
#pragma unroll
        for (int j = 0; j < N / 8; j++) {
            uint4 columns = load_matrices(first + j * TILE_ALIGNMENT);
            mma(sums[j], early, columns.x, columns.y);
            mma(sums[j], late, columns.z, columns.w);
        }
    }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct hopper_product {
    static constexpr bool HOPPER = true, BUILT = true;

    static __device__ void observe_copies() {
        fence_async_path();
    }

    template <int N>
    static __device__ void add(float (*sums)[4], uint32_t a, uint32_t b) {
        begin_products();
#pragma unroll
        for (int offset = 0; offset < TILE_ROW_BYTES; offset += 32) {
            wgmma<N>(sums, describe_tile(a + offset), describe_tile(b + offset));
        }
        commit_products();
    }

    template <int N, bool FP8, bool ADDS = true>
    static __device__ void add(float (*sums)[4], const uint4 (&a)[4], uint32_t b) {
        uint64_t tile = describe_tile(b);
#pragma unroll
        for (uint4 step : a) {
            pin_operand(step);
        }
        begin_products();
        wgmma<N, FP8, ADDS>(sums, a[0], tile);
#pragma unroll
        for (int step = 1; step < 4; step++) {
            wgmma<N, FP8>(sums, a[step], skip_bytes(tile, 32 * step));
        }
        commit_products();
    }

    template <int RUNNING>
    static __device__ void await() {
        await_products<RUNNING>();
    }

    template <int N>
    static __device__ void finish(float (*sums)[4]) {
        await_products<0>();
        pin_sums<N>(sums);
    }

    /* For a block of four warpgroups, whose threads all start with 128. */
    template <int REGISTERS>
    static __device__ void keep_registers() {
        if constexpr (REGISTERS < 128) {
            lower_registers<REGISTERS>();
        } else {
            raise_registers<REGISTERS>();
        }
    }
};

#else

/* Kernels have one name on all cards, but are empty with this. */
struct hopper_product {
    static constexpr bool BUILT = false;
};

#endif
