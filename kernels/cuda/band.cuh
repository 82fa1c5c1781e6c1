/* What the two products for decode share. A block works on a band of 16 rows of the weight, which
 * are the tensor cores' tall operand, and its warps divide the columns into steps. Lane 4g + t has
 * rows g and g + 8, and gives the input of token g. */
#pragma once

#include "kernels/cuda/product.cuh"
#include "kernels/cuda/weight_formats.cuh"

constexpr int BAND = 16;
constexpr int BAND_WARPS = 8;

/* Pair `g` of a band's eight pairs of rows. With a gate, a pair is a gate's row and its up's. */
__device__ inline int2 row_pair(const lks_product_args &args, int band, int g) {
    int upper = band * (args.gate ? 8 : BAND) + g;
    return {upper, upper + (args.gate ? args.weight.rows / 2 : 8)};
}

template <typename Operands>
struct band_step {
    using format = typename Operands::weights;
    static constexpr int COLUMNS = format::BITS == 16 ? 64 : LKS_QUANTISATION_GROUP;
    static constexpr int CODE_BYTES = COLUMNS * format::BITS / 8;
    static constexpr int VALUE_BYTES = Operands::FP8_INPUT ? 1 : 2; /* of the input */
    static constexpr int INPUT_BYTES = COLUMNS * VALUE_BYTES;
    static constexpr bool INPUT_SCALES = Operands::FP8_INPUT && format::BLOCK_SCALES;
    static constexpr int VECTORS = CODE_BYTES / 64;

    /* A lane's share of a row: the vector at byte 16t of each 64, and the entry that goes with it.
     */
    struct slice {
        uint4 codes[VECTORS];
        uint32_t entry;
    };

    /* Adds to the sums as mma() does. `load(column)` gives the vector there of the step's input,
     * and `scale(e)` its scale for token 2t + e, if it has any. */
    template <typename Load, typename Scale>
    static __device__ void add(float (&sums)[4], const slice (&rows)[2], Load load, Scale scale) {
        if constexpr (!format::BLOCK_SCALES) {
            add_unscaled(sums, rows[0], rows[1], load);
        } else {
            float block[4] = {};
            add_unscaled(block, rows[0], rows[1], load);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float of_token = INPUT_SCALES ? scale(i % 2) : 1;
                sums[i] += block[i] * (__uint_as_float(rows[i / 2].entry) * of_token);
            }
        }
    }

  private:
    template <typename Load>
    static __device__ void add_unscaled(float (&sums)[4], const slice &upper, const slice &lower,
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
                int column = (v * 64 + t * 16) * 8 / format::BITS;
                if constexpr (Operands::FP8_INPUT) {
                    mma_fp8_vectors(sums, a, b, load(column));
                } else if constexpr (format::BITS == 16) {
                    mma_vectors(sums, a, b, load(column));
                } else {
                    mma_vectors(sums, widen({a.x, a.y}), widen({b.x, b.y}), load(column));
                    mma_vectors(sums, widen({a.z, a.w}), widen({b.z, b.w}), load(column + VECTOR));
                }
            }
        }
    }
};

__device__ inline void store_output(const lks_product_args &args, int route, int column,
                                    float value) {
    size_t index = (size_t)route * output_width(args) + column;
    if (column >= output_width(args)) {
        return;
    }
    if (args.output_dtype == LKS_F32) {
        static_cast<float *>(args.output)[index] = value;
    } else if (args.output_dtype == LKS_FP8) {
        static_cast<lks_fp8 *>(args.output)[index] =
            (lks_fp8)quantise_pair(pack_pair(value, 0), *args.output_scale);
    } else {
        static_cast<lks_bf16 *>(args.output)[index] = (lks_bf16)pack_pair(value, 0);
    }
}

/* Finishes a route's sums for a pair of rows. */
__device__ inline void store_pair(const lks_product_args &args, const row_finisher &finish,
                                  int route, int2 rows, float2 sums, float factor) {
    sums = finish(args.gate, sums, factor);
    store_output(args, route, rows.x, sums.x);
    if (!args.gate) {
        store_output(args, route, rows.y, sums.y);
    }
}

/* The experts' gated product must wait for its tiles. It admits what follows only after that, so
 * the second product may read the tiles, and start on its weights, at once. */
__device__ inline void admit_once_tiles_are_known(const lks_product_args &args) {
    if (args.sorted.tiles && args.gate) {
        await_predecessor();
    }
    admit_successor();
}
