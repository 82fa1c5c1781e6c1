/* The BF16 product for experts in prefill, and for all of --deterministic. A job has 256 rows of
 * the weight, and each of two warpgroups multiplies 64 routes by them. With a gate, the rows are
 * 128 gates and their 128 ups, which meet in one thread's registers. */
#include "kernels/cuda/wide.cuh"

constexpr int MULTIPLIERS = LKS_WIDE_TILE / 64;
constexpr int THREADS = (MULTIPLIERS + 1) * WARPGROUP;
constexpr int WEIGHT_ROWS = 256;
constexpr int INPUT_BYTES = LKS_WIDE_TILE * TILE_ROW_BYTES;

using tile_sums = float[WEIGHT_ROWS / 8][4];

template <bool GATED>
constexpr int COLUMNS = GATED ? WEIGHT_ROWS / 2 : WEIGHT_ROWS; /* of a job's output */

/* The tensor cores give a thread columns 8j + 2t and 8j + 2t + 1 of the product. Loading the
 * weight's rows in this order makes those, for four j in a row, eight neighbouring outputs: one
 * vector. */
static __device__ int output_column(int product_column) {
    int n = product_column;
    return (n & ~31) | (n >> 1 & 3) << 3 | (n >> 3 & 3) << 1 | (n & 1);
}

/* That order again: the bits of a product's column count along the middle three axes. A box is half
 * of a job's rows, and experts follow each other on the last axis. */
static lks_mapped_array map_weights(const lks_product_args &args, size_t experts) {
    static_assert(LKS_MATRIX_ROW_ALIGNMENT == 32);
    const size_t row = args.planes.code_stride;
    return {args.weight.data,
            5,
            {{row, 0, TILE_ROW_BYTES},
             {2, row, 2},
             {4, 8 * row, 4},
             {4, 2 * row, 4},
             {experts * lks_divide_up(args.weight.rows, 32), 32 * row, WEIGHT_ROWS / 2 / 32}}};
}

/* A gathering thread's share of a stage's weights, from column `done`. */
template <bool GATED>
static __device__ void copy_weights(const lks_product_args &args, const route_tile &tile,
                                    uint32_t target, int first_column, int done) {
    const int vector = threadIdx.x % 8, row = threadIdx.x % WARPGROUP / 8;
    const int depth = args.weight.columns, width = output_width(args);
    const auto *weight = reinterpret_cast<const lks_bf16 *>(tile.weight(args));
    done += vector * VECTOR;
#pragma unroll
    for (int n = 0; n < WEIGHT_ROWS; n += WARPGROUP / 8) {
        int column = first_column + output_column(row) + output_column(n % COLUMNS<GATED>);
        if (column < width) {
            copy_async(target + tile_offset(row, vector) + n * TILE_ROW_BYTES,
                       weight + (size_t)(n / COLUMNS<GATED> * width + column) * depth + done,
                       done < depth);
        }
    }
}

template <bool GATED, bool BULK>
static __device__ void gather(const lks_product_args &args, const CUtensorMap &map,
                              stage_ring &ring) {
    constexpr int HALF_BYTES = WEIGHT_ROWS / 2 * TILE_ROW_BYTES;
    for_each_job(args, COLUMNS<GATED>, [&](const route_tile &tile, int first_column) {
        input_gatherer inputs(args, tile, sizeof(lks_bf16));
        const int early = tile.expert * ((args.weight.rows + 31) / 32) + first_column / 32;
        const int late = early + (GATED ? output_width(args) : WEIGHT_ROWS / 2) / 32;
        for (int done = 0; done < args.weight.columns; done += TILE_DEPTH, ring.advance()) {
            uint32_t weights = ring.await_empty() + INPUT_BYTES;
            if constexpr (!BULK) {
                copy_weights<GATED>(args, tile, weights, first_column, done);
            } else if (threadIdx.x % WARPGROUP == 0) {
                ring.landing().expect_bytes(2 * HALF_BYTES);
                copy_box(weights, map, done * sizeof(lks_bf16), early, ring.landing());
                copy_box(weights + HALF_BYTES, map, done * sizeof(lks_bf16), late, ring.landing());
            }
            inputs.fetch<1>(ring.stage(), 0);
            ring.publish_copies();
        }
    });
    finish_gathering();
}

/* Sums start as the bias. */
template <bool GATED>
static __device__ void start_sums(const lks_product_args &args, tile_sums &sums, int expert,
                                  int first_column) {
    const int width = output_width(args);
#pragma unroll
    for (int group = 0; group < WEIGHT_ROWS / 32; group++) {
        int column = first_column + 32 * group % COLUMNS<GATED> + threadIdx.x % 4 * VECTOR;
        size_t index =
            (size_t)expert * args.weight.rows + 32 * group / COLUMNS<GATED> * width + column;
        floats bias =
            unpack(args.bias && column < width ? load_vector(args.bias + index) : uint4{});
#pragma unroll
        for (int i = 0; i < 2 * VECTOR; i++) {
            sums[4 * group + i / 4][i % 4] = bias.at[i / 4 * 2 + i % 2];
        }
    }
}

