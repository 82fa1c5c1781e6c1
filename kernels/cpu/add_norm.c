#include "kernels/cpu/cpu.h"

static void normalise_row(lks_cpu_worker *worker, const void *context, int row) {
    const lks_add_norm_args *args = context;
    if (args->quantisation == LKS_QUANTISE_NONE) {
        worker->simd->add_norm(args, row, (lks_bf16 *)args->output + (size_t)row * args->hidden);
        return;
    }
    lks_bf16 *values = lks_cpu_reserve(&worker->scratch, sizeof *values * args->hidden);
    worker->simd->add_norm(args, row, values);
    lks_quantise_args quantise = {.output = args->output,
                                  .scaling = {args->quantisation, args->scales},
                                  .width = args->hidden};
    lks_cpu_quantise_row(&quantise, row, values);
}

void lks_cpu_add_norm(lks_device *device, const lks_add_norm_args *args) {
    int64_t cycles = args->quantisation == LKS_QUANTISE_NONE ? 1 : 10;
    lks_cpu_run(device, normalise_row, args, args->tokens, cycles * args->hidden);
}
