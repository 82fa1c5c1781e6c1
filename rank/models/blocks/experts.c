/* A mixture of experts; moe_ep/ decides where they live and visits them. */
#include "rank/models/blocks/blocks.h"

/* Each held expert's stacked vectors, one after the other. */
static lks_bf16 *expert_vectors(lks_placer *placer, const lks_part *parts, int count) {
    lks_range held = placer->model->shard.experts.held;
    size_t length = lks_stack_height(parts, count);
    lks_bf16 *vectors = LKS_TAKE(placer->memory, lks_bf16, held.count * length);
    for (int i = 0; i < held.count; i++) {
        placer->expert = held.first + i;
        lks_add_elements(placer, vectors + i * length, parts, count);
    }
    return vectors;
}

static lks_expert_layer place_router(lks_placer *placer,
                                     const lks_feed_forward_description *layer) {
    lks_expert_layer experts = {.placement = placer->model->shard.experts,
                                .gate = layer->gate,
                                .top_k = layer->top_k,
                                .renormalise = layer->renormalise};
    int padded = (int)lks_round_up(layer->experts, LKS_MATRIX_ROW_ALIGNMENT);
    experts.router =
        lks_plain_rows(placer, (lks_part){LKS_TENSOR_ROUTER, {0, layer->experts}, padded});
    experts.router_bias = lks_whole_vector(placer, LKS_TENSOR_ROUTER_BIAS, layer->experts);
    experts.expert_scales = lks_whole_vector(placer, LKS_TENSOR_EXPERT_SCALES, layer->experts);
    experts.temperature = layer->own_norms ? sqrtf((float)experts.router.columns) : 0;
    return experts;
}

lks_expert_layer lks_place_mixture(lks_placer *placer, const lks_feed_forward_description *layer) {
    int hidden = placer->model->architecture->hidden;
    lks_expert_layer experts = place_router(placer, layer);
    lks_range held = experts.placement.held;
    lks_range width =
        lks_shard_width(layer, experts.placement.part, experts.placement.spread.split);
    int padded = (int)lks_round_up(width.count, LKS_MATRIX_ROW_ALIGNMENT);
    const lks_part halves[] = {{LKS_TENSOR_EXPERT_GATE, width, padded},
                               {LKS_TENSOR_EXPERT_UP, width, padded}};
    const lks_part biases[] = {{LKS_TENSOR_EXPERT_GATE_BIAS, width, padded},
                               {LKS_TENSOR_EXPERT_UP_BIAS, width, padded}};
    experts.gate_up =
        lks_new_matrices(placer, layer->gate_up_format, held.count, 2 * padded, hidden);
    experts.down = lks_new_matrices(placer, layer->down_format, held.count, hidden, padded);
    for (int i = 0; i < held.count; i++) {
        placer->expert = held.first + i;
        lks_add_rows(placer, lks_nth_matrix(experts.gate_up, i), halves, LKS_LENGTH(halves));
        lks_add_piece(placer, LKS_TENSOR_EXPERT_DOWN, (lks_slice){{0, hidden}, width},
                      lks_nth_matrix(experts.down, i), 0);
    }
    experts.input = lks_input_scaling(placer, layer->gate_up_format, hidden);
    experts.gated_scale = lks_input_scaling(placer, layer->down_format, padded).scales;
    if (layer->bias) {
        experts.gate_up_bias = expert_vectors(placer, biases, LKS_LENGTH(biases));
    }
    if (layer->bias && width.first == 0 && width.count > 0) {
        lks_part bias = {.role = LKS_TENSOR_EXPERT_DOWN_BIAS, .outputs = {0, hidden}};
        experts.down_bias = expert_vectors(placer, &bias, 1);
    }
    return experts;
}

/* From the stream's normed values, which are BF16, to its terms. */
static void run_experts(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer,
                        const lks_bf16 *router_input) {
    const lks_feed_forward_weights *weights = &pass->model->layers[layer].feed_forward;
    const lks_shard *shard = &pass->model->shard;
    const lks_state *state = pass->state;
    size_t earlier = lks_count_expert_layers(pass->model->architecture, layer);
    lks_expert_step step = {
        .device = pass->device,
        .all2all = pass->all2all,
        .workspace = &pass->workspace,
        .input = stream->normed.values,
        .router_input = router_input,
        .partial = stream->partial,
        .slots = batch->slots,
        .padding_slot = state->padding_slot,
        .tokens = batch->tokens,
        .own = lks_share(batch->tokens, shard->rank, shard->ranks),
        .capacity = (int)lks_divide_up(batch->most_tokens, shard->ranks),
        .counters = state->expert_counters,
        .tally = state->expert_tally + earlier * (shard->experts.held.count + 1),
    };
    lks_run_expert_layer(&weights->experts, &step);
}

