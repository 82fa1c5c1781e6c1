/* The ops that take each value by itself. A thread has 16 bytes. */
#include "kernels/cuda/primitives.cuh"

constexpr int THREADS = 256;

static __global__ void __launch_bounds__(THREADS) blend(lks_blend_args args) {
    admit_successor();
    const float scale = args.scale ? lks_from_bf16(*args.scale) : 1;
    await_predecessor();
    size_t index = ((size_t)blockIdx.x * THREADS + threadIdx.x) * VECTOR;
    if (index >= args.count) {
        return;
    }
    floats values = unpack(load_vector(args.first + index));
    floats others = args.second ? unpack(load_vector(args.second + index)) : floats{};
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
        values.at[i] =
            (args.first_weight * values.at[i] + args.second_weight * others.at[i]) * scale;
    }
    store_vector(args.output + index, pack(values));
}

void lks_cuda_blend(lks_device *device, const lks_blend_args *args) {
    launch(device, "blend", blend, {blocks_for(args->count, THREADS * VECTOR), THREADS}, *args);
}

static __global__ void __launch_bounds__(THREADS) cap(lks_cap_args args) {
    admit_successor();
    await_predecessor();
    size_t index = ((size_t)blockIdx.x * THREADS + threadIdx.x) * 4;
    if (index >= args.count) {
        return;
    }
    auto capped = [&](float value) { return args.limit * tanhf(value / args.limit); };
    float4 &four = *reinterpret_cast<float4 *>(args.values + index);
    four = {capped(four.x), capped(four.y), capped(four.z), capped(four.w)};
}

void lks_cuda_cap(lks_device *device, const lks_cap_args *args) {
    launch(device, "cap", cap, {blocks_for(args->count, THREADS * 4), THREADS}, *args);
}
