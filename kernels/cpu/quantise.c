#include "kernels/cpu/cpu.h"

float lks_cpu_peak(const lks_bf16 *values, int count) {
    float peak = 0;
    for (int i = 0; i < count; i++) {
        float magnitude = fabsf(lks_from_bf16(values[i]));
        peak = magnitude > peak ? magnitude : peak;
    }
    return peak;
}

void lks_cpu_to_fp8(const lks_bf16 *values, int count, float scale, lks_fp8 *output) {
    float inverse = 1 / scale;
    for (int i = 0; i < count; i++) {
        output[i] = lks_to_fp8(lks_from_bf16(values[i]) * inverse);
    }
}

void lks_cpu_quantise_row(const lks_quantise_args *args, size_t row, const lks_bf16 *values) {
    lks_quantisation kind = args->scaling.kind;
    lks_fp8 *output = args->output + row * args->width;
    if (kind == LKS_QUANTISE_STATIC) {
        lks_cpu_to_fp8(values, args->width, args->scaling.scales[0], output);
        return;
    }
    int groups = lks_scales_for(kind, args->width);
    int span = kind == LKS_QUANTISE_PER_GROUP ? LKS_QUANTISATION_GROUP : args->width;
    for (int group = 0, first = 0; group < groups; group++, first += span) {
        int count = (int)lks_min(span, args->width - first);
        float scale = lks_fp8_scale(lks_cpu_peak(values + first, count));
        args->scaling.scales[row * groups + group] = scale;
        lks_cpu_to_fp8(values + first, count, scale, output + first);
    }
}

static void quantise_token(lks_cpu_worker *worker, const void *context, int token) {
    (void)worker;
    const lks_quantise_args *args = context;
    lks_cpu_quantise_row(args, token, args->input + (size_t)token * args->width);
}

void lks_cpu_quantise(lks_device *device, const lks_quantise_args *args) {
    lks_cpu_run(device, quantise_token, args, args->tokens, 1 + 10 * (int64_t)args->width);
}
