/* The product for decode. A block takes a tile of routes and 16 rows; the grid is (tiles, rows). */
#include "kernels/cuda/narrow.cuh"

constexpr int THREADS = NARROW_WARPS * WARP;

/* Pair `g` of this block's eight pairs of rows. With a gate, a pair is a gate's row and its up's.
 */
static __device__ int2 row_pair(const lks_product_args &args, int g) {
    int upper = blockIdx.y * (args.gate ? 8 : 16) + g;
    return {upper, upper + (args.gate ? args.weight.rows / 2 : 8)};
}

/* Thread 8n + g gets the sums of pair g for the tile's route n. */
template <int TILES>
static __device__ float2 sum_over_warps(const float (&sums)[TILES][4]) {
    __shared__ float2 terms[NARROW_WARPS][TILES * LKS_NARROW_TILE * 8];
    float2 *own = terms[threadIdx.x / WARP] + threadIdx.x % 4 * 16 + threadIdx.x % WARP / 4;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        own[64 * tile] = {sums[tile][0], sums[tile][2]};
        own[64 * tile + 8] = {sums[tile][1], sums[tile][3]};
    }
    __syncthreads();
    float2 total = {};
#pragma unroll
    for (int warp = 0; warp < NARROW_WARPS && threadIdx.x < 64 * TILES; warp++) {
        total.x += terms[warp][threadIdx.x].x;
        total.y += terms[warp][threadIdx.x].y;
    }
    return total;
}

static __device__ void store(const lks_product_args &args, int route, int column, float value) {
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

/* The experts' gated product must wait for its tiles. It admits what follows
 * only after that, so the second product may read the tiles, and start on its weights, at once. */
template <typename Reader, int TILES, int RESIDENT>
static __global__ void __launch_bounds__(THREADS, RESIDENT) narrow_product(lks_product_args args) {
    constexpr int ROUTES = TILES * LKS_NARROW_TILE;
    if (args.sorted.tiles && args.gate) {
        await_predecessor();
    }
    admit_successor();
    const route_tile tile(args, blockIdx.x, ROUTES);
    if (blockIdx.x >= count_tiles(args, ROUTES) || tile.count == 0) {
        await_predecessor();
        return;
    }
    const int g = threadIdx.x % WARP / 4;
    Reader reader(args, tile.weight(args), row_pair(args, g));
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
            row_finisher(args, tile, row_pair(args, threadIdx.x), Reader::UNIT);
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
        int2 rows = row_pair(args, threadIdx.x % 8);
        total = finishers[threadIdx.x % 8](args.gate, total, factors[place]);
        store(args, routes[place], rows.x, total.x);
        if (!args.gate) {
            store(args, routes[place], rows.y, total.y);
        }
    }
}

void lks_cuda_narrow_product(lks_device *device, const lks_product_args *args) {
    bool one_tile = args->sorted.tiles || args->tokens <= LKS_NARROW_TILE;
    dim3 blocks(most_tiles(*args, (one_tile ? 1 : 2) * LKS_NARROW_TILE),
                blocks_for(args->weight.rows, 16));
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
