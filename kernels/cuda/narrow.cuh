/* A warp's part in the product of 16 rows of a weight with a few tokens, where all the time goes
 * into reading the weights once.
 *
 * The weights are the tensor cores' tall operand, and a block's warps divide the columns. Weights
 * go straight from memory to registers, DEPTH steps ahead of their use, so the first of them can be
 * on their way before the kernel that makes the input has ended.
 *
 * A reader starts on its lane's two rows when it is made. `multiply` takes the row of the input
 * that the lane gives for each tile of 8 tokens, or -1, and adds to the tiles' sums as mma() does.
 */
#pragma once

#include "kernels/cuda/product.cuh"
#include "kernels/cuda/weight_formats.cuh"

constexpr int NARROW_WARPS = 8;

template <int DEPTH>
class bf16_reader {
    static constexpr int STEP = 32; /* columns */

    const lks_bf16 *upper, *lower;
    int columns;
    uint4 uppers[DEPTH], lowers[DEPTH];

    /* A warp takes two steps in a row, which makes a 128-byte line. */
    static __device__ int step_offset(int step) {
        return step / 2 * (NARROW_WARPS * 2 * STEP) + step % 2 * STEP;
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

/* A step is 128 columns, of which a lane has a chunk, or two vectors of FP8 that lie 64 apart. */
template <typename Operands, int TILES>
class packed_reader {
    using format = typename Operands::weights;
    static constexpr int STEP = LKS_QUANTISATION_GROUP;
    static constexpr int VECTORS = format::BITS / 4;
    static constexpr int DEPTH = VECTORS == 1 && TILES == 1 ? 4 : 2; /* what the registers hold */

    struct slice {
        uint4 codes[VECTORS];
        uint32_t entry;
    };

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

    /* `load(column)` gives the input's vector there. */
    template <typename Load>
    static __device__ void add_step(float (&sums)[4], const slice &upper, const slice &lower,
                                    Load load) {
        int t = threadIdx.x % 4;
        if constexpr (format::BITS == 4) {
            uint4 x[4];
#pragma unroll
            for (int p = 0; p < 4; p++) {
                x[p] = load(t * CHUNK + p * VECTOR);
            }
#pragma unroll
            for (int w = 0; w < 4; w++) {
                mma_vectors(
                    sums, format::unpack(word_of(upper.codes[0], w), upper.entry),
                    format::unpack(word_of(lower.codes[0], w), lower.entry),
                    {word_of(x[0], w), word_of(x[1], w), word_of(x[2], w), word_of(x[3], w)});
            }
        } else {
#pragma unroll
            for (int v = 0; v < VECTORS; v++) {
                uint4 a = upper.codes[v];
                uint4 b = lower.codes[v];
                int column = v * 64 + t * 16;
                if constexpr (Operands::FP8_INPUT) {
                    mma_fp8_vectors(sums, a, b, load(column));
                } else {
                    mma_vectors(sums, widen({a.x, a.y}), widen({b.x, b.y}), load(column));
                    mma_vectors(sums, widen({a.z, a.w}), widen({b.z, b.w}), load(column + VECTOR));
                }
            }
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
        if constexpr (!format::BLOCK_SCALES) {
            add_step(sums, rows[0], rows[1], load);
        } else {
            float own = 1;
            if (Operands::FP8_INPUT && row >= 0 && step * STEP < columns) {
                own = args.input_scaling.scales[(size_t)row * ((columns + STEP - 1) / STEP) + step];
            }
            float block[4] = {};
            add_step(block, rows[0], rows[1], load);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float of_token = __shfl_sync(ALL_LANES, own, (threadIdx.x % 4 * 2 + i % 2) * 4);
                sums[i] += block[i] * (__uint_as_float(rows[i / 2].entry) * of_token);
            }
        }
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
            fetch(ahead[i], threadIdx.x / WARP + i * NARROW_WARPS);
        }
    }

    __device__ void multiply(const lks_product_args &args, const int (&rows)[TILES],
                             float (&sums)[TILES][4]) {
        for (int first = threadIdx.x / WARP; first * STEP < columns;
             first += DEPTH * NARROW_WARPS) {
#pragma unroll
            for (int i = 0; i < DEPTH; i++) {
                int step = first + i * NARROW_WARPS;
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    add_tile(args, sums[tile], rows[tile], step, ahead[i]);
                }
                fetch(ahead[i], step + DEPTH * NARROW_WARPS);
            }
        }
    }
};
