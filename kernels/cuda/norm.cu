#include "kernels/cuda/norm.cuh"

/* A block for each token. With one vector, a thread's registers let the multiprocessor fill. */
template <int VECTORS>
static __global__ void __launch_bounds__(NORM_MAX_THREADS, VECTORS == 1 ? 2 : 1)
    add_norm(lks_add_norm_args args) {
    admit_successor();
    prefetch_norm_weight(args);
    await_predecessor();
    const lks_bf16 *input = args.input + (size_t)blockIdx.x * args.hidden;
    auto load = [input](int column) { return load_vector(input + column); };
    block_crew crew;
    add_norm_token<VECTORS>(args, crew, blockIdx.x, load, store_here());
}

void lks_cuda_add_norm(lks_device *device, const lks_add_norm_args *args) {
    launch(device, "add_norm",
           args->hidden <= NORM_MAX_THREADS * VECTOR ? add_norm<1> : add_norm<NORM_VECTORS>,
           {args->tokens, norm_threads(args->hidden)}, *args);
}
