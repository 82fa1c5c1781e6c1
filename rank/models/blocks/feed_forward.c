/* A dense, gated feed-forward, split among ranks by its width. */
#include "rank/models/blocks/blocks.h"

static lks_range width_of(const lks_shard *shard, const void *layer) {
    return lks_shard_width(layer, shard->rank, shard->ranks);
}

lks_dense_weights lks_place_dense(lks_placer *placer, const lks_feed_forward_description *layer) {
    lks_range width = width_of(&placer->model->shard, layer);
    int padded = (int)lks_round_up(width.count, LKS_MATRIX_ROW_ALIGNMENT);
    const lks_part matrices[] = {{LKS_TENSOR_GATE, width, padded}, {LKS_TENSOR_UP, width, padded}};
    const lks_part biases[] = {{LKS_TENSOR_GATE_BIAS, width, padded},
                               {LKS_TENSOR_UP_BIAS, width, padded}};
    lks_dense_weights weights;
    weights.gate_up = lks_stack_rows(placer, layer->gate_up_format, matrices, LKS_LENGTH(matrices));
    weights.gate_up.bias = lks_stack_vectors(placer, biases, LKS_LENGTH(biases));
    weights.down =
        lks_cut_columns(placer, layer->down_format,
                        (lks_cut){LKS_TENSOR_DOWN, width_of, layer, LKS_MATRIX_ROW_ALIGNMENT});
    weights.down.bias = lks_summed_bias(placer, LKS_TENSOR_DOWN_BIAS);
    return weights;
}

void lks_run_dense(lks_pass *pass, const lks_batch *batch, int layer, lks_activations input,
                   lks_bf16 *output) {
    const lks_feed_forward_weights *weights = &pass->model->layers[layer].feed_forward;
    size_t tokens = batch->tokens;
    bool can_quantise = lks_is_quantised(weights->dense.gate_up.weight.dtype) &&
                        !lks_is_adapted(&weights->dense.gate_up);
    lks_activations gated =
        lks_take_input(pass, can_quantise ? weights->dense.down.input : LKS_UNQUANTISED, tokens,
                       weights->dense.down.weight.columns);
    lks_gate_kind gate = lks_dense_of(&pass->model->architecture->layers[layer])->gate;
    lks_project_gated(pass, batch, &weights->dense.gate_up, input, gate, gated);
    lks_project(pass, batch, &weights->dense.down, gated, output);
}

void lks_feed_forward(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer) {
    const lks_feed_forward_weights *weights = &pass->model->layers[layer].feed_forward;
    lks_join(pass, batch, stream, weights->norm, weights->dense.gate_up.input);
    lks_run_dense(pass, batch, layer, stream->normed, stream->partial);
}
