/* The frame of the products for prefill.
 *
 * A block stays on its multiprocessor and takes jobs in turn: a tile of routes against some rows of
 * their weight. Its last warpgroup gathers both into a ring of stages in shared memory, running
 * ahead into the next job, and the others multiply. */
#pragma once

#include "kernels/cuda/product.cuh"
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/tensor_map.h"
#include "kernels/cuda/warpgroup.cuh"

/* As many stages of tiles as a block has room for. */
inline ring_shape ring_of_tiles(lks_device *device, int least_stage_bytes) {
    int bytes = (int)lks_round_up(least_stage_bytes, TILE_ALIGNMENT);
    int room = lks_cuda(device)->shared_bytes - 2 * TILE_ALIGNMENT;
    return {(int)lks_min(MOST_RING_STAGES, room / bytes), bytes};
}

inline size_t ring_bytes(const ring_shape &ring) {
    return (size_t)ring.stages * ring.stage_bytes + TILE_ALIGNMENT;
}

/* Calls run(tile, first column) for this block's jobs, each `columns` of the output wide. In a
 * dense product, jobs that run at one time cover a band of tiles, so that L2 serves most reads of
 * inputs and weights alike. An expert has few tiles, and its weights are read fastest in their
 * order. */
template <typename Run>
__device__ void for_each_job(const lks_product_args &args, int columns, Run run) {
    int full_band = args.sorted.tiles ? 1 : 8;
    int tiles = count_tiles(args);
    int per_tile = (output_width(args) + columns - 1) / columns;
    int first_column = 0;
    auto find = [&](int job) {
        int first_tile = job / (full_band * per_tile) * full_band;
        int within = job - first_tile * per_tile;
        int band = min(full_band, tiles - first_tile);
        first_column = within / band * columns;
        return route_tile(args, first_tile + within % band);
    };
    int job = blockIdx.x;
    if (job >= tiles * per_tile) {
        return;
    }
    for (route_tile next = find(job); job < tiles * per_tile;) {
        const route_tile tile = next;
        const int column = first_column;
        if (job += gridDim.x; job < tiles * per_tile) {
            next = find(job); /* a job ahead, to hide the latency */
        }
        run(tile, column);
    }
}

/* The products divide the multiprocessors: blockIdx.y is a block's product. */
inline dim3 wide_blocks(lks_device *device, const lks_products &products, int columns) {
    const lks_product_args &args = products.at[0];
    int64_t jobs = (int64_t)most_tiles(args) * blocks_for(output_width(args), columns);
    int64_t share = lks_max(1, lks_cuda(device)->processors / products.count);
    return dim3(lks_min(share, jobs), products.count);
}

/* On Hopper, a map of each product's weights. */
struct weight_maps {
    CUtensorMap at[LKS_LEAVES] = {};

    weight_maps(lks_device *device, const lks_products &products,
                lks_mapped_array (*describe)(const lks_product_args &, size_t experts)) {
        for (int i = 0; i < products.count && lks_cuda(device)->hopper; i++) {
            lks_mapped_array array =
                describe(products.at[i], lks_max(1, products.at[i].held.count));
            at[i] = lks_tensor_map(device, &array);
        }
    }
};

/* A gathering thread's share of a tile's inputs: one vector of every 16th row. Its warp is alone in
 * feeding the tensor cores, so a copy is kept to two instructions. */
class input_gatherer {
    static constexpr int ROUNDS = LKS_WIDE_TILE / 16;

    const uint4 *input;
    uint32_t starts[ROUNDS]; /* in vectors; rows that the tile lacks repeat its last */
    uint32_t target;
    int count, vectors; /* those left of a row, from this thread's first */

  public:
    __device__ input_gatherer(const lks_product_args &args, const route_tile &tile, int value_bytes)
        : input(static_cast<const uint4 *>(args.input) + threadIdx.x % 8),
          target(tile_offset(threadIdx.x % WARPGROUP / 8, threadIdx.x % 8)),
          count(uniform(tile.count)),
          vectors(args.weight.columns * value_bytes / 16 - threadIdx.x % 8) {
#pragma unroll
        for (int i = 0; i < ROUNDS; i++) {
            starts[i] = tile.route(args, min(16 * i + threadIdx.x % WARPGROUP / 8, count - 1));
        }
#pragma unroll
        for (uint32_t &start : starts) {
            start = start / args.routes_per_input * (args.input_width * value_bytes / 16);
        }
    }

    /* The rows' next 128 bytes to each of TILES tiles, with zeros past the weight's end. */
    template <int TILES>
    __device__ void fetch(uint32_t first_tile, int tile_bytes) {
#pragma unroll
        for (int i = 0; i < ROUNDS; i++) {
            if (i > 0 && (i & (i - 1)) == 0 && 16 * i >= count) {
                break;
            }
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                copy_async(first_tile + tile * tile_bytes + target + 16 * i * TILE_ROW_BYTES,
                           input + starts[i] + 8 * tile, 8 * tile < vectors);
            }
        }
        input += 8 * TILES;
        vectors -= 8 * TILES;
    }
};
