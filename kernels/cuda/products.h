/* The kernels that the linear and experts ops are made of. */
#pragma once

#include "kernels/cuda/cuda_device.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    LKS_STREAMED_TOKENS = 2,
    LKS_NARROW_TILE = LKS_SMALLEST_EXPERT_TILE,
    LKS_LEAST_PACKED_TILE = 16,
    LKS_WIDE_TILE = 128,
};

/* output[route] = input[route / routes_per_input] * weight^T + bias, gated if there is a gate.
 *
 * A grouped product takes the routes in the sorted tiles, each with its expert's weight and bias. A
 * dense one has no tiles, and a route for each token. */
typedef struct {
    const void *input;
    lks_scaling input_scaling;
    int input_width; /* of its rows, of which the weight meets the first weight.columns */
    int tokens, routes_per_input;
    lks_matrix weight; /* the first expert's, as is the bias */
    lks_planes planes; /* of the weight; kernels have no time to divide */
    const lks_bf16 *bias;
    lks_gate_kind gate;
    void *output;
    lks_dtype output_dtype;    /* BF16; F32 only without a gate, and FP8 only with one */
    const float *output_scale; /* for FP8 */
    lks_range held;            /* the experts */
    lks_experts_scratch sorted;
    int tile_routes, most_tiles;
    /* A lone token's routes need no sorting: if these are given, each of them is a tile. */
    const lks_expert_route *lone_routes;
    const float *sums; /* [tokens, weight.rows], if the library has made them, without scales */
} lks_product_args;

/* For one narrow tile or two, in any format. The weight meets whole rows of the input. */
void lks_cuda_narrow_product(lks_device *device, const lks_product_args *args);

/* The same on Hopper, for up to LKS_STREAMED_TOKENS. */
void lks_cuda_streamed_product(lks_device *device, const lks_product_args *args);

/* Products of one format and one shape of output, which share a launch. */
typedef struct {
    lks_product_args at[LKS_LEAVES];
    int count;
} lks_products;

/* For many. An output's terms are added in the order of their columns, so its bits depend neither
 * on the other routes nor on the other rows of the weight. The first has wide tiles and no FP8
 * output. The second takes any tile that is a power of two from LKS_LEAST_PACKED_TILE up. */
void lks_cuda_wide_bf16_product(lks_device *device, const lks_products *products);
void lks_cuda_wide_packed_product(lks_device *device, const lks_products *products);

/* For a dense product that has its sums. */
void lks_cuda_finish_product(lks_device *device, const lks_product_args *args);

/* For the library's products: the quantise op of an input that is twice as wide and is gated first.
 */
void lks_cuda_gate_and_quantise(lks_device *device, const lks_quantise_args *args,
                                lks_gate_kind gate);

/* The rest of the linear_gelu op, once its output holds the product. */
void lks_cuda_gelu(lks_device *device, const lks_linear_gelu_args *args);

void lks_cuda_sort_routes(lks_device *device, const lks_experts_args *args,
                          const lks_experts_scratch *scratch, int tile_routes);

/* The first also tallies a lone token's routes, which must then not have been sorted. */
void lks_cuda_sum_routes(lks_device *device, const lks_experts_args *args, const lks_bf16 *results);
void lks_cuda_sum_routes_in_tree(lks_device *device, const lks_experts_args *args,
                                 const lks_bf16 *results);

#ifdef __cplusplus
}
#endif
