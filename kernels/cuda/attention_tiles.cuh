/* A tile of keys and values in shared memory, and a warp's queries as they pass over such tiles. */
#pragma once

#include "kernels/cuda/softmax_rows.cuh"

template <int D>
struct kv_tile {
    static constexpr int TOKENS = D <= 128 ? 64 : 8192 / D;
    static constexpr int VECTORS = D / VECTOR; /* in a row */
    static constexpr int BYTES = TOKENS * D * sizeof(lks_bf16);
    static constexpr int STAGE_BYTES = 2 * BYTES; /* keys, then values */

    /* Swizzled, so that the same vector of 8 rows in a row falls in different banks. */
    static __device__ uint32_t offset(int token, int vector) {
        return (token * VECTORS + (vector ^ token % 8)) * 16;
    }
};

/* A warp's rows, with their queries in registers. */
template <int D>
struct query_rows : softmax_rows<D, kv_tile<D>::TOKENS> {
    using tile = kv_tile<D>;
    using split = head_split<D>;
    static constexpr int OWN = split::OWN;
    static constexpr int KEYS = tile::TOKENS;

    uint4 queries[OWN / 16];

    __device__ void load(const lks_bf16 *const (&rows)[2], int head_dim) {
        auto pair = [&](int row, int column) {
            column += split::first_column() + threadIdx.x % 4 * 2;
            return rows[row] && column < head_dim
                       ? *reinterpret_cast<const uint32_t *>(rows[row] + column)
                       : 0;
        };
#pragma unroll
        for (int k = 0; k < OWN / 16; k++) {
            queries[k] = {pair(0, 16 * k), pair(1, 16 * k), pair(0, 16 * k + 8),
                          pair(1, 16 * k + 8)};
        }
    }

    static __device__ uint32_t offset(int token, int own_vector) {
        return tile::offset(token, split::first_column() / VECTOR + own_vector);
    }

    __device__ void score(float (&scores)[KEYS / 8][4], uint32_t keys) const {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int k = 0; k < OWN / 32; k++) {
#pragma unroll
            for (int n = 0; n < KEYS / 8; n++) {
                uint4 b = load_matrices(keys + offset(8 * n + lane % 8, 4 * k + lane / 8));
                mma(scores[n], queries[2 * k], b.x, b.y);
                mma(scores[n], queries[2 * k + 1], b.z, b.w);
            }
        }
    }

    __device__ void add_values(const float (&weights)[KEYS / 8][4], uint32_t values) {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            uint4 a = as_operand(weights[2 * k], weights[2 * k + 1]);
#pragma unroll
            for (int n = 0; n < OWN / 16; n++) {
                uint4 b = load_matrices_transposed(values +
                                                   offset(16 * k + lane % 16, 2 * n + lane / 16));
                mma(this->output[2 * n], a, b.x, b.y);
                mma(this->output[2 * n + 1], a, b.z, b.w);
            }
        }
    }
};
