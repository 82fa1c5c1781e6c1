/* The gated delta rule: all of a recurrent layer that lies between its projections.
 *
 * For each token and value head, with the state's memory S:
 *
 *   q, k, v = BF16(SiLU(the causal convolution of their channels))
 *   q, k    = q / sqrt(key_dim * (|q|^2 + 1e-6)), k / sqrt(|k|^2 + 1e-6)
 *   S       = S * exp(-exp(log_rate) * softplus(a + step_bias))
 *   S       = S + k * (sigmoid(b) * (v - S^T k))^T
 *   o       = S^T q
 *   output  = BF16(o * rsqrt(mean(o^2) + epsilon) * norm * SiLU(z)) */
#pragma once

#include "kernels/delta_work.h"

#define LKS_DELTA_LENGTH_EPSILON 1e-6f

typedef struct {
    const lks_bf16 *convolution;             /* [channels, taps]; the last tap is the token's own */
    const lks_bf16 *log_rates, *step_biases; /* [value_heads]: A_log and dt_bias; any alignment */
    const lks_bf16 *norm;                    /* [value_dim] */
} lks_delta_weights;

/* Rows that are in no span are neither read nor written. */
typedef struct {
    /* [tokens, stride]: lks_delta_channels, and then z [value_heads, value_dim]. On CUDA the stride
     * is a multiple of 8. */
    const lks_bf16 *projected;
    int stride;
    const lks_bf16 *b, *a; /* each [tokens, gate_stride], a column a value head; any alignment */
    int gate_stride;
    lks_delta_weights weights;
    float epsilon;
    lks_bf16 *output; /* [tokens, value_heads, value_dim] */
    void *states;     /* this layer's, each of lks_delta_state_bytes */
    lks_delta_shape shape;
    const lks_delta_work *work; /* on the host */
    lks_delta_scratch scratch;
} lks_delta_args;

/* Where a value head's record starts in state `state`. */
LKS_INLINE char *lks_delta_record(const lks_delta_args *args, int state, int head) {
    size_t record = (size_t)state * args->shape.value_heads + head;
    return (char *)args->states + record * lks_delta_record_bytes(&args->shape);
}

/* The natural logarithm of a token's decay, which is never positive. */
LKS_INLINE float lks_delta_log_decay(const lks_delta_args *args, size_t row, int head) {
    float step = lks_from_bf16(args->a[row * args->gate_stride + head]) +
                 lks_from_bf16(args->weights.step_biases[head]);
    float softplus = fmaxf(step, 0) + log1pf(expf(-fabsf(step)));
    return -expf(lks_from_bf16(args->weights.log_rates[head])) * softplus;
}

/* How much of its error a token corrects. */
LKS_INLINE float lks_delta_strength(const lks_delta_args *args, size_t row, int head) {
    return 1 / (1 + expf(-lks_from_bf16(args->b[row * args->gate_stride + head])));
}
