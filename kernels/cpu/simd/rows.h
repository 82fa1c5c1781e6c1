/* The loops that pass once or twice over one row. */
#pragma once

#include "kernels/cpu/simd/vector.h"

ROUTINE void narrow(const float *values, const lks_bf16 *bias, lks_bf16 *output, int count) {
    for (int i = 0; i < count; i += LANES) {
        floats value = load_padded(values + i, count - i, 0);
        store_bf16(output + i, bias ? value + load_bf16(bias + i, count - i) : value, count - i);
    }
}

ROUTINE void add_norm(const lks_add_norm_args *args, int row, lks_bf16 *output) {
    int hidden = args->hidden;
    const lks_bf16 *input = args->input + (size_t)row * hidden;
    lks_bf16 *residual = args->residual + (size_t)row * hidden;
    floats squares = {0};
    for (int i = 0; i < hidden; i += LANES) {
        floats x = load_bf16(input + i, hidden - i);
        if (!args->starts_residual) {
            x += load_bf16(residual + i, hidden - i);
        }
        x = store_bf16(residual + i, x, hidden - i);
        squares = multiply_add(x, x, squares);
    }
    float inverse = 1 / sqrtf(sum_lanes(squares) / hidden + args->epsilon);
    for (int i = 0; i < hidden; i += LANES) {
        floats normal = load_bf16(residual + i, hidden - i) * inverse;
        floats weight = load_bf16(args->weight + i, hidden - i) + args->weight_offset;
        store_bf16(output + i, normal * weight, hidden - i);
    }
}

INLINE floats sigmoid(floats x) {
    floats small = exponential(choose(x < 0, x, -x));
    return choose(x < 0, small, splat(1)) / (1 + small);
}

enum {
    GATE_LIMIT = 7
};

/* Keeps NaN. */
INLINE floats at_most(floats x, float limit) {
    return choose(x > limit, splat(limit), x);
}

INLINE floats activate(lks_gate_kind kind, floats x) {
    switch (kind) {
    case LKS_GATE_SILU:
        return x * sigmoid(x);
    case LKS_GATE_GELU_TANH: /* (1 + tanh(u)) / 2 is sigmoid(2u) */
        return x * sigmoid((float)(M_2_SQRTPI * M_SQRT2) * (x + 0.044715f * x * x * x));
    case LKS_GATE_GELU:
        for (int lane = 0; lane < LANES; lane++) {
            x[lane] *= 0.5f * erfcf(-x[lane] * (float)M_SQRT1_2);
        }
        break;
    case LKS_GATE_CLAMPED:
        x = at_most(x, GATE_LIMIT);
        return x * sigmoid(1.702f * x);
    case LKS_GATE_SIGMOID:
        return sigmoid(x);
    case LKS_GATE_NONE:
        break;
    }
    return x;
}

ROUTINE void gate(const lks_gate_args *args, int row) {
    int width = args->width;
    const lks_bf16 *input = lks_gate_row(args, row), *factors = lks_factor_row(args, row);
    lks_bf16 *output = args->output + (size_t)row * width;
    for (int i = 0; i < width; i += LANES) {
        floats active =
            activate(args->kind, args->broadcast_stride ? splat(lks_from_bf16(*input))
                                                        : load_bf16(input + i, width - i));
        floats up = load_bf16(factors + i, width - i);
        if (args->kind == LKS_GATE_CLAMPED) {
            up = 1 - at_most(-at_most(up, GATE_LIMIT), GATE_LIMIT);
        }
        floats gated = active * up;
        if (args->addend) {
            gated += load_bf16(args->addend + (size_t)row * width + i, width - i);
        }
        store_bf16(output + i, gated, width - i);
    }
}

ROUTINE void blend(const lks_blend_args *args, size_t first, int count) {
    float scale = args->scale ? lks_from_bf16(*args->scale) : 1;
    for (int i = 0; i < count; i += LANES) {
        floats sum = load_bf16(args->first + first + i, count - i) * args->first_weight;
        if (args->second) {
            sum += load_bf16(args->second + first + i, count - i) * args->second_weight;
        }
        store_bf16(args->output + first + i, sum * scale, count - i);
    }
}

ROUTINE void cap(float *values, int count, float limit) {
    for (int i = 0; i < count; i += LANES) {
        floats x = load_padded(values + i, count - i, 0) * (2 / limit);
        floats small = exponential(choose(x < 0, x, -x));
        floats capped = choose(x < 0, small - 1, 1 - small) / (1 + small) * limit;
        memcpy(values + i, &capped, sizeof(float) * lks_min(LANES, count - i));
    }
}

ROUTINE float largest(const float *values, int count) {
    floats peaks = splat(-INFINITY);
    for (int i = 0; i < count; i += LANES) {
        peaks = larger(peaks, load_padded(values + i, count - i, -INFINITY));
    }
    return largest_lane(peaks);
}

ROUTINE int count_above(const float *values, int count, float threshold) {
    masks counts = {0};
    for (int i = 0; i < count; i += LANES) {
        counts -= load_padded(values + i, count - i, -INFINITY) > threshold;
    }
    int total = 0;
    for (int lane = 0; lane < LANES; lane++) {
        total += counts[lane];
    }
    return total;
}

ROUTINE double mass_above(const float *values, int count, float threshold, float peak,
                          float temperature) {
    /* Short runs, or a float that holds the peak would swallow a long tail of small terms. */
    const int run = 32 * LANES;
    double mass = 0;
    for (int first = 0; first < count; first += run) {
        floats sums = {0};
        for (int i = first; i < lks_min(first + run, count); i += LANES) {
            floats value = load_padded(values + i, count - i, -INFINITY);
            sums += choose(value > threshold, exponential((value - peak) / temperature), splat(0));
        }
        mass += sum_lanes(sums);
    }
    return mass;
}
