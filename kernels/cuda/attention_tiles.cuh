/* A tile of keys and values in shared memory, and a warp's queries as they pass over such tiles. */
#pragma once

#include "kernels/cuda/pages.cuh"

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

/* One warp's 16 rows. A lane works for rows g and g + 8. */
template <int D>
struct query_rows {
    using tile = kv_tile<D>;
    using split = head_split<D>;
    static constexpr int OWN = split::OWN;
    static constexpr int KEYS = tile::TOKENS;

    uint4 queries[OWN / 16];
    float output[OWN / 8][4] = {};
    float peak[2] = {NO_SCORE, NO_SCORE}; /* in units of log 2 */
    float weight[2] = {};                 /* of this lane's keys */
    int position[2];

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

    __device__ void mask(float (&scores)[KEYS / 8][4], int first, int window) const {
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
            int key = first + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
            int query = position[i % 4 / 2];
            if (key > query || key < window_start(query, window)) {
                scores[i / 4][i % 4] = -INFINITY;
            }
        }
    }

    /* Turns scores into weights relative to the new peak. */
    __device__ void absorb(float (&scores)[KEYS / 8][4], float scale) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float top = -INFINITY;
#pragma unroll
            for (auto &four : scores) {
                top = fmaxf(top, fmaxf(four[2 * row], four[2 * row + 1]));
            }
            top = fmaxf(peak[row], reduce_lanes(top, larger(), 1, 4) * scale);
            float fade = fast_exp2(peak[row] - top);
            peak[row] = top;
            weight[row] = __fmul_rn(weight[row], fade);
#pragma unroll
            for (auto &four : scores) {
                four[2 * row] = fast_exp2(fmaf(four[2 * row], scale, -top));
                four[2 * row + 1] = fast_exp2(fmaf(four[2 * row + 1], scale, -top));
                weight[row] += four[2 * row] + four[2 * row + 1];
            }
#pragma unroll
            for (auto &four : output) {
                four[2 * row] *= fade;
                four[2 * row + 1] *= fade;
            }
        }
    }

    __device__ void add_values(const float (&weights)[KEYS / 8][4], uint32_t values) {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            const float(&early)[4] = weights[2 * k];
            const float(&late)[4] = weights[2 * k + 1];
            uint4 a = {pack_pair(early[0], early[1]), pack_pair(early[2], early[3]),
                       pack_pair(late[0], late[1]), pack_pair(late[2], late[3])};
#pragma unroll
            for (int n = 0; n < OWN / 16; n++) {
                uint4 b = load_matrices_transposed(values +
                                                   offset(16 * k + lane % 16, 2 * n + lane / 16));
                mma(output[2 * n], a, b.x, b.y);
                mma(output[2 * n + 1], a, b.z, b.w);
            }
        }
    }

    /* `heads` are the rows' indices in the output, token * heads + head, or -1. */
    __device__ void store(const lks_attention_args &args, const int (&heads)[2],
                          float factor) const {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float total = reduce_lanes(weight[row], plus(), 1, 4);
            if (heads[row] < 0) {
                continue;
            }
            float sink =
                fast_exp2(__fsub_rn(sink_score(args, heads[row] % args.shape.heads), peak[row]));
            float inverse = factor / (total + sink);
            size_t first = (size_t)heads[row] * args.shape.head_dim + split::first_column() +
                           threadIdx.x % 4 * 2;
#pragma unroll
            for (int n = 0; n < OWN / 8; n++) {
                if (split::first_column() + 8 * n < args.shape.head_dim) {
                    store_activations(
                        args.output, first + 8 * n,
                        pack_pair(output[n][2 * row] * inverse, output[n][2 * row + 1] * inverse),
                        args.output_scale);
                }
            }
        }
    }
};
