#include "kernels/cpu/cpu.h"

static void gate_row(lks_cpu_worker *worker, const void *context, int row) {
    worker->simd->gate(context, row);
}

void lks_cpu_gate(lks_device *device, const lks_gate_args *args) {
    lks_cpu_run(device, gate_row, args, args->tokens, 3 * (int64_t)args->width);
}
