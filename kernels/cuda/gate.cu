#include "kernels/cuda/gate.cuh"

constexpr int THREADS = 256;

/* A thread for each vector of the output; the grid is (tokens, columns). */
static __global__ void __launch_bounds__(THREADS) gate(lks_gate_args args) {
    admit_successor();
    await_predecessor();
    int column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
    if (column >= args.width) {
        return;
    }
    size_t row = (size_t)blockIdx.x * args.width;
    const lks_bf16 *input = lks_gate_row(&args, blockIdx.x);
    floats gates = unpack(stream_vector(input + column, !args.broadcast_stride));
    floats ups = unpack(stream_vector(lks_factor_row(&args, blockIdx.x) + column, true));
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
        float own = args.broadcast_stride ? lks_from_bf16(*input) : gates.at[i];
        gates.at[i] = args.kind == LKS_GATE_SIGMOID ? times_sigmoid(ups.at[i], own)
                                                    : apply_gate(args.kind, own, ups.at[i]);
    }
    if (args.addend) {
        accumulate(gates, load_vector(args.addend + row + column));
    }
    store_vector(args.output + row + column, pack(gates));
}

void lks_cuda_gate(lks_device *device, const lks_gate_args *args) {
    dim3 blocks(args->tokens, blocks_for(args->width, THREADS * VECTOR));
    launch(device, "gate", gate, {blocks, THREADS}, *args);
}
