/* The gated delta rule, split among ranks by key heads. */
#include "rank/models/blocks/blocks.h"

/* What is projected from the hidden state, in the order of lks_delta_args. */
typedef enum {
    QUERIES,
    KEYS,
    VALUES,
    Z,
    B,
    A,
    SIGNALS,
} delta_signal;

/* The rows that one key head has of signals [first, end). */
static int rows_of(lks_delta_shape shape, int first, int end) {
    int served = shape.value_heads / shape.key_heads;
    int values = served * shape.value_dim;
    const int rows[SIGNALS] = {shape.key_dim, shape.key_dim, values, values, served, served};
    int sum = 0;
    for (int signal = first; signal < end; signal++) {
        sum += rows[signal];
    }
    return sum;
}

/* Where some key heads' rows of a signal are, in a tensor that has all heads of one signal before
 * the next, from the signal `first` on. */
static lks_range flat_rows(lks_delta_shape shape, lks_range heads, int first, int signal) {
    int own = rows_of(shape, signal, signal + 1);
    return (lks_range){shape.key_heads * rows_of(shape, first, signal) + heads.first * own,
                       heads.count * own};
}

static lks_part locate(const lks_delta_description *delta, int signal, int head) {
    static const lks_tensor_role roles[SIGNALS] = {LKS_TENSOR_DELTA_INPUT, LKS_TENSOR_DELTA_INPUT,
                                                   LKS_TENSOR_DELTA_INPUT, LKS_TENSOR_DELTA_Z,
                                                   LKS_TENSOR_DELTA_B,     LKS_TENSOR_DELTA_A};
    lks_delta_shape shape = delta->shape;
    if (!delta->grouped) {
        int first = signal < Z ? QUERIES : signal;
        return (lks_part){roles[signal], flat_rows(shape, (lks_range){head, 1}, first, signal), 0};
    }
    int first = signal < B ? QUERIES : B;
    int end = signal < B ? B : SIGNALS;
    lks_range rows = {head * rows_of(shape, first, end) + rows_of(shape, first, signal),
                      rows_of(shape, signal, signal + 1)};
    return (lks_part){roles[first], rows, 0};
}

/* This rank's rows of signals [first, end). */
static lks_projection stack_signals(lks_placer *placer, const lks_delta_description *delta,
                                    lks_tensor_format format, int first, int end) {
    lks_range heads = placer->model->shard.delta_heads;
    lks_parts parts = {0};
    for (int signal = first; signal < end; signal++) {
        for (int head = heads.first; head < heads.first + heads.count; head++) {
            LKS_PUSH(&parts, locate(delta, signal, head));
        }
    }
    int height = heads.count * rows_of(delta->shape, first, end);
    int padding = (int)lks_round_up(height, LKS_MATRIX_ROW_ALIGNMENT) - height;
    LKS_PUSH(&parts, (lks_part){.padded = padding});
    lks_projection stack = lks_stack_rows(placer, format, parts.items, (int)parts.count);
    free(parts.items);
    return stack;
}

static lks_delta_weights place_rule(lks_placer *placer, lks_delta_shape shape) {
    lks_range heads = placer->model->shard.delta_heads;
    lks_part taps[Z];
    for (int signal = QUERIES; signal < Z; signal++) {
        lks_range channels = flat_rows(shape, heads, QUERIES, signal);
        taps[signal] = (lks_part){LKS_TENSOR_DELTA_CONVOLUTION,
                                  {channels.first * shape.taps, channels.count * shape.taps},
                                  0};
    }
    lks_range value_heads = flat_rows(shape, heads, B, B);
    lks_delta_weights weights;
    weights.convolution = lks_stack_vectors(placer, taps, LKS_LENGTH(taps));
    weights.log_rates =
        lks_stack_vectors(placer, &(lks_part){LKS_TENSOR_DELTA_LOG_RATES, value_heads, 0}, 1);
    weights.step_biases =
        lks_stack_vectors(placer, &(lks_part){LKS_TENSOR_DELTA_STEP_BIASES, value_heads, 0}, 1);
    weights.norm = lks_whole_vector(placer, LKS_TENSOR_DELTA_NORM, shape.value_dim);
    return weights;
}

static lks_range values_of(const lks_shard *shard, const void *description) {
    const lks_delta_description *delta = description;
    return flat_rows(delta->shape, shard->delta_heads, VALUES, VALUES);
}

/* b and a are always BF16, so they join the other signals' matrix only if that is. */
static bool has_one_matrix(const lks_delta_description *delta) {
    return !lks_is_quantised(delta->input_format.dtype);
}

lks_recurrent_weights lks_place_delta(lks_placer *placer, const lks_delta_description *delta) {
    lks_recurrent_weights weights = {0};
    weights.norm =
        lks_whole_vector(placer, LKS_TENSOR_ATTENTION_NORM, placer->model->architecture->hidden);
    weights.input = stack_signals(placer, delta, delta->input_format, QUERIES,
                                  has_one_matrix(delta) ? SIGNALS : B);
    if (!has_one_matrix(delta)) {
        weights.gates =
            stack_signals(placer, delta, (lks_tensor_format){.dtype = LKS_BF16}, B, SIGNALS);
    }
    weights.rule = place_rule(placer, delta->shape);
    weights.output = lks_cut_columns(placer, delta->output_format,
                                     (lks_cut){LKS_TENSOR_DELTA_OUTPUT, values_of, delta, 1});
    return weights;
}

static lks_bf16 *project(lks_pass *pass, const lks_batch *batch, const lks_projection *projection,
                         lks_activations input) {
    lks_bf16 *output =
        LKS_TAKE(&pass->workspace, lks_bf16, (size_t)batch->tokens * projection->weight.rows);
    lks_project(pass, batch, projection, input, output);
    return output;
}

void lks_recur(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer) {
    const lks_architecture *architecture = pass->model->architecture;
    const lks_delta_description *delta = &architecture->layers[layer].delta;
    const lks_recurrent_weights *weights = &pass->model->layers[layer].recurrent;
    lks_join(pass, batch, stream, weights->norm, LKS_UNQUANTISED); /* for b and a */
    lks_activations mixed =
        lks_take_input(pass, LKS_UNQUANTISED, batch->tokens, weights->output.weight.columns);
    lks_delta_args rule = {
        .projected = project(pass, batch, &weights->input, stream->normed),
        .stride = weights->input.weight.rows,
        .weights = weights->rule,
        .epsilon = architecture->norm_epsilon,
        .output = mixed.values,
        .states = lks_cache_states_of_layer(&pass->state->cache, layer),
        .shape = pass->state->cache.delta,
        .work = &batch->delta,
    };
    if (has_one_matrix(delta)) {
        rule.b = rule.projected + (size_t)rule.shape.key_heads * rows_of(delta->shape, QUERIES, B);
        rule.gate_stride = rule.stride;
    } else {
        rule.b = project(pass, batch, &weights->gates, stream->normed);
        rule.gate_stride = weights->gates.weight.rows;
    }
    rule.a = rule.b + rule.shape.value_heads;
    rule.scratch = lks_delta_scratch_take(&rule.shape, batch->tokens, &pass->workspace);
    LKS_RUN(pass, delta_rule, &rule);
    lks_project(pass, batch, &weights->output, mixed, stream->partial);
}
