/* The end of an FP8 product whose bare sums cuBLASLt has made: scales, bias and gate. */
#include "kernels/cuda/product.cuh"

constexpr int THREADS = 128;
constexpr int OUTPUTS = 4; /* of a thread */

/* The grid is (tokens, columns). Without a gate, a pair of rows is two neighbours. */
template <bool GATED>
static __global__ void __launch_bounds__(THREADS)
    finish_product(const __grid_constant__ lks_product_args args) {
    admit_successor();
    const int width = output_width(args);
    const int column = (blockIdx.y * THREADS + threadIdx.x) * OUTPUTS;
    const route_tile tile(args, 0);
    constexpr int PAIRS = GATED ? OUTPUTS : OUTPUTS / 2;
    row_finisher finishers[PAIRS];
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        int2 rows =
            GATED ? int2{column + i, width + column + i} : int2{column + 2 * i, column + 2 * i + 1};
        finishers[i] = row_finisher(args, tile, rows, 1);
    }
    await_predecessor();
    if (column >= width) {
        return;
    }
    const float *sums = args.sums + (size_t)blockIdx.x * args.weight.rows + column;
    const float4 first = *reinterpret_cast<const float4 *>(sums);
    const float factor = input_scale(args, blockIdx.x);
    auto finish = [&](int i, float2 pair) {
        return finishers[i](GATED ? args.gate : LKS_GATE_NONE, pair, factor);
    };
    float2 early, late;
    if constexpr (GATED) {
        const float4 ups = *reinterpret_cast<const float4 *>(sums + width);
        early = {finish(0, {first.x, ups.x}).x, finish(1, {first.y, ups.y}).x};
        late = {finish(2, {first.z, ups.z}).x, finish(3, {first.w, ups.w}).x};
    } else {
        early = finish(0, {first.x, first.y});
        late = finish(1, {first.z, first.w});
    }
    with_activation_output(args.output, args.output_scale, [&](auto store) {
        store((size_t)blockIdx.x * width + column,
              uint2{pack_pair(early.x, early.y), pack_pair(late.x, late.y)});
    });
}

void lks_cuda_finish_product(lks_device *device, const lks_product_args *args) {
    dim3 blocks(args->tokens, blocks_for(output_width(*args), THREADS * OUTPUTS));
    launch(device, "finish_product", args->gate ? finish_product<true> : finish_product<false>,
           {blocks, THREADS}, *args);
}
