/* A model as data: what its family's file makes of config.json, and the one forward pass reads. */
#pragma once

#include "kernels/delta_work.h"
#include "kernels/ops.h"
#include "rank/vision/tower.h"
#include "weights/adapter.h"
#include "weights/assets.h"
#include "weights/tensor.h"

enum {
    /* The least unit in which ranks split a feed-forward's width; see lks_width_block. */
    LKS_WIDTH_BLOCK = 64,
    /* Layers of one kind have the same heads and rotary positions, and layers with the same window
     * are of one kind. Most models have only kind 0. */
    LKS_ATTENTION_KINDS = 2,
};

/* Formats are those of stacks: query, key and value share one, as do gate and up, and all the
 * matrices of a layer's experts but for input_scale. A stack's input_scale is the largest of its
 * parts'. Embeddings, routers, norms and biases are always BF16. */

typedef struct {
    int kind;
    int heads, kv_heads, head_dim;
    float scale;
    int window; /* 0 for full attention */
    bool head_norms, qkv_bias, output_bias;
    bool sinks;
    bool gated; /* each query is followed by a gate, whose sigmoid multiplies the head's output */
    bool value_norm;     /* of each head, without a weight */
    bool keys_as_values; /* values are made by the keys' matrix */
    bool borrows;        /* it makes only queries, and reads the cache of the layer `lender` */
    int lender;
    /* Ranks may cut the output's columns only between groups, which a head may be narrower than. */
    lks_tensor_format qkv_format, output_format;
    float key_scale, value_scale; /* for a quantised cache: the checkpoint's, or 1 */
} lks_attention_description;

/* The gated delta rule, which keeps a state of fixed size in place of keys and values. */
typedef struct {
    lks_delta_shape shape;
    bool grouped; /* q, k, v and z are one tensor, and b and a another, each ordered by key head */
    lks_tensor_format input_format, output_format; /* b and a are always BF16 */
} lks_delta_description;

typedef struct {
    int width; /* with experts, that of one */
    lks_gate_kind gate;
    bool bias;   /* on gate, up and down; with experts, on each one's */
    int experts; /* 0 for a dense layer */
    int top_k;
    bool renormalise; /* the weights of a token's experts sum to 1 */
    bool router_bias;
    /* The router, the experts and the shared expert each norm their input, the latter two also
     * their result, and each expert has a scale. */
    bool own_norms;
    lks_tensor_format gate_up_format, down_format;
} lks_feed_forward_description;

/* Ranks split the width in units of this, and the file stores it so. */
static inline int lks_width_block(const lks_feed_forward_description *feed_forward) {
    return (int)lks_max(LKS_WIDTH_BLOCK, feed_forward->down_format.group);
}

/* What carries information from token to token. */
typedef enum {
    LKS_MIXER_ATTENTION,
    LKS_MIXER_DELTA,
} lks_mixer;

typedef struct {
    lks_mixer mixer;
    lks_attention_description attention; /* the other mixer's description is all zero */
    lks_delta_description delta;
    lks_feed_forward_description feed_forward;
    lks_feed_forward_description shared_expert; /* a dense one beside the experts, or all zero */
    bool gates_shared_expert; /* by the sigmoid of one more product for each token */
    bool post_norms;          /* a block's result is normed before it is added to the residual */
    bool scaled;              /* the layer ends by multiplying the residual by a weight */
} lks_layer_description;

/* The layer's feed-forward that all tokens pass through; of width 0 if it has only experts. */
static inline const lks_feed_forward_description *lks_dense_of(const lks_layer_description *layer) {
    return layer->feed_forward.experts ? &layer->shared_expert : &layer->feed_forward;
}

/* Whether their matrices have the same shapes and formats. */
bool lks_layers_alike(const lks_layer_description *a, const lks_layer_description *b);

/* An embedding of each token for each layer, which gates a third block there. */
typedef struct {
    int width;      /* 0 for none */
    int vocabulary; /* at least the model's */
} lks_layer_inputs_description;

/* What multiplies an embedding that is scaled. Models are trained with it rounded. */
static inline float lks_embedding_scale(int width) {
    return lks_from_bf16(lks_to_bf16(sqrtf((float)width)));
}

typedef struct {
    int pairs;                    /* a head's elements after twice as many do not turn */
    float *frequencies;           /* [pairs], with any scaling applied */
    float magnitude;              /* multiplies cos and sin */
    lks_rotary_sections sections; /* for the tokens of images */
} lks_rotary;

typedef struct lks_family lks_family;

/* All delta layers have one shape, and all layers with experts the same number and top_k. */
typedef struct {
    const lks_family *family;
    const char *model_type;
    const char *prefix; /* of tensor names: "model", or "model.language_model" beside towers */
    int vocabulary, hidden, max_positions;
    float norm_epsilon;
    float norm_offset; /* added to the weights of all norms but the delta rule's own */
    bool tied_head;
    bool scaled_embedding;
    float logit_cap; /* 0 for none */
    lks_layer_inputs_description layer_inputs;
    lks_tensor_format head_format; /* BF16 if it is tied */
    lks_dtype cache_dtype;         /* what the checkpoint asks for its keys and values */
    lks_rotary rotary[LKS_ATTENTION_KINDS];
    lks_tower tower;
    int layer_count;
    lks_layer_description *layers;
    lks_adapters adapters; /* added after parsing, and freed with the rest */
} lks_architecture;

