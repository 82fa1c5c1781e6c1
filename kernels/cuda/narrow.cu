/* The product for a few tokens. A block takes a tile of routes and a band: the grid is of those. */
#include "kernels/cuda/narrow.cuh"

constexpr int THREADS = BAND_WARPS * WARP;

/* Thread 8n + g gets the sums of pair g for the tile's route n. */
template <int TILES>
static __device__ float2 sum_over_warps(const float (&sums)[TILES][4]) {
    __shared__ float2 terms[BAND_WARPS][TILES * LKS_NARROW_TILE * 8];
    float2 *own = terms[threadIdx.x / WARP] + threadIdx.x % 4 * 16 + threadIdx.x % WARP / 4;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        own[64 * tile] = {sums[tile][0], sums[tile][2]};
        own[64 * tile + 8] = {sums[tile][1], sums[tile][3]};
    }
    __syncthreads();
    float2 total = {};
#pragma unroll
    for (int warp = 0; warp < BAND_WARPS && threadIdx.x < 64 * TILES; warp++) {
        total.x += terms[warp][threadIdx.x].x;
        total.y += terms[warp][threadIdx.x].y;
    }
    return total;
}

template <typename Reader, int TILES, int RESIDENT>
static __global__ void __launch_bounds__(THREADS, RESIDENT) narrow_product(lks_product_args args) {
    constexpr int ROUTES = TILES * LKS_NARROW_TILE;
    admit_once_tiles_are_known(args);
    const route_tile tile(args, blockIdx.x);
    if (blockIdx.x >= count_tiles(args) || tile.count == 0) {
        await_predecessor();
        return;
    }
    const int g = threadIdx.x % WARP / 4;
    Reader reader(args, tile.weight(args), row_pair(args, blockIdx.y, g));
    int inputs[TILES];
#pragma unroll
    for (int i = 0; i < TILES; i++) {
        inputs[i] = tile.input_row(args, i * LKS_NARROW_TILE + g);
    }
    /* Fetched now, to hide the latency, and parked, to leave the registers to the weights. */
    __shared__ int routes[ROUTES];
    __shared__ row_finisher finishers[8];
    if (threadIdx.x < ROUTES) {
        routes[threadIdx.x] = tile.route(args, threadIdx.x);
    }
    if (threadIdx.x < 8) {
        finishers[threadIdx.x] =
            row_finisher(args, tile, row_pair(args, blockIdx.y, threadIdx.x), Reader::UNIT);
    }
    await_predecessor();

    float sums[TILES][4] = {};
    __shared__ float factors[ROUTES];
    float factor = threadIdx.x < ROUTES ? input_scale(args, routes[threadIdx.x]) : 0;
    reader.multiply(args, inputs, sums);
    if (threadIdx.x < ROUTES) {
        factors[threadIdx.x] = factor;
    }
    float2 total = sum_over_warps(sums);
    if (int place = threadIdx.x / 8; place < ROUTES && routes[place] >= 0) {
        store_pair(args, finishers[threadIdx.x % 8], routes[place],
                   row_pair(args, blockIdx.y, threadIdx.x % 8), total, factors[place]);
    }
}

void lks_cuda_narrow_product(lks_device *device, const lks_product_args *args) {
    bool one_tile = args->tile_routes == LKS_NARROW_TILE;
    dim3 blocks(most_tiles(*args), blocks_for(args->weight.rows, BAND));
    auto run = [&](auto kernel) {
        launch(device, "narrow_product", kernel, {blocks, THREADS}, *args);
    };
    if (lks_is_quantised(args->weight.dtype)) {
        with_operands(args->weight.dtype, args->input_scaling.kind, [&](auto kinds) {
            using Operands = decltype(kinds);
            run(one_tile ? narrow_product<packed_reader<Operands, 1>, 1, 2>
                         : narrow_product<packed_reader<Operands, 2>, 2, 2>);
        });
    } else if (!one_tile) {
        run(narrow_product<bf16_reader<4>, 2, 2>);
    } else {
        /* Short rows need fewer registers, and more blocks then keep as many bytes in flight. */
        run(args->weight.columns <= 1024 ? narrow_product<bf16_reader<4>, 1, 3>
                                         : narrow_product<bf16_reader<8>, 1, 2>);
    }
}
