#include "rank/models/blocks/stream.h"

lks_stream lks_take_stream(lks_pass *pass, const lks_batch *batch) {
    int hidden = pass->model->architecture->hidden;
    size_t values = (size_t)batch->tokens * hidden;
    size_t scales = (size_t)batch->tokens * lks_scales_for(LKS_QUANTISE_PER_GROUP, hidden);
    lks_stream stream = {0};
    stream.normed.values = LKS_TAKE(&pass->shared, lks_bf16, values);
    stream.normed_scales = LKS_TAKE(&pass->shared, float, scales);
    stream.partial = LKS_TAKE(&pass->shared, lks_bf16, values);
    stream.residual = LKS_TAKE(&pass->workspace, lks_bf16, values);
    if (pass->model->architecture->layers[0].post_norms) {
        stream.result = LKS_TAKE(&pass->shared, lks_bf16, values);
    }
    return stream;
}

void lks_look_up(lks_pass *pass, const lks_batch *batch, lks_matrix table, lks_bf16 *output) {
    const lks_shard *shard = &pass->model->shard;
    lks_embed_args embed = {
        .tokens = batch->ids,
        .slots = batch->slots,
        .last_tokens = pass->state->last_tokens,
        .table = table,
        .first_token = shard->rank * shard->vocabulary_stride,
        .output = output,
        .count = batch->tokens,
    };
    LKS_RUN(pass, embed, &embed);
}

/* A norm that adds nothing, and leaves its input as it was unless that is the output. */
static lks_add_norm_args plain_norm(const lks_pass *pass, const lks_batch *batch, lks_bf16 *input,
                                    const lks_bf16 *weight, void *output) {
    return (lks_add_norm_args){
        .input = input,
        .residual = input,
        .starts_residual = true,
        .weight = weight,
        .weight_offset = pass->model->architecture->norm_offset,
        .epsilon = pass->model->architecture->norm_epsilon,
        .output = output,
        .tokens = batch->tokens,
        .hidden = pass->model->architecture->hidden,
    };
}

void lks_join(lks_pass *pass, const lks_batch *batch, lks_stream *stream, const lks_bf16 *weight,
              lks_scaling wanted) {
    lks_add_norm_args norm =
        plain_norm(pass, batch, stream->residual, weight, stream->normed.values);
    if (lks_scales_for(wanted.kind, norm.hidden) > 0) {
        wanted.scales = stream->normed_scales;
    }
    norm.quantisation = wanted.kind;
    norm.scales = wanted.scales;
    if (stream->pending != LKS_PENDING_NOTHING) {
        norm.input = stream->pending == LKS_PENDING_TERMS ? stream->partial : stream->result;
        norm.starts_residual = !stream->started;
    }
    if (stream->pending == LKS_PENDING_TERMS) {
        lks_allreduce_norm(pass->group, &norm);
    } else {
        LKS_RUN(pass, add_norm, &norm);
    }
    stream->normed.scaling = wanted;
    stream->pending = LKS_PENDING_TERMS;
    stream->started = true;
}

void lks_settle(lks_pass *pass, const lks_batch *batch, lks_stream *stream, const lks_bf16 *scale) {
    lks_blend_args blend = {
        .first = stream->residual,
        .first_weight = 1,
        .second = stream->pending == LKS_PENDING_RESULT ? stream->result : NULL,
        .second_weight = 1,
        .scale = scale,
        .output = stream->residual,
        .count = (size_t)batch->tokens * pass->model->architecture->hidden,
    };
    LKS_RUN(pass, blend, &blend);
    stream->pending = LKS_PENDING_NOTHING;
}

void lks_post_norm(lks_pass *pass, const lks_batch *batch, lks_stream *stream,
                   const lks_bf16 *weight) {
    if (stream->pending == LKS_PENDING_TERMS) {
        lks_sum_normed(pass, batch, stream, weight, stream->result);
    } else {
        lks_normalise(pass, batch, stream->result, weight, stream->result);
    }
    stream->pending = LKS_PENDING_RESULT;
}

void lks_sum_normed(lks_pass *pass, const lks_batch *batch, const lks_stream *stream,
                    const lks_bf16 *weight, lks_bf16 *output) {
    lks_add_norm_args norm = plain_norm(pass, batch, stream->partial, weight, output);
    size_t before = pass->workspace.used;
    /* Peers may still be reading the terms, so the sum cannot be left there. */
    norm.residual = LKS_TAKE(&pass->workspace, lks_bf16, (size_t)norm.tokens * norm.hidden);
    lks_allreduce_norm(pass->group, &norm);
    pass->workspace.used = before;
}

