#include "rank/models/weights.h"

#include "base/memory.h"
#include "rank/models/blocks/blocks.h"
#include "rank/vision/encoder.h"

static lks_feed_forward_weights place_feed_forward(lks_placer *placer,
                                                   const lks_layer_description *layer) {
    int hidden = placer->model->architecture->hidden;
    lks_feed_forward_weights weights = {0};
    weights.norm = lks_whole_vector(placer, LKS_TENSOR_FEED_FORWARD_NORM, hidden);
    if (lks_dense_of(layer)->width > 0) {
        weights.dense = lks_place_dense(placer, lks_dense_of(layer));
    }
    if (layer->gates_shared_expert) {
        lks_part row = {LKS_TENSOR_SHARED_GATE, {0, 1}, LKS_MATRIX_ROW_ALIGNMENT};
        weights.shared_gate.weight = lks_plain_rows(placer, row);
    }
    if (layer->feed_forward.experts) {
        weights.experts = lks_place_mixture(placer, &layer->feed_forward);
    }
    weights.router_norm = lks_whole_vector(placer, LKS_TENSOR_ROUTER_NORM, hidden);
    weights.experts_norm = lks_whole_vector(placer, LKS_TENSOR_EXPERTS_NORM, hidden);
    weights.experts_post_norm = lks_whole_vector(placer, LKS_TENSOR_EXPERTS_POST_NORM, hidden);
    weights.shared_post_norm = lks_whole_vector(placer, LKS_TENSOR_SHARED_POST_NORM, hidden);
    return weights;
}

static void place_layer(lks_placer *placer, lks_layer_weights *weights) {
    const lks_architecture *architecture = placer->model->architecture;
    const lks_layer_description *layer = &architecture->layers[placer->layer];
    int hidden = architecture->hidden;
    if (layer->mixer == LKS_MIXER_DELTA) {
        weights->recurrent = lks_place_delta(placer, &layer->delta);
    } else {
        weights->attention = lks_place_attention(placer, &layer->attention);
    }
    weights->mixer_post_norm = lks_whole_vector(placer, LKS_TENSOR_ATTENTION_POST_NORM, hidden);
    weights->feed_forward = place_feed_forward(placer, layer);
    weights->feed_forward_post_norm =
        lks_whole_vector(placer, LKS_TENSOR_FEED_FORWARD_POST_NORM, hidden);
    if (architecture->layer_inputs.width > 0) {
        weights->input = lks_place_layer_input(placer);
    }
    weights->scale = lks_whole_vector(placer, LKS_TENSOR_LAYER_SCALE, 1);
}

lks_weights lks_weights_place(const lks_architecture *architecture, lks_shard shard,
                              bool multiplies_fp8, lks_arena *memory) {
    lks_weights model = {
        .architecture = architecture,
        .shard = shard,
        .layers = LKS_NEW(lks_layer_weights, architecture->layer_count),
    };
    for (int kind = 0; kind < LKS_ATTENTION_KINDS; kind++) {
        model.frequencies[kind] = LKS_TAKE(memory, float, architecture->rotary[kind].pairs);
    }
    lks_placer placer = {.model = &model, .memory = memory, .multiplies_fp8 = multiplies_fp8};
    lks_part vocabulary = {LKS_TENSOR_EMBEDDING, shard.vocabulary, shard.vocabulary_stride};
    model.embedding = lks_plain_rows(&placer, vocabulary);
    vocabulary.role = LKS_TENSOR_HEAD;
    model.head = architecture->tied_head
                     ? (lks_projection){.weight = model.embedding}
                     : lks_stack_rows(&placer, architecture->head_format, &vocabulary, 1);
    model.final_norm = lks_whole_vector(&placer, LKS_TENSOR_FINAL_NORM, architecture->hidden);
    if (architecture->layer_inputs.width > 0) {
        model.layer_inputs = lks_place_layer_input_sources(&placer);
    }

    for (; placer.layer < architecture->layer_count; placer.layer++) {
        place_layer(&placer, &model.layers[placer.layer]);
    }
    model.tower = lks_place_tower(&placer);
    return model;
}

void lks_weights_release(lks_weights *model) {
    free(model->layers);
    free(model->tower.blocks);
    free(model->pieces.items);
    free(model->matrices.items);
    free(model->scales.items);
    free(model->adapters.pieces.items);
    free(model->adapters.entries.items);
    *model = (lks_weights){0};
}
