#pragma once

#include "kernels/cuda/primitives.cuh"

__device__ inline float times_sigmoid(float value, float argument) {
    return __fdividef(value, 1 + __expf(-argument));
}

__device__ inline float apply_gate(lks_gate_kind kind, float gate, float up) {
    if (kind == LKS_GATE_SILU) {
        return times_sigmoid(gate, gate) * up;
    }
    if (kind == LKS_GATE_CLAMPED) {
        gate = gate > 7 ? 7 : gate; /* unlike fminf, these keep NaN */
        up = up > 7 ? 7 : up < -7 ? -7 : up;
        return times_sigmoid(gate, 1.702f * gate) * (up + 1);
    }
    if (kind == LKS_GATE_GELU) {
        return 0.5f * gate * erfcf(-gate * 0.70710678f) * up;
    }
    /* (1 + tanh(y)) / 2 is sigmoid(2y). */
    return times_sigmoid(gate, 1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
}

template <lks_gate_kind OF>
struct known_gate {
    static constexpr lks_gate_kind KIND = OF;
};

/* Calls `use` with a product's gate as a constant, so that a loop inside it has no branches. */
template <typename Use>
__device__ inline void with_gate(lks_gate_kind kind, Use use) {
    kind == LKS_GATE_SILU      ? use(known_gate<LKS_GATE_SILU>())
    : kind == LKS_GATE_CLAMPED ? use(known_gate<LKS_GATE_CLAMPED>())
    : kind == LKS_GATE_GELU    ? use(known_gate<LKS_GATE_GELU>())
                               : use(known_gate<LKS_GATE_GELU_TANH>());
}
