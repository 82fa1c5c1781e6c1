/* Residual + RMSNorm + quantisation of one token by one crew. The plain op and the fused allreduces
 * all run this with a column in the same thread, which is why they give the same bits. The
 * arithmetic is spelled with intrinsics so that the compiler contracts it alike in all of them. */
#pragma once

#include "kernels/cuda/crew.cuh"
#include "kernels/cuda/fp8.cuh"

constexpr int NORM_MAX_THREADS = 1024;
constexpr int NORM_VECTORS = LKS_CUDA_MAX_HIDDEN / VECTOR / NORM_MAX_THREADS; /* for a thread */

constexpr int NORM_MAX_BLOCKS = 8;

/* A crew may have more threads than this only if that leaves every column in its thread, so where
 * threads take several vectors the count divides among any number of blocks. */
inline int norm_threads(int hidden) {
    int vectors = hidden / VECTOR;
    int each = (int)lks_divide_up(vectors, NORM_MAX_THREADS);
    return (int)lks_round_up(lks_divide_up(vectors, each),
                             each > 1 ? NORM_MAX_BLOCKS * WARP : WARP);
}

template <typename Crew>
__device__ inline int norm_column(const Crew &crew, int vector) {
    return (vector * crew.size() + crew.member()) * VECTOR;
}

/* `scale` is the static one, if that is the kind. */
template <int VECTORS, typename Crew, typename Store>
__device__ inline void store_quantised(const lks_add_norm_args &args, Crew &crew, int token,
                                       const uint4 (&normed)[VECTORS], float scale, Store store) {
    if (args.quantisation == LKS_QUANTISE_PER_TOKEN) {
        float peak = 0;
#pragma unroll
        for (uint4 vector : normed) {
            peak = fmaxf(peak, peak_of(vector));
        }
        scale = lks_fp8_scale(crew.reduce(peak, larger()));
        if (crew.member() == 0) {
            store(args.scales + token, scale);
        }
    }
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        int column = norm_column(crew, v);
        if (args.quantisation == LKS_QUANTISE_PER_GROUP) {
            scale = lks_fp8_scale(reduce_lanes(peak_of(normed[v]), larger(), 1, GROUP_LANES));
            if (column < args.hidden && column % LKS_QUANTISATION_GROUP == 0) {
                store(args.scales + (size_t)token * lks_scales_per_token(&args) +
                          column / LKS_QUANTISATION_GROUP,
                      scale);
            }
        }
        if (column < args.hidden) {
            auto *output = static_cast<lks_fp8 *>(args.output) + (size_t)token * args.hidden;
            store(reinterpret_cast<uint2 *>(output + column), quantise(normed[v], scale));
        }
    }
}

__device__ inline uint4 add_vectors(uint4 left, uint4 right) {
    floats sum = unpack(left);
    accumulate(sum, right);
    return pack(sum);
}

__device__ inline uint4 scale_vector(uint4 vector, float factor, uint4 weights, float offset) {
    floats values = unpack(vector);
    floats weight = unpack(weights);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
        values.at[i] = __fmul_rn(__fmul_rn(values.at[i], factor), __fadd_rn(weight.at[i], offset));
    }
    return pack(values);
}

/* `load(column)` gives that vector of the token's input, and `store(address, value)` writes
 * outputs and scales. The residual is written here alone. A thread has at most VECTORS. */
template <int VECTORS = NORM_VECTORS, typename Crew, typename Load, typename Store>
__device__ inline void add_norm_token(const lks_add_norm_args &args, Crew &crew, int token,
                                      Load load, Store store) {
    size_t row = (size_t)token * args.hidden;
    uint4 values[VECTORS] = {};
    uint4 weights[VECTORS] = {};
    float squares = 0;
    float scale = args.quantisation == LKS_QUANTISE_STATIC ? *(volatile float *)args.scales : 0;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        int column = norm_column(crew, v);
        if (column < args.hidden) {
            /* Issued first, so that they arrive while `load` waits for peers. */
            weights[v] = load_vector(args.weight + column);
            uint4 residual = stream_vector(args.residual + row + column, !args.starts_residual);
            uint4 input = load(column);
            values[v] = args.starts_residual ? input : add_vectors(residual, input);
            store_vector(args.residual + row + column, values[v]);
            floats sum = unpack(values[v]);
#pragma unroll
            for (float value : sum.at) {
                squares = __fmaf_rn(value, value, squares);
            }
        }
    }
    float mean = __fdiv_rn(crew.reduce(squares, plus()), (float)args.hidden);
    float factor = rsqrtf(__fadd_rn(mean, args.epsilon));
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        int column = norm_column(crew, v);
        if (column < args.hidden) {
            values[v] = scale_vector(values[v], factor, weights[v], args.weight_offset);
            if (!args.quantisation) {
                auto *output = static_cast<lks_bf16 *>(args.output) + row + column;
                store(reinterpret_cast<uint4 *>(output), values[v]);
            }
        }
    }
    if (args.quantisation) {
        store_quantised(args, crew, token, values, scale, store);
    }
}

/* The weight comes from device memory, so fetch it while the kernel before this one runs. */
__device__ inline void prefetch_norm_weight(const lks_add_norm_args &args) {
    int column = threadIdx.x * 64;
    if (args.weight && column < args.hidden) {
        prefetch_to_l2(args.weight + column);
    }
}

struct store_here {
    template <typename T>
    __device__ void operator()(T *address, T value) const {
        *address = value;
    }
};
