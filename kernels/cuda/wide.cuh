/* The frame of the products for prefill.
 *
 * A block stays on its multiprocessor and takes jobs in turn: a tile of routes against some rows of
 * their weight. Its last warpgroup gathers both into a ring of stages in shared memory, running
 * ahead into the next job, and the others multiply. */
#pragma once

#include "kernels/cuda/product.cuh"
#include "kernels/cuda/warpgroup.cuh"

constexpr int MOST_STAGES = 6;

/* One thread's place in the ring. */
template <int STAGE_BYTES>
class stage_ring {
    static_assert(STAGE_BYTES % TILE_ALIGNMENT == 0);

    shared_barrier *full, *empty;
    uint32_t first_stage;
    int stages;
    int index = 0;
    uint32_t parity = 0;

  public:
    static int stages_on(lks_device *device) {
        return (int)lks_min(MOST_STAGES,
                            (lks_cuda(device)->shared_bytes - 2 * TILE_ALIGNMENT) / STAGE_BYTES);
    }

    static size_t bytes_on(lks_device *device) {
        return (size_t)stages_on(device) * STAGE_BYTES + TILE_ALIGNMENT;
    }

    /* The whole block makes it. */
    __device__ explicit stage_ring(int count) : stages(count) {
        extern __shared__ uint4 memory[];
        __shared__ shared_barrier barriers[2 * MOST_STAGES];
        full = barriers;
        empty = barriers + MOST_STAGES;
        first_stage =
            (shared_address(memory) + TILE_ALIGNMENT - 1) / TILE_ALIGNMENT * TILE_ALIGNMENT;
        if (threadIdx.x < stages) {
            full[threadIdx.x].expect(WARPGROUP);
            empty[threadIdx.x].expect((blockDim.x - WARPGROUP) / WARP);
        }
        __syncthreads();
    }

    __device__ int place() const {
        return index;
    }

    __device__ void advance() {
        if (++index == stages) {
            index = 0;
            parity ^= 1;
        }
    }

    /* Both return the stage's address. */
    __device__ uint32_t await_empty() {
        empty[index].await(parity ^ 1);
        return first_stage + index * STAGE_BYTES;
    }

    __device__ uint32_t await_full() {
        full[index].await(parity);
        return first_stage + index * STAGE_BYTES;
    }

    __device__ void publish_copies() {
        full[index].arrive_after_copies();
    }

    /* By a whole warp. A place of -1 is none. */
    __device__ void release(int which) {
        __syncwarp();
        if (which >= 0 && threadIdx.x % WARP == 0) {
            empty[which].arrive();
        }
    }
};

/* The same in every lane, and known by the compiler to be so, as branches around wgmma must be. */
__device__ inline int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

/* Calls run(tile, first column) for this block's jobs, each `columns` of the output wide. In a
 * dense product, jobs that run at one time cover a band of tiles, so that L2 serves most reads of
 * inputs and weights alike. An expert has few tiles, and its weights are read fastest in their
 * order. */
template <typename Run>
__device__ void for_each_job(const lks_product_args &args, int columns, Run run) {
    int full_band = args.sorted.tiles ? 1 : 8;
    int tiles = count_tiles(args, LKS_WIDE_TILE);
    int per_tile = (output_width(args) + columns - 1) / columns;
    for (int job = blockIdx.x; job < tiles * per_tile; job += gridDim.x) {
        int first_tile = job / (full_band * per_tile) * full_band;
        int within = job - first_tile * per_tile;
        int band = min(full_band, tiles - first_tile);
        run(route_tile(args, first_tile + within % band, LKS_WIDE_TILE), within / band * columns);
    }
}

/* The products divide the multiprocessors: blockIdx.y is a block's product. */
inline dim3 wide_blocks(lks_device *device, const lks_products &products, int columns) {
    const lks_product_args &args = products.at[0];
    int64_t jobs =
        (int64_t)most_tiles(args, LKS_WIDE_TILE) * blocks_for(output_width(args), columns);
    int64_t share = lks_max(1, lks_cuda(device)->processors / products.count);
    return dim3(lks_min(share, jobs), products.count);
}

/* A gathering thread's share of a tile's inputs: one vector of every 16th row. */
struct input_gatherer {
    static constexpr int ROWS_AT_ONCE = WARPGROUP / 8;
    int rows[LKS_WIDE_TILE / ROWS_AT_ONCE];

    static __device__ int first_row() {
        return threadIdx.x % WARPGROUP / 8;
    }

    __device__ input_gatherer(const lks_product_args &args, const route_tile &tile) {
#pragma unroll
        for (int i = 0; i < LKS_WIDE_TILE / ROWS_AT_ONCE; i++) {
            rows[i] = tile.input_row(args, first_row() + i * ROWS_AT_ONCE);
        }
    }

    /* 128 bytes of each row from `offset`, with zeros past the weight's end. Rows that the tile
     * lacks are left as they are, and give sums that nobody stores. */
    __device__ void fetch(uint32_t tile, const lks_product_args &args, int value_bytes,
                          int offset) const {
        const int row_bytes = args.input_width * value_bytes;
        offset += threadIdx.x % 8 * 16;
        bool inside = offset < args.weight.columns * value_bytes;
        const char *source = static_cast<const char *>(args.input) + (inside ? offset : 0);
        uint32_t target = tile + tile_offset(first_row(), threadIdx.x % 8);
#pragma unroll
        for (int i = 0; i < LKS_WIDE_TILE / ROWS_AT_ONCE; i++) {
            if (rows[i] >= 0) {
                copy_async(target + i * ROWS_AT_ONCE * TILE_ROW_BYTES,
                           source + (size_t)rows[i] * row_bytes, inside);
            }
        }
    }
};

/* A thread's copies must not outlive it. */
__device__ inline void finish_gathering() {
    commit_copies();
    await_copies<0>();
}