/* Each branch's result is normed, and so has to be summed over the ranks by itself. */
static void mix_normed_branches(lks_pass *pass, const lks_batch *batch, lks_stream *stream,
                                int layer) {
    const lks_feed_forward_weights *weights = &pass->model->layers[layer].feed_forward;
    size_t values = (size_t)batch->tokens * pass->model->architecture->hidden;
    size_t shared_before = pass->shared.used, workspace_before = pass->workspace.used;
    lks_bf16 *dense = LKS_TAKE(&pass->shared, lks_bf16, values);
    lks_feed_forward(pass, batch, stream, layer);
    lks_sum_normed(pass, batch, stream, weights->shared_post_norm, dense);
    pass->workspace.used = workspace_before;

    lks_bf16 *router_input = LKS_TAKE(&pass->workspace, lks_bf16, values);
    lks_normalise(pass, batch, stream->residual, weights->router_norm, router_input);
    lks_normalise(pass, batch, stream->residual, weights->experts_norm, stream->normed.values);
    run_experts(pass, batch, stream, layer, router_input);
    lks_sum_normed(pass, batch, stream, weights->experts_post_norm, stream->result);

    lks_blend_args sum = {.first = dense,
                          .first_weight = 1,
                          .second = stream->result,
                          .second_weight = 1,
                          .output = stream->result,
                          .count = values};
    LKS_RUN(pass, blend, &sum);
    stream->pending = LKS_PENDING_RESULT;
    pass->shared.used = shared_before;
}

/* Adds it to the stream's terms. In a tree the two are summed apart, since a rank's sum of both
 * would depend on its share, and the first rank then has the only term. */
static void add_shared_expert(lks_pass *pass, const lks_batch *batch, lks_stream *stream,
                              int layer) {
    const lks_shard *shard = &pass->model->shard;
    const lks_projection *gate = &pass->model->layers[layer].feed_forward.shared_gate;
    int hidden = pass->model->architecture->hidden;
    size_t tokens = batch->tokens;
    size_t shared_before = pass->shared.used;
    lks_bf16 *terms =
        LKS_TAKE(shard->in_tree ? &pass->shared : &pass->workspace, lks_bf16, tokens * hidden);
    lks_bf16 *gates = LKS_TAKE(&pass->workspace, lks_bf16, tokens * gate->weight.rows);
    lks_run_dense(pass, batch, layer, stream->normed, terms);
    lks_project(pass, batch, gate, stream->normed, gates);
    if (shard->in_tree) {
        lks_allreduce(pass->group, terms, batch->tokens);
        lks_allreduce(pass->group, stream->partial, batch->tokens);
    }
    lks_gate_args sum = {.input = gates,
                         .broadcast_stride = gate->weight.rows,
                         .factors = terms,
                         .factor_stride = hidden,
                         .addend = stream->partial,
                         .output = stream->partial,
                         .kind = LKS_GATE_SIGMOID,
                         .tokens = batch->tokens,
                         .width = hidden};
    if (!shard->in_tree || shard->rank == 0) {
        LKS_RUN(pass, gate, &sum);
    } else if (pass->device) {
        pass->device->runtime->zero(pass->device, stream->partial, sizeof *terms * tokens * hidden);
    }
    pass->shared.used = shared_before;
}

void lks_mix_experts(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer) {
    if (pass->model->architecture->layers[layer].feed_forward.own_norms) {
        mix_normed_branches(pass, batch, stream, layer);
        return;
    }
    lks_join(pass, batch, stream, pass->model->layers[layer].feed_forward.norm,
             LKS_UNQUANTISED); /* for the router */
    size_t before = pass->workspace.used;
    run_experts(pass, batch, stream, layer, NULL);
    pass->workspace.used = before;
    if (pass->model->architecture->layers[layer].gates_shared_expert) {
        add_shared_expert(pass, batch, stream, layer);
    }
}
