/* One rank's weights, as the forward pass wants them: projections that read the same input are
 * stacked into one matrix, and widths are padded with zeros. */
#pragma once

#include "base/arena.h"
#include "kernels/device.h"
#include "moe_ep/layer.h"
#include "rank/models/adapters.h"
#include "rank/models/shard.h"
#include "rank/vision/tower_weights.h"
#include "weights/model_file.h"

/* A norm or bias that the model lacks is NULL. So is the bias of a matrix split by columns on all
 * ranks but the first, since the ranks' products are summed. */
typedef struct {
    lks_matrix weight;
    lks_bf16 *bias;
    lks_scaling input; /* how the product wants it; it has scales only if they are static */
    /* In a tree, a matrix split by columns is kept as these, and `weight` has only its shape. */
    lks_matrix leaves[LKS_LEAVES];
    int leaf_count;
    /* Adapters want BF16, so if any changes it, the weight's own wish is kept here. */
    lks_adapted_stack adapters;
    lks_scaling base_input;
} lks_projection;

static inline bool lks_is_adapted(const lks_projection *projection) {
    return projection->adapters.most_rank > 0;
}

typedef struct {
    lks_bf16 *norm, *query_norm, *key_norm, *sinks;
    lks_projection qkv, gate, output;
} lks_attention_weights;

typedef struct {
    lks_bf16 *norm;
    lks_projection input, output;
    lks_projection gates; /* b and a, unless they are in `input` */
    lks_delta_weights rule;
} lks_recurrent_weights;

typedef struct {
    lks_projection gate_up, down;
} lks_dense_weights;

typedef struct {
    lks_bf16 *norm;
    lks_dense_weights dense;
    lks_projection shared_gate;
    lks_expert_layer experts; /* in its place or beside it, in a layer that has them */
    lks_bf16 *router_norm, *experts_norm, *experts_post_norm, *shared_post_norm;
} lks_feed_forward_weights;

/* What all layers' own inputs are made from, and what one layer does with its own. */
typedef struct {
    lks_matrix table;
    lks_projection projection;
    lks_bf16 *norm;
} lks_layer_input_sources;

typedef struct {
    lks_projection gate, output;
    lks_bf16 *post_norm;
} lks_layer_input_weights;

typedef struct {
    lks_attention_weights attention;
    lks_recurrent_weights recurrent; /* in its place, in a delta layer */
    lks_feed_forward_weights feed_forward;
    lks_layer_input_weights input;
    lks_bf16 *mixer_post_norm, *feed_forward_post_norm, *scale;
} lks_layer_weights;

/* A slice of a stored tensor, and where it goes on the device. A vector is a matrix of one row. */
typedef struct {
    lks_tensor_spec spec;
    lks_slice slice;
    lks_matrix target;
    int first_row;
} lks_piece;

typedef struct {
    float *target;
    float value;
} lks_static_scale;

typedef struct {
    const lks_architecture *architecture;
    lks_shard shard;
    lks_matrix embedding;
    lks_projection head;
    lks_bf16 *final_norm;
    lks_layer_input_sources layer_inputs;
    float *frequencies[LKS_ATTENTION_KINDS];
    lks_layer_weights *layers;
    lks_tower_weights tower;
    LKS_ARRAY(lks_piece) pieces;
    LKS_ARRAY(lks_matrix) matrices;
    LKS_ARRAY(lks_static_scale) scales;
    lks_adapter_places adapters;
} lks_weights;

/* Gives every weight its place in `memory`, which is zeroed or only counts. Unless the device
 * `multiplies_fp8`, every product wants BF16. */
lks_weights lks_weights_place(const lks_architecture *architecture, lks_shard shard,
                              bool multiplies_fp8, lks_arena *memory);
void lks_weights_release(lks_weights *model);

/* Fills the places from `file`, or with dummy weights if it is NULL. */
bool lks_weights_load(const lks_weights *model, const lks_model_file *file, lks_device *device,
                      int threads, lks_error *error);