/* Refuses, by name, a family or a setting that lockstep does not run. Every format is BF16 until
 * lks_architecture_adopt_formats. */
bool lks_architecture_parse(const lks_assets *assets, lks_architecture *architecture,
                            lks_error *error);
void lks_architecture_free(lks_architecture *architecture);

/* The first attention of a kind; all zero if there is none. */
lks_attention_description lks_architecture_attention(const lks_architecture *architecture,
                                                     int kind);

/* The shape of the delta layers, all zero if there are none, and how many of the first `layers`
 * layers are such. */
lks_delta_shape lks_architecture_delta(const lks_architecture *architecture);
int lks_count_delta_layers(const lks_architecture *architecture, int layers);

/* The first feed-forward that has experts; all zero for a dense model. */
lks_feed_forward_description lks_architecture_experts(const lks_architecture *architecture);

/* How many of the first `layers` layers have experts. */
int lks_count_expert_layers(const lks_architecture *architecture, int layers);

typedef enum {
    /* One in a model. */
    LKS_TENSOR_EMBEDDING,
    LKS_TENSOR_FINAL_NORM,
    LKS_TENSOR_HEAD,
    LKS_TENSOR_LAYER_EMBEDDING,
    LKS_TENSOR_LAYER_PROJECTION,
    LKS_TENSOR_LAYER_PROJECTION_NORM,
    /* One in a layer. */
    LKS_TENSOR_ATTENTION_NORM,
    LKS_TENSOR_QUERY,
    LKS_TENSOR_KEY,
    LKS_TENSOR_VALUE,
    LKS_TENSOR_QUERY_BIAS,
    LKS_TENSOR_KEY_BIAS,
    LKS_TENSOR_VALUE_BIAS,
    LKS_TENSOR_QUERY_NORM,
    LKS_TENSOR_KEY_NORM,
    LKS_TENSOR_SINKS, /* [heads] */
    LKS_TENSOR_OUTPUT,
    LKS_TENSOR_OUTPUT_BIAS,
    LKS_TENSOR_DELTA_INPUT,
    LKS_TENSOR_DELTA_Z,
    LKS_TENSOR_DELTA_B,
    LKS_TENSOR_DELTA_A,
    LKS_TENSOR_DELTA_CONVOLUTION,
    LKS_TENSOR_DELTA_LOG_RATES,
    LKS_TENSOR_DELTA_STEP_BIASES,
    LKS_TENSOR_DELTA_NORM,
    LKS_TENSOR_DELTA_OUTPUT,
    LKS_TENSOR_ATTENTION_POST_NORM,
    LKS_TENSOR_FEED_FORWARD_NORM,
    LKS_TENSOR_FEED_FORWARD_POST_NORM,
    LKS_TENSOR_GATE,
    LKS_TENSOR_UP,
    LKS_TENSOR_DOWN,
    LKS_TENSOR_GATE_BIAS,
    LKS_TENSOR_UP_BIAS,
    LKS_TENSOR_DOWN_BIAS,
    LKS_TENSOR_SHARED_GATE, /* [1, hidden] */
    LKS_TENSOR_ROUTER,
    LKS_TENSOR_ROUTER_BIAS,
    LKS_TENSOR_ROUTER_NORM,
    LKS_TENSOR_EXPERT_SCALES,
    LKS_TENSOR_EXPERTS_NORM,
    LKS_TENSOR_EXPERTS_POST_NORM,
    LKS_TENSOR_SHARED_POST_NORM,
    LKS_TENSOR_INPUT_GATE,
    LKS_TENSOR_INPUT_OUTPUT,
    LKS_TENSOR_INPUT_POST_NORM,
    LKS_TENSOR_LAYER_SCALE, /* [1] */
    /* One in an expert. */
    LKS_TENSOR_EXPERT_GATE,
    LKS_TENSOR_EXPERT_UP,
    LKS_TENSOR_EXPERT_DOWN,
    LKS_TENSOR_EXPERT_GATE_BIAS,
    LKS_TENSOR_EXPERT_UP_BIAS,
    LKS_TENSOR_EXPERT_DOWN_BIAS,
    LKS_TENSOR_ROLES,
} lks_tensor_role;

typedef struct {
    lks_tensor_role role;
    int layer, expert;
} lks_tensor_id;

/* Describes a tensor, or returns false if this model has none such (a bias, a tied head). */
bool lks_architecture_tensor(const lks_architecture *architecture, lks_tensor_id id,
                             lks_tensor_spec *spec);

/* Appends every tensor of the model, in the order that the forward pass reads them, and then the
 * tower's. */
void lks_architecture_tensors(const lks_architecture *architecture, lks_tensor_specs *specs);

/* Takes the formats and scales that have been given to those specs. Tensors that are stacked but
 * differ in format are refused by name. */
bool lks_architecture_adopt_formats(lks_architecture *architecture, const lks_tensor_specs *specs,
                                    lks_error *error);
