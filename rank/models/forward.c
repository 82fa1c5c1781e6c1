#include "rank/models/forward.h"

#include "rank/models/blocks/blocks.h"
#include "rank/vision/encoder.h"

/* By the architecture and not by a rank's shard, since all ranks must run the same layers. */
static bool repeats_a_kind(const lks_architecture *architecture, int layer) {
    for (int earlier = 0; earlier < layer; earlier++) {
        if (lks_layers_alike(&architecture->layers[earlier], &architecture->layers[layer])) {
            return true;
        }
    }
    return false;
}

static void embed(lks_pass *pass, const lks_batch *batch, lks_stream *stream) {
    const lks_architecture *architecture = pass->model->architecture;
    lks_look_up(pass, batch, pass->model->embedding, stream->partial);
    lks_embed_images(pass, batch, stream);
    if (architecture->scaled_embedding) {
        lks_blend_args scaling = {.first = stream->partial,
                                  .first_weight = lks_embedding_scale(architecture->hidden),
                                  .output = stream->residual,
                                  .count = (size_t)batch->tokens * architecture->hidden};
        lks_allreduce(pass->group, stream->partial, batch->tokens);
        LKS_RUN(pass, blend, &scaling);
        stream->pending = LKS_PENDING_NOTHING;
        stream->started = true;
    }
    if (architecture->layer_inputs.width > 0) {
        stream->layer_inputs = lks_make_layer_inputs(pass, batch, stream);
    }
}

/* Leaves the workspace as it was. */
static void run_layer(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer) {
    const lks_architecture *architecture = pass->model->architecture;
    const lks_layer_description *description = &architecture->layers[layer];
    const lks_layer_weights *weights = &pass->model->layers[layer];
    size_t between_blocks = pass->workspace.used;
    (description->mixer == LKS_MIXER_DELTA ? lks_recur : lks_attend)(pass, batch, stream, layer);
    pass->workspace.used = between_blocks;
    if (description->post_norms) {
        lks_post_norm(pass, batch, stream, weights->mixer_post_norm);
    }

    if (description->feed_forward.experts) {
        lks_mix_experts(pass, batch, stream, layer);
    } else {
        lks_feed_forward(pass, batch, stream, layer);
    }
    pass->workspace.used = between_blocks;
    if (description->post_norms) {
        lks_post_norm(pass, batch, stream, weights->feed_forward_post_norm);
    }

    if (architecture->layer_inputs.width > 0) {
        lks_add_layer_input(pass, batch, stream, layer);
    }
    if (description->scaled) {
        lks_settle(pass, batch, stream, weights->scale);
    }
    pass->workspace.used = between_blocks;
}

/* Returns the final hidden state, [tokens, hidden], and leaves the workspace as it was. */
static const lks_bf16 *run_layers(lks_pass *pass, const lks_batch *batch) {
    const lks_weights *model = pass->model;
    size_t outside = pass->workspace.used;
    lks_stream stream = lks_take_stream(pass, batch);
    embed(pass, batch, &stream);
    for (int layer = 0; layer < model->architecture->layer_count; layer++) {
        if (!pass->rehearsal || !repeats_a_kind(model->architecture, layer)) {
            run_layer(pass, batch, &stream, layer);
            lks_add_image_features(pass, batch, &stream, layer);
        }
    }
    lks_join(pass, batch, &stream, model->final_norm, LKS_UNQUANTISED);
    pass->workspace.used = outside;
    return stream.normed.values;
}

float *lks_forward(lks_pass *pass, const lks_batch *batch) {
    const lks_matrix *head = &pass->model->head.weight;
    size_t outside = pass->shared.used;
    lks_gather_args gather = {.input = run_layers(pass, batch),
                              .rows = batch->sources,
                              .count = batch->rows,
                              .width = head->columns};
    gather.output = LKS_TAKE(&pass->workspace, lks_bf16, (size_t)batch->rows * head->columns);
    LKS_RUN(pass, gather, &gather);
    pass->shared.used = outside;

    lks_activations sources = {.values = gather.output};
    lks_linear_args logits = lks_product(pass, &pass->model->head, sources, batch->rows);
    logits.output = LKS_TAKE(&pass->workspace, float, (size_t)batch->rows * head->rows);
    logits.output_dtype = LKS_F32;
    LKS_RUN(pass, linear, &logits);
    lks_cap_args cap = {.values = logits.output,
                        .count = (size_t)batch->rows * head->rows,
                        .limit = pass->model->architecture->logit_cap};
    if (cap.limit > 0) {
        LKS_RUN(pass, cap, &cap);
    }
    return logits.output;
}
