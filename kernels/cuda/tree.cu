/* Sums in the fixed tree: of a product's leaves, and of a token's experts. */
#include "kernels/cuda/tree.cuh"

#include "kernels/cuda/products.h"

constexpr int THREADS = 128;

/* A thread for each vector. */
static __global__ void __launch_bounds__(THREADS) sum_tree(lks_sum_tree_args args) {
    admit_successor();
    await_predecessor();
    const size_t at = ((size_t)blockIdx.x * THREADS + threadIdx.x) * VECTOR;
    if (at >= args.length) {
        return;
    }
    uint4 terms[LKS_LEAVES];
#pragma unroll
    for (int i = 0; i < LKS_LEAVES; i++) {
        terms[i] = stream_vector(args.terms + i * args.length + at, i < args.count);
    }
    store_vector(args.output + at, add_in_tree<LKS_LEAVES>(terms));
}

void lks_cuda_sum_tree(lks_device *device, const lks_sum_tree_args *args) {
    launch(device, "sum_tree", sum_tree, {blocks_for(args->length, THREADS * VECTOR), THREADS},
           *args);
}

/* The leaf of a route to an expert that is held here, or -1. */
static __device__ int leaf_of_route(const lks_experts_args &args, lks_expert_route route) {
    int index = route.expert - args.first_expert;
    return index >= 0 && index < args.shape.experts ? lks_leaf_of(route.expert, args.tree_experts)
                                                    : -1;
}

/* A thread for each vector of the output; the grid is (tokens, columns). */
static __global__ void __launch_bounds__(THREADS)
    sum_routes_in_tree(lks_experts_args args, const lks_bf16 *results) {
    admit_successor();
    await_predecessor();
    const int lane = threadIdx.x % WARP;
    const int hidden = args.shape.hidden;
    const int column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
    const size_t first = (size_t)blockIdx.x * args.shape.top_k;
    lks_expert_route own = {LKS_NO_EXPERT, 0}; /* lane k keeps route k */
    if (lane < args.shape.top_k) {
        own = args.routes[first + lane];
    }
    const int own_leaf = leaf_of_route(args, own);

    uint4 leaves[LKS_LEAVES];
#pragma unroll
    for (int leaf = 0; leaf < LKS_LEAVES; leaf++) {
        floats sum = {};
        for (uint32_t left = __ballot_sync(ALL_LANES, own_leaf == leaf); left; left &= left - 1) {
            int k = __ffs(left) - 1;
            float weight = __shfl_sync(ALL_LANES, own.weight, k);
            floats term =
                unpack(stream_vector(results + (first + k) * hidden + column, column < hidden));
#pragma unroll
            for (int i = 0; i < VECTOR; i++) {
                sum.at[i] = __fmaf_rn(weight, term.at[i], sum.at[i]);
            }
        }
        leaves[leaf] = pack(sum);
    }
    if (column < hidden) {
        store_vector(args.output + (size_t)blockIdx.x * hidden + column,
                     add_in_tree<LKS_LEAVES>(leaves));
    }
}

void lks_cuda_sum_routes_in_tree(lks_device *device, const lks_experts_args *args,
                                 const lks_bf16 *results) {
    dim3 blocks(args->shape.tokens, blocks_for(args->shape.hidden, THREADS * VECTOR));
    launch(device, "sum_routes_in_tree", sum_routes_in_tree, {blocks, THREADS}, *args, results);
}
