/* The running softmax of a warp's 16 queries, as they pass over tiles of KEYS keys. A lane works
 * for rows g and g + 8. */
#pragma once

#include "kernels/cuda/pages.cuh"

/* The sums of two neighbouring mma()s, as the left operand of another. */
__device__ inline uint4 as_operand(const float (&early)[4], const float (&late)[4]) {
    return {pack_pair(early[0], early[1]), pack_pair(early[2], early[3]),
            pack_pair(late[0], late[1]), pack_pair(late[2], late[3])};
}

template <int D, int KEYS>
struct softmax_rows {
    using split = head_split<D>;
    static constexpr int OWN = split::OWN;

    float output[OWN / 8][4] = {};
    float peak[2] = {NO_SCORE, NO_SCORE}; /* in units of log 2 */
    float weight[2] = {};                 /* of this lane's keys */
    float fades[2];
    int position[2];

    __device__ void mask(float (&scores)[KEYS / 8][4], int first, int window) const {
        first += threadIdx.x % 4 * 2;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            int start = window_start(position[row], window);
            unsigned own = first - start, most = position[row] - start;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                if (own + i / 2 * 8 + i % 2 > most) {
                    scores[i / 2][2 * row + i % 2] = -INFINITY;
                }
            }
        }
    }

    /* Turns scores into weights relative to the new peak. The output must then fade to match. */
    __device__ void weigh(float (&scores)[KEYS / 8][4], float scale) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float top = -INFINITY;
#pragma unroll
            for (auto &four : scores) {
                top = fmaxf(top, fmaxf(four[2 * row], four[2 * row + 1]));
            }
            top = fmaxf(peak[row], reduce_lanes(top, larger(), 1, 4) * scale);
            fades[row] = fast_exp2(peak[row] - top);
            peak[row] = top;
            weight[row] = __fmul_rn(weight[row], fades[row]);
#pragma unroll
            for (auto &four : scores) {
                four[2 * row] = fast_exp2(fmaf(four[2 * row], scale, -top));
                four[2 * row + 1] = fast_exp2(fmaf(four[2 * row + 1], scale, -top));
                weight[row] += four[2 * row] + four[2 * row + 1];
            }
        }
    }

    __device__ void fade() {
#pragma unroll
        for (int i = 0; i < OWN / 2; i++) {
            output[i / 4][i % 4] *= fades[i % 4 / 2];
        }
    }

    __device__ void absorb(float (&scores)[KEYS / 8][4], float scale) {
        weigh(scores, scale);
        fade();
    }

    /* `heads` are the rows' indices in the output, token * heads + head, or -1. Lanes trade pairs
     * for vectors first, since L2 is slow to take part of a sector. */
    __device__ void store(const lks_attention_args &args, const int (&heads)[2],
                          float factor) const {
        float inverses[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float total = reduce_lanes(weight[row], plus(), 1, 4);
            float sink = sink_score(args, max(heads[row], 0) % args.shape.heads);
            inverses[row] = factor / (total + fast_exp2(__fsub_rn(sink, peak[row])));
        }
        with_activation_output(args.output, args.output_scale, [&](auto store_values) {
            const int first_column = split::first_column() + threadIdx.x % 4 * VECTOR;
#pragma unroll
            for (int row = 0; row < 2; row++) {
                const int columns = heads[row] < 0 ? 0 : args.shape.head_dim - first_column;
                const size_t first = (size_t)heads[row] * args.shape.head_dim + first_column;
                auto pair = [&](int n) {
                    return pack_pair(output[n][2 * row] * inverses[row],
                                     output[n][2 * row + 1] * inverses[row]);
                };
#pragma unroll
                for (int n = 0; n < OWN / 8; n += 4) {
                    uint4 vector = transpose_quad({pair(n), pair(n + 1), pair(n + 2), pair(n + 3)});
                    if (8 * n < columns) {
                        store_values(first + 8 * n, vector);
                    }
                }
            }
        });
    }
};
