#include "tests/kernels/ops/linear_reference.h"

/* The first covers FP32 sums in any order, and tensor cores, which truncate theirs. With FP8 inputs
 * Hopper's keep about 13 bits, and over a long row lose up to about 2^-11; the bound is twice that.
 */
double sum_precision(lks_quantisation input) {
    return input == LKS_QUANTISE_NONE ? 0x1p-17 : 0x1p-10;
}

interval sum_of_products(const float *weights, const input_rows *input, size_t row,
                         const lks_bf16 *bias) {
    const float *values = input->values + row * input->columns;
    double sum = bias ? lks_from_bf16(*bias) : 0;
    double magnitude = fabs(sum);
#pragma omp simd reduction(+ : sum, magnitude)
    for (int i = 0; i < input->columns; i++) {
        double term = (double)values[i] * weights[i];
        sum += term;
        magnitude += fabs(term);
    }
    return around(sum, sum_precision(input->kind) * magnitude);
}

static double activate(lks_gate_kind kind, double x) {
    if (kind == LKS_GATE_SILU) {
        return x / (1 + exp(-x));
    }
    if (kind == LKS_GATE_CLAMPED) {
        return fmin(x, 7) / (1 + exp(-1.702 * fmin(x, 7)));
    }
    if (kind == LKS_GATE_GELU) {
        return x * (1 + erf(x / sqrt(2))) / 2;
    }
    return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
}

/* The second part of the slack is for FP32's 1 + erf(x), which cancels where x is negative. The
 * third is for an activation's dip, whose bottom lies between the ends; none bends by over 1. */
interval gated(lks_gate_kind kind, interval gate, interval up) {
    interval range = {INFINITY, -INFINITY};
    bool dips = gate.low < -0.7 && gate.high > -1.3;
    double sag = dips ? (gate.high - gate.low) * (gate.high - gate.low) / 8 : 0;
    if (kind == LKS_GATE_CLAMPED) {
        up = (interval){fmax(fmin(up.low, 7), -7) + 1, fmax(fmin(up.high, 7), -7) + 1};
    }
    for (int corner = 0; corner < 4; corner++) {
        double x = corner & 1 ? gate.high : gate.low;
        double factor = corner & 2 ? up.high : up.low;
        double value = activate(kind, x) * factor;
        double slack = 0x1p-16 * fabs(value) + 0x1p-22 * fabs(x * factor) + sag * fabs(factor);
        range = (interval){fmin(range.low, value - slack), fmax(range.high, value + slack)};
    }
    return range;
}
