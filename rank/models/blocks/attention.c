/* Attention over the cache's pages, split among ranks by heads. */
#include "rank/models/blocks/blocks.h"

static lks_range queries_of(const lks_shard *shard, const void *description) {
    const lks_attention_description *attention = description;
    lks_range heads = shard->attention[attention->kind].heads;
    return (lks_range){heads.first * attention->head_dim, heads.count * attention->head_dim};
}

/* This rank's queries, or with an `offset` of 1 the gates that follow each head's. */
static lks_parts query_parts(const lks_shard *shard, const lks_attention_description *attention,
                             int offset) {
    lks_range heads = shard->attention[attention->kind].heads;
    lks_parts parts = {0};
    for (int head = heads.first; attention->gated && head < heads.first + heads.count; head++) {
        lks_range rows = {(2 * head + offset) * attention->head_dim, attention->head_dim};
        LKS_PUSH(&parts, (lks_part){LKS_TENSOR_QUERY, rows, 0});
    }
    if (parts.count == 0) {
        LKS_PUSH(&parts, (lks_part){LKS_TENSOR_QUERY, queries_of(shard, attention), 0});
    }
    return parts;
}

/* Stacks rows of the query, key and value matrices with their biases, and frees the parts. */
static lks_projection stack_with_biases(lks_placer *placer, lks_tensor_format format,
                                        lks_parts parts) {
    lks_projection stack = lks_stack_rows(placer, format, parts.items, (int)parts.count);
    for (size_t i = 0; i < parts.count; i++) {
        parts.items[i].role += LKS_TENSOR_QUERY_BIAS - LKS_TENSOR_QUERY;
    }
    stack.bias = lks_stack_vectors(placer, parts.items, (int)parts.count);
    free(parts.items);
    return stack;
}

lks_attention_weights lks_place_attention(lks_placer *placer,
                                          const lks_attention_description *attention) {
    const lks_shard *shard = &placer->model->shard;
    const lks_head_share *share = &shard->attention[attention->kind];
    int head_dim = attention->head_dim;
    lks_parts parts = query_parts(shard, attention, 0);
    if (!attention->borrows) {
        lks_range keys = {share->kv_heads.first * head_dim, share->kv_heads.count * head_dim};
        /* Reading the keys' matrix twice costs less than a second kind of row would. */
        lks_tensor_role values = attention->keys_as_values ? LKS_TENSOR_KEY : LKS_TENSOR_VALUE;
        LKS_PUSH(&parts, (lks_part){LKS_TENSOR_KEY, keys, 0});
        LKS_PUSH(&parts, (lks_part){values, keys, 0});
    }

    lks_attention_weights weights = {0};
    weights.norm =
        lks_whole_vector(placer, LKS_TENSOR_ATTENTION_NORM, placer->model->architecture->hidden);
    weights.qkv = stack_with_biases(placer, attention->qkv_format, parts);
    if (attention->gated) {
        weights.gate =
            stack_with_biases(placer, attention->qkv_format, query_parts(shard, attention, 1));
    }
    weights.query_norm = lks_whole_vector(placer, LKS_TENSOR_QUERY_NORM, head_dim);
    weights.key_norm = lks_whole_vector(placer, LKS_TENSOR_KEY_NORM, head_dim);
    weights.sinks = lks_stack_vectors(placer, &(lks_part){LKS_TENSOR_SINKS, share->heads, 0}, 1);
    weights.output = lks_cut_columns(placer, attention->output_format,
                                     (lks_cut){LKS_TENSOR_OUTPUT, queries_of, attention, 1});
    weights.output.bias = lks_summed_bias(placer, LKS_TENSOR_OUTPUT_BIAS);
    return weights;
}

static lks_kv_cache scaled_cache(const lks_pass *pass, int layer) {
    const lks_layer_description *layers = pass->model->architecture->layers;
    int owner = layers[layer].attention.borrows ? layers[layer].attention.lender : layer;
    lks_kv_cache cache = lks_layer_cache(pass->state, owner);
    cache.key_scale = layers[owner].attention.key_scale;
    cache.value_scale = layers[owner].attention.value_scale;
    return cache;
}