/* Half `half` of a thread's sums, rows g or g + 8, to one row of the output. */
template <bool GATED>
static __device__ void store_row(const lks_product_args &args, const tile_sums &sums, int half,
                                 int route, int first_column) {
    const int width = output_width(args);
#pragma unroll
    for (int group = 0; group < COLUMNS<GATED> / 32; group++) {
        floats values;
#pragma unroll
        for (int i = 0; i < VECTOR; i++) {
            int j = 4 * group + i / 2;
            values.at[i] = sums[j][2 * half + i % 2];
            if constexpr (GATED) {
                uint32_t pair = pack_pair(values.at[i], sums[16 + j][2 * half + i % 2]);
                values.at[i] = apply_gate(args.gate, low_of(pair), high_of(pair));
            }
        }
        int column = first_column + 32 * group + threadIdx.x % 4 * VECTOR;
        if (route < 0 || column >= width) {
            continue;
        }
        size_t index = (size_t)route * width + column;
        if (!GATED && args.output_dtype == LKS_F32) {
            auto *output = static_cast<float4 *>(args.output) + index / 4;
            output[0] = {values.at[0], values.at[1], values.at[2], values.at[3]};
            output[1] = {values.at[4], values.at[5], values.at[6], values.at[7]};
        } else {
            store_vector(static_cast<lks_bf16 *>(args.output) + index, pack(values));
        }
    }
}

template <bool GATED, typename Product>
static __device__ void multiply(const lks_product_args &args, stage_ring &ring, int first_row) {
    const int row = threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4;
    for_each_job(args, COLUMNS<GATED>, [&](const route_tile &tile, int first_column) {
        if (first_row >= uniform(tile.count)) {
            for (int done = 0; done < args.weight.columns; done += TILE_DEPTH, ring.advance()) {
                ring.await_full();
                ring.release(ring.place());
            }
            return;
        }
        int upper = tile.route(args, row);
        int lower = tile.route(args, row + 8);
        tile_sums sums;
        start_sums<GATED>(args, sums, tile.expert, first_column);
        int previous = -1;
        for (int done = 0; done < args.weight.columns; done += TILE_DEPTH, ring.advance()) {
            uint32_t stage = ring.await_full();
            Product::observe_copies();
            Product::template add<WEIGHT_ROWS>(sums, stage + first_row * TILE_ROW_BYTES,
                                               stage + INPUT_BYTES);
            Product::template await<1>();
            ring.release(previous);
            previous = ring.place();
        }
        Product::template finish<WEIGHT_ROWS>(sums);
        ring.release(previous);
        store_row<GATED>(args, sums, 0, upper, first_column);
        store_row<GATED>(args, sums, 1, lower, first_column);
    });
}

template <bool GATED, typename Product>
static __global__ void __launch_bounds__(THREADS, 1)
    wide_bf16_product(const __grid_constant__ weight_maps maps,
                      const __grid_constant__ lks_products products,
                      const __grid_constant__ ring_shape shape) {
    if constexpr (Product::BUILT) {
        const lks_product_args &args = products.at[blockIdx.y];
        stage_ring ring(shape, WARPGROUP, 4 * MULTIPLIERS, TILE_ALIGNMENT);
        await_predecessor();
        int warpgroup = uniform(threadIdx.x / WARPGROUP);
        if (warpgroup == MULTIPLIERS) {
            gather<GATED, Product::HOPPER>(args, maps.at[blockIdx.y], ring);
        } else {
            multiply<GATED, Product>(args, ring, 64 * warpgroup);
        }
    }
}

template <bool GATED>
static void launch_for(lks_device *device, const lks_products *products) {
    const ring_shape ring = ring_of_tiles(device, INPUT_BYTES + WEIGHT_ROWS * TILE_ROW_BYTES);
    launch(device, "wide_bf16_product",
           lks_cuda(device)->hopper ? wide_bf16_product<GATED, hopper_product>
                                    : wide_bf16_product<GATED, portable_product>,
           {wide_blocks(device, *products, COLUMNS<GATED>), THREADS, ring_bytes(ring)},
           weight_maps(device, *products, map_weights), *products, ring);
}

void lks_cuda_wide_bf16_product(lks_device *device, const lks_products *products) {
    (products->at[0].gate ? launch_for<true> : launch_for<false>)(device, products);
}
