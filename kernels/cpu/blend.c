/* The ops that take each value by itself. */
#include "kernels/cpu/cpu.h"

enum {
    RUN = 1 << 14, /* values in a task */
};

static int run_length(size_t count, int run) {
    return (int)lks_min(RUN, (int64_t)count - (int64_t)run * RUN);
}

static void blend_run(lks_cpu_worker *worker, const void *context, int run) {
    const lks_blend_args *args = context;
    worker->simd->blend(args, (size_t)run * RUN, run_length(args->count, run));
}

void lks_cpu_blend(lks_device *device, const lks_blend_args *args) {
    lks_cpu_run(device, blend_run, args, (int)lks_divide_up((int64_t)args->count, RUN), RUN);
}

static void cap_run(lks_cpu_worker *worker, const void *context, int run) {
    const lks_cap_args *args = context;
    worker->simd->cap(args->values + (size_t)run * RUN, run_length(args->count, run), args->limit);
}

void lks_cpu_cap(lks_device *device, const lks_cap_args *args) {
    lks_cpu_run(device, cap_run, args, (int)lks_divide_up((int64_t)args->count, RUN),
                3 * (int64_t)RUN);
}