/* Readies the queries in `qkv`, and puts its keys and values in the cache. */
static void rotate(lks_pass *pass, const lks_batch *batch, lks_bf16 *qkv, int layer) {
    const lks_architecture *architecture = pass->model->architecture;
    const lks_attention_weights *weights = &pass->model->layers[layer].attention;
    const lks_attention_description *description = &architecture->layers[layer].attention;
    int kind = description->kind;
    lks_rotate_args rotation = {
        .qkv = qkv,
        .positions = batch->positions,
        .slots = batch->slots,
        .query_norm = weights->query_norm,
        .key_norm = weights->key_norm,
        .norms_values = description->value_norm,
        .queries_only = description->borrows,
        .epsilon = architecture->norm_epsilon,
        .norm_offset = architecture->norm_offset,
        .unturned = description->head_dim - 2 * architecture->rotary[kind].pairs,
        .frequencies = pass->model->frequencies[kind],
        .places = batch->places,
        .sections = architecture->rotary[kind].sections,
        .magnitude = architecture->rotary[kind].magnitude,
        .cache = scaled_cache(pass, layer),
        .shape = pass->state->attention[kind],
        .tokens = batch->tokens,
    };
    LKS_RUN(pass, rotate, &rotation);
}

/* Returns the heads' outputs, each times the sigmoid of its gate. */
static lks_activations apply_gates(lks_pass *pass, const lks_batch *batch,
                                   const lks_projection *gates, lks_activations input,
                                   const lks_bf16 *outputs) {
    int width = gates->weight.rows;
    lks_activations gated = lks_take_input(pass, LKS_UNQUANTISED, batch->tokens, width);
    lks_project(pass, batch, gates, input, gated.values);
    lks_gate_args gate = {.input = gated.values,
                          .factors = outputs,
                          .factor_stride = width,
                          .output = gated.values,
                          .kind = LKS_GATE_SIGMOID,
                          .tokens = batch->tokens,
                          .width = width};
    LKS_RUN(pass, gate, &gate);
    return gated;
}

void lks_attend(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer) {
    const lks_attention_description *description =
        &pass->model->architecture->layers[layer].attention;
    const lks_attention_weights *weights = &pass->model->layers[layer].attention;
    size_t tokens = batch->tokens;
    lks_bf16 *qkv = LKS_TAKE(&pass->workspace, lks_bf16, tokens * weights->qkv.weight.rows);
    lks_join(pass, batch, stream, weights->norm, weights->qkv.input);
    lks_project(pass, batch, &weights->qkv, stream->normed, qkv);
    rotate(pass, batch, qkv, layer);

    /* Heads are computed apart, so attention cannot find a scale that spans them. */
    lks_scaling wanted = description->gated ? LKS_UNQUANTISED : weights->output.input;
    lks_activations mixed =
        lks_take_input(pass, wanted.kind == LKS_QUANTISE_STATIC ? wanted : LKS_UNQUANTISED, tokens,
                       weights->output.weight.columns);
    const lks_attention_work *work = &batch->attention[description->kind];
    lks_attention_args attention = {
        .qkv = qkv,
        .queries_only = description->borrows,
        .output = mixed.values,
        .output_scale = mixed.scaling.scales,
        .sinks = weights->sinks,
        .cache = scaled_cache(pass, layer),
        .shape = pass->state->attention[description->kind],
        .scale = description->scale,
        .window = description->window,
        .items = work->prefill_items,
        .count = work->prefill_count,
        .sequences = work->decoded_sequences,
        .scratch = pass->state->attention_scratch[description->kind],
    };
    LKS_RUN(pass, prefill_attention, &attention);
    attention.items = work->decode_items;
    attention.count = work->decode_count;
    LKS_RUN(pass, decode_attention, &attention);
    if (description->gated) {
        mixed = apply_gates(pass, batch, &weights->gate, stream->normed, mixed.values);
    }
    lks_project(pass, batch, &weights->output, mixed, stream->partial);
}
