/* A stage of the wide product with quantised weights: where its parts lie, and a warp's view of its
 * weights.
 *
 * It has 128 columns of a job's rows: their codes, their entries, the routes' scales, and then one
 * or two tiles of the input. With a gate, the first half of the rows are gates and the rest ups. */
#pragma once

#include "kernels/cuda/weight_formats.cuh"
#include "kernels/cuda/wide.cuh"

constexpr int STEP = LKS_QUANTISATION_GROUP; /* columns in a stage */

/* Which of a warp's 16 neighbouring rows is the tensor cores' row n. Once the sums are transposed,
 * lane t then has outputs 4t to 4t + 3, and eight rows that are read together share no bank. */
__device__ inline int shuffled_row(int n) {
    int g = n % 8;
    return g / 2 * 4 + (n / 8 ^ g / 4) * 2 + g % 2;
}

template <typename Operands, int WARPGROUPS>
struct packed_stage {
    using format = typename Operands::weights;
    static constexpr bool FP8 = Operands::FP8_INPUT;
    static constexpr int MULTIPLIERS = WARPGROUPS;
    static constexpr int ROWS = 64 * MULTIPLIERS;
    static constexpr int ROW_BYTES = STEP * format::BITS / 8;
    static constexpr int ENTRY_BYTES = format::MOST_ENTRY_BYTES;
    static constexpr int INPUT_TILES = FP8 ? 1 : 2;
    static constexpr bool ROUTE_SCALES = FP8 && format::BLOCK_SCALES;

    static constexpr int ENTRIES = ROWS * ROW_BYTES;
    static constexpr int SCALES = ENTRIES + ROWS * ENTRY_BYTES;
    static constexpr int INPUTS =
        (SCALES + (ROUTE_SCALES ? LKS_WIDE_TILE * 4 : 0) + TILE_ALIGNMENT - 1) / TILE_ALIGNMENT *
        TILE_ALIGNMENT;

    /* Where a tile of the input starts, or the stage ends. */
    static __host__ __device__ int input_offset(const lks_product_args &args, int tile) {
        return INPUTS + tile * args.tile_routes * TILE_ROW_BYTES;
    }

    /* Swizzled as a box of that width is. */
    static __device__ uint32_t code_offset(int row, int vector) {
        return ROW_BYTES == 64 ? row * 64 + (vector ^ row / 2 % 4) * 16 : tile_offset(row, vector);
    }

    /* Of a job's output. */
    static __host__ __device__ int columns(const lks_product_args &args) {
        return args.gate ? ROWS / 2 : ROWS;
    }

    /* The row of the weight, which may be past its end, that a job has in a row of its stages. */
    static __device__ int weight_row(const lks_product_args &args, int first_column, int row) {
        bool up = args.gate && row >= ROWS / 2;
        return first_column + row + (up ? output_width(args) - ROWS / 2 : 0);
    }

    /* The stage's row that is this warp's row n. Rows g and g + 8 may be a gate and its up. */
    static __device__ int own_row(bool gated, int n) {
        int warp = threadIdx.x / WARP;
        return gated ? n / 8 * (ROWS / 2) + warp * 8 + n % 8 : warp * 16 + shuffled_row(n);
    }

    int loaded_row; /* whose address the lane gives to load_matrices */
    int2 rows;      /* the lane's g and g + 8 */
    int group;

    __device__ explicit packed_stage(const lks_product_args &args)
        : loaded_row(own_row(args.gate, threadIdx.x % 16)),
          rows{own_row(args.gate, threadIdx.x % WARP / 4),
               own_row(args.gate, threadIdx.x % WARP / 4 + 8)},
          group(args.weight.group) {
    }

    /* The warp's weights that meet one tile of the input, as the tensor cores want them. */
    __device__ void read(uint4 (&a)[4], uint32_t stage, int input_tile) const {
        auto matrices = [&](int vector) {
            return load_matrices(stage + code_offset(loaded_row, vector + threadIdx.x % WARP / 16));
        };
        if constexpr (FP8) {
#pragma unroll
            for (int k = 0; k < 4; k++) {
                a[k] = matrices(2 * k);
            }
        } else if constexpr (format::BITS == 8) {
#pragma unroll
            for (int k = 0; k < 4; k++) {
                auto pair = [&](int row, int column) {
                    uint32_t vector = stage + code_offset(row, 4 * input_tile + k);
                    return widen_pair<0>(
                        load_shared<uint16_t>(vector + column + threadIdx.x % 4 * 2));
                };
                a[k] = {pair(rows.x, 0), pair(rows.y, 0), pair(rows.x, 8), pair(rows.y, 8)};
            }
        } else {
            uint4 words = matrices(2 * input_tile);
#pragma unroll
            for (int c = 0; c < 2; c++) {
                int index = format::entry_index(2 * input_tile + c, group);
                uint4 upper = format::unpack(word_of(words, 2 * c), entry(stage, rows.x, index));
                uint4 lower =
                    format::unpack(word_of(words, 2 * c + 1), entry(stage, rows.y, index));
                a[2 * c] = {upper.x, lower.x, upper.y, lower.y};
                a[2 * c + 1] = {upper.z, lower.z, upper.w, lower.w};
            }
        }
    }

    static __device__ uint32_t entry(uint32_t stage, int row, int index) {
        using type = typename format::entry;
        return load_shared<type>(stage + ENTRIES + row * ENTRY_BYTES + index * sizeof(type));
    }

    /* sums += block * the rows' and the routes' scales for this step, fused alike in every place.
     */
    template <int N>
    __device__ void add_block(float (*sums)[4], const float (*block)[4], uint32_t stage,
                              int first_route) const {
        float2 of_row = {__uint_as_float(entry(stage, rows.x, 0)),
                         __uint_as_float(entry(stage, rows.y, 0))};
#pragma unroll
        for (int j = 0; j < N / 8; j++) {
            int place = first_route + 8 * j + threadIdx.x % 4 * 2;
            float2 of_route = FP8 ? load_shared<float2>(stage + SCALES + 4 * place) : float2{1, 1};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float row = i / 2 ? of_row.y : of_row.x;
                sums[j][i] =
                    FP8 ? fmaf(block[j][i] * row, i % 2 ? of_route.y : of_route.x, sums[j][i])
                        : fmaf(block[j][i], row, sums[j][i]);
            }
        }
    }
};
