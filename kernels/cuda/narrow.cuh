/* A warp's part in the product of a band with a few tokens.
 *
 * Weights go straight from memory to registers, DEPTH steps ahead of their use, so the first of
 * them can be on their way before the kernel that makes the input has ended. That leaves all of L1
 * to the input.
 *
 * A reader starts on its lane's two rows when it is made. `multiply` takes the row of the input
 * that the lane gives for each tile of 8 tokens, or -1, and adds to the tiles' sums as mma() does.
 */
#pragma once

#include "kernels/cuda/band.cuh"

template <int DEPTH>
class bf16_reader {
    static constexpr int STEP = 32; /* columns */

    const lks_bf16 *upper, *lower;
    int columns;
    uint4 uppers[DEPTH], lowers[DEPTH];

    /* A warp takes two steps in a row, which makes a 128-byte line. */
    static __device__ int step_offset(int step) {
        return step / 2 * (BAND_WARPS * 2 * STEP) + step % 2 * STEP;
    }

    static __device__ int first_column() {
        return threadIdx.x / WARP * 2 * STEP + threadIdx.x % 4 * VECTOR;
    }

    __device__ void fetch(int step, int column) {
        uppers[step] = stream_vector(upper + column, column < columns);
        lowers[step] = stream_vector(lower + column, column < columns);
    }

  public:
    static constexpr float UNIT = 1;

    __device__ bf16_reader(const lks_product_args &args, const char *weight, int2 rows)
        : columns(args.weight.columns) {
        upper = reinterpret_cast<const lks_bf16 *>(weight) + (size_t)rows.x * columns;
        lower = reinterpret_cast<const lks_bf16 *>(weight) + (size_t)rows.y * columns;
#pragma unroll
        for (int step = 0; step < DEPTH; step++) {
            fetch(step, first_column() + step_offset(step));
        }
    }

    template <int TILES>
    __device__ void multiply(const lks_product_args &args, const int (&rows)[TILES],
                             float (&sums)[TILES][4]) {
        for (int done = 0; done < columns; done += step_offset(DEPTH)) {
#pragma unroll
            for (int step = 0; step < DEPTH; step++) {
                int column = done + first_column() + step_offset(step);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    auto *input =
                        static_cast<const lks_bf16 *>(args.input) + (size_t)rows[tile] * columns;
                    bool present = rows[tile] >= 0 && column < columns;
                    mma_vectors(sums[tile], uppers[step], lowers[step],
                                present ? load_vector(input + column) : uint4{});
                }
                fetch(step, column + step_offset(DEPTH));
            }
        }
    }
};

template <typename Operands, int TILES>
class packed_reader {
    using format = typename Operands::weights;
    using slice = typename band_step<Operands>::slice;
    static constexpr int STEP = band_step<Operands>::COLUMNS;
    static constexpr int VECTORS = band_step<Operands>::VECTORS;
    static constexpr int DEPTH = VECTORS == 1 && TILES == 1 ? 4 : 2; /* what the registers hold */

    const char *codes[2];
    const typename format::entry *entries[2];
    int columns, group;
    slice ahead[DEPTH][2];

    __device__ void fetch(slice (&rows)[2], int step) {
        int t = threadIdx.x % 4;
        bool inside = step * STEP < columns;
#pragma unroll
        for (int r = 0; r < 2; r++) {
#pragma unroll
            for (int v = 0; v < VECTORS; v++) {
                rows[r].codes[v] =
                    stream_vector(codes[r] + (step * VECTORS + v) * 64 + t * 16, inside);
            }
            bool has_entry = HAS_ENTRIES<format> && inside;
            rows[r].entry = has_entry ? entries[r][format::entry_index(4 * step + t, group)] : 0;
        }
    }

    __device__ void add_tile(const lks_product_args &args, float (&sums)[4], int row, int step,
                             const slice (&rows)[2]) const {
        auto load = [&](int offset) {
            int column = step * STEP + offset;
            size_t index = ((size_t)row * columns + column) * (Operands::FP8_INPUT ? 1 : 2);
            return row >= 0 && column < columns
                       ? load_vector(static_cast<const char *>(args.input) + index)
                       : uint4{};
        };
        float own = 1;
        if (band_step<Operands>::INPUT_SCALES && row >= 0 && step * STEP < columns) {
            own = args.input_scaling.scales[(size_t)row * ((columns + STEP - 1) / STEP) + step];
        }
        auto scale = [own](int e) {
            return __shfl_sync(ALL_LANES, own, (threadIdx.x % 4 * 2 + e) * 4);
        };
        band_step<Operands>::add(sums, rows, load, scale);
    }

  public:
    static constexpr float UNIT = format::UNIT;

    __device__ packed_reader(const lks_product_args &args, const char *data, int2 rows)
        : columns(args.weight.columns), group(args.weight.group) {
        const lks_planes &planes = args.planes;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int row = r ? rows.y : rows.x;
            codes[r] = data + row * planes.code_stride;
            entries[r] = reinterpret_cast<const typename format::entry *>(
                data + planes.groups_offset + row * planes.group_stride);
        }
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            fetch(ahead[i], threadIdx.x / WARP + i * BAND_WARPS);
        }
    }

    __device__ void multiply(const lks_product_args &args, const int (&rows)[TILES],
                             float (&sums)[TILES][4]) {
        for (int first = threadIdx.x / WARP; first * STEP < columns; first += DEPTH * BAND_WARPS) {
#pragma unroll
            for (int i = 0; i < DEPTH; i++) {
                int step = first + i * BAND_WARPS;
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    add_tile(args, sums[tile], rows[tile], step, ahead[i]);
                }
                fetch(ahead[i], step + DEPTH * BAND_WARPS);
            }
        }
    }
};
