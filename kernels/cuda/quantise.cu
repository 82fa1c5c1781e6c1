#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/gate.cuh"
#include "kernels/cuda/products.h"

static __device__ uint4 load_values(const lks_quantise_args &args, lks_gate_kind gate, int column) {
    const lks_bf16 *input = args.input + (size_t)blockIdx.x * args.width * (gate ? 2 : 1) + column;
    if (!gate) {
        return load_vector(input);
    }
    floats gates = unpack(load_vector(input));
    floats ups = unpack(load_vector(input + args.width));
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
        gates.at[i] = apply_gate(gate, gates.at[i], ups.at[i]);
    }
    return pack(gates);
}

/* A block for each token. */
static __global__ void __launch_bounds__(1024)
    quantise_rows(lks_quantise_args args, lks_gate_kind gate) {
    admit_successor();
    await_predecessor();
    const lks_quantisation kind = args.scaling.kind;
    const size_t row = (size_t)blockIdx.x * args.width;
    float *scales = args.scaling.scales + (size_t)blockIdx.x * lks_scales_for(kind, args.width);
    auto load = [&](int column) {
        return column < args.width ? load_values(args, gate, column) : uint4{};
    };
    float scale = kind == LKS_QUANTISE_STATIC ? *scales : 0;
    if (kind == LKS_QUANTISE_PER_TOKEN) {
        float peak = 0;
        for (int column = threadIdx.x * VECTOR; column < args.width;
             column += blockDim.x * VECTOR) {
            peak = fmaxf(peak, peak_of(load(column)));
        }
        scale = lks_fp8_scale(reduce_block(peak, larger(), 0.0f));
        if (threadIdx.x == 0) {
            *scales = scale;
        }
    }
    for (int done = 0; done < args.width; done += blockDim.x * VECTOR) {
        int column = done + threadIdx.x * VECTOR;
        uint4 values = load(column);
        if (kind == LKS_QUANTISE_PER_GROUP) {
            scale = lks_fp8_scale(reduce_lanes(peak_of(values), larger(), 1, GROUP_LANES));
            if (column < args.width && column % LKS_QUANTISATION_GROUP == 0) {
                scales[column / LKS_QUANTISATION_GROUP] = scale;
            }
        }
        if (column < args.width) {
            *reinterpret_cast<uint2 *>(args.output + row + column) = quantise(values, scale);
        }
    }
}

void lks_cuda_gate_and_quantise(lks_device *device, const lks_quantise_args *args,
                                lks_gate_kind gate) {
    int threads = (int)lks_min(lks_round_up(lks_max(args->width / VECTOR, 1), WARP), 1024);
    launch(device, "quantise", quantise_rows, {args->tokens, threads}, *args, gate);
}

void lks_cuda_quantise(lks_device *device, const lks_quantise_args *args) {
    lks_cuda_gate_and_quantise(device, args, LKS_GATE_NONE);
}