void lks_normalise(lks_pass *pass, const lks_batch *batch, lks_bf16 *input, const lks_bf16 *weight,
                   lks_bf16 *output) {
    lks_add_norm_args norm = plain_norm(pass, batch, input, weight, output);
    LKS_RUN(pass, add_norm, &norm);
}

lks_activations lks_take_input(lks_pass *pass, lks_scaling wanted, size_t tokens, int width) {
    if (lks_scales_for(wanted.kind, width) > 0) {
        wanted.scales =
            LKS_TAKE(&pass->workspace, float, tokens *lks_scales_for(wanted.kind, width));
    }
    size_t value_bytes = wanted.kind ? sizeof(lks_fp8) : sizeof(lks_bf16);
    return (lks_activations){lks_arena_take(&pass->workspace, value_bytes * tokens * width),
                             wanted};
}

static lks_activations as_wanted(lks_pass *pass, lks_activations input, lks_scaling wanted,
                                 int tokens, int width) {
    if (input.scaling.kind == wanted.kind) {
        return input;
    }
    lks_activations output = lks_take_input(pass, wanted, tokens, width);
    lks_quantise_args quantise = {.input = input.values,
                                  .output = output.values,
                                  .scaling = output.scaling,
                                  .tokens = tokens,
                                  .width = width};
    LKS_RUN(pass, quantise, &quantise);
    return output;
}

lks_linear_args lks_product(lks_pass *pass, const lks_projection *projection, lks_activations input,
                            int tokens) {
    lks_scaling wanted = lks_is_adapted(projection) ? projection->base_input : projection->input;
    input = as_wanted(pass, input, wanted, tokens, projection->weight.columns);
    return (lks_linear_args){.input = input.values,
                             .input_scaling = input.scaling,
                             .weight = projection->weight,
                             .bias = projection->bias,
                             .tokens = tokens};
}

static void project_in_tree(lks_pass *pass, const lks_projection *projection,
                            const lks_linear_args *whole) {
    int terms = projection->leaf_count > 1 ? projection->leaf_count : 0;
    size_t values = (size_t)terms * whole->tokens * whole->weight.rows;
    lks_tree_linear_args tree = {
        .input = whole->input,
        .input_scaling = whole->input_scaling,
        .weights = projection->leaves,
        .count = projection->leaf_count,
        .bias = whole->bias,
        .scratch = LKS_TAKE(&pass->workspace, lks_bf16, values),
        .output = whole->output,
        .tokens = whole->tokens,
    };
    LKS_RUN(pass, tree_linear, &tree);
}

/* The arguments that add the adapters' terms to the weight's `products`. */
static lks_adapt_args adaptation(lks_pass *pass, const lks_batch *batch,
                                 const lks_projection *projection, const lks_bf16 *input,
                                 lks_bf16 *products) {
    size_t scratch_bytes = lks_adapt_scratch_bytes(&projection->adapters, batch->tokens);
    return (lks_adapt_args){
        .input = input,
        .products = products,
        .stack = projection->adapters,
        .tiles = batch->adapter_tiles,
        .tile_count = batch->adapter_tile_count,
        .scratch = lks_arena_take(&pass->workspace, scratch_bytes),
        .tokens = batch->tokens,
        .columns = projection->weight.columns,
        .rows = projection->weight.rows,
    };
}

void lks_project_gated(lks_pass *pass, const lks_batch *batch, const lks_projection *projection,
                       lks_activations input, lks_gate_kind gate, lks_activations output) {
    lks_linear_args linear = lks_product(pass, projection, input, batch->tokens);
    lks_bf16 *products =
        LKS_TAKE(&pass->workspace, lks_bf16, (size_t)batch->tokens * linear.weight.rows);
    if (lks_is_adapted(projection)) {
        lks_adapt_args adapt = adaptation(pass, batch, projection, input.values, products);
        adapt.gate = gate;
        adapt.gated = output.values;
        linear.output = products;
        LKS_RUN(pass, linear, &linear);
        LKS_RUN(pass, adapt, &adapt);
        return;
    }
    linear.gate = gate;
    linear.scratch = products;
    linear.output = output.values;
    linear.output_scaling = output.scaling;
    LKS_RUN(pass, linear, &linear);
}

void lks_project(lks_pass *pass, const lks_batch *batch, const lks_projection *projection,
                 lks_activations input, lks_bf16 *output) {
    lks_linear_args linear = lks_product(pass, projection, input, batch->tokens);
    linear.output = output;
    if (projection->leaf_count) {
        project_in_tree(pass, projection, &linear);
    } else {
        LKS_RUN(pass, linear, &linear);
    }
    if (lks_is_adapted(projection)) {
        lks_adapt_args adapt = adaptation(pass, batch, projection, input.values, output);
        LKS_RUN(pass, adapt, &adapt);
    }
}
