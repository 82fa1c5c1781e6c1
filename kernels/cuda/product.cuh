/* What the product kernels share: finding a tile's routes and weights, and finishing its sums. */
#pragma once

#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/gate.cuh"
#include "kernels/cuda/products.h"

__host__ __device__ inline int output_width(const lks_product_args &args) {
    return args.gate ? args.weight.rows / 2 : args.weight.rows;
}

__device__ inline int count_tiles(const lks_product_args &args) {
    if (args.lone_routes) {
        return args.most_tiles;
    }
    return args.sorted.tiles ? __ldcg(args.sorted.tile_count)
                             : (args.tokens + args.tile_routes - 1) / args.tile_routes;
}

inline int most_tiles(const lks_product_args &args) {
    return args.sorted.tiles ? args.most_tiles : blocks_for(args.tokens, args.tile_routes);
}

/* Routes that share a weight. What the sort wrote is read past L1, which may hold the last layer's.
 */
struct route_tile {
    int expert, first, count;

    __device__ route_tile(const lks_product_args &args, int index) {
        int skipped = index * args.tile_routes;
        int4 entry = {0, skipped, min(args.tile_routes, args.tokens - skipped)};
        if (args.lone_routes) {
            int held = __ldcg(&args.lone_routes[index].expert) - args.held.first;
            entry = {held, index, held >= 0 && held < args.held.count};
        } else if (args.sorted.tiles) {
            entry = __ldcg(reinterpret_cast<const int4 *>(args.sorted.tiles + index));
        }
        expert = entry.x;
        first = entry.y;
        count = entry.z;
    }

    /* Both give -1 past the tile's end. */
    __device__ int route(const lks_product_args &args, int place) const {
        if (place >= count) {
            return -1;
        }
        return args.sorted.tiles && !args.lone_routes
                   ? __ldcg(args.sorted.lists + (size_t)expert * args.tokens + first + place)
                   : first + place;
    }

    __device__ int input_row(const lks_product_args &args, int place) const {
        int index = route(args, place);
        return index < 0 || args.routes_per_input == 1 ? index : index / args.routes_per_input;
    }

    __device__ const char *weight(const lks_product_args &args) const {
        return static_cast<const char *>(args.weight.data) + expert * args.planes.bytes;
    }
};

/* The scale that a route's whole input has, if it has one. */
__device__ inline float input_scale(const lks_product_args &args, int route) {
    if (args.input_scaling.kind == LKS_QUANTISE_STATIC) {
        return *args.input_scaling.scales;
    }
    bool own = args.input_scaling.kind == LKS_QUANTISE_PER_TOKEN && route >= 0;
    return own ? args.input_scaling.scales[route / args.routes_per_input] : 1;
}

/* The scales and biases of two rows of the weight. */
struct row_finisher {
    float2 scale, bias;

    row_finisher() = default;

    __device__ row_finisher(const lks_product_args &args, const route_tile &tile, int2 rows,
                            float unit)
        : scale{unit, unit}, bias{0, 0} {
        const lks_matrix &weight = args.weight;
        rows = {min(rows.x, weight.rows - 1), min(rows.y, weight.rows - 1)};
        if (args.planes.row_scales_offset < args.planes.bytes) {
            auto *scales =
                reinterpret_cast<const float *>(tile.weight(args) + args.planes.row_scales_offset);
            scale = {unit * scales[rows.x], unit * scales[rows.y]};
        }
        if (args.bias) {
            const lks_bf16 *biases = args.bias + (size_t)tile.expert * weight.rows;
            bias = {lks_from_bf16(biases[rows.x]), lks_from_bf16(biases[rows.y])};
        }
    }

    /* With a gate the rows are a gate's and its up's, and the result is in x. */
    __device__ float2 operator()(lks_gate_kind gate, float2 sums, float factor) const {
        sums = {fmaf(sums.x * scale.x, factor, bias.x), fmaf(sums.y * scale.y, factor, bias.y)};
        if (gate) {
            uint32_t rounded = pack_pair(sums.x, sums.y);
            sums.x = apply_gate(gate, low_of(rounded), high_of(rounded));
        }
        return sums;
    }
};
