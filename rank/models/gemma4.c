/* Gemma 4: norms on both sides of every block, and sliding and full layers with different heads.
 * The mixture has experts beside its dense feed-forward. The small models give each layer an input
 * of its own, and their last layers make no keys. */
#include <stdlib.h>

#include "rank/models/family.h"

enum {
    FULL,
    SLIDING,
    DEFAULT_LAYERS = 30,
    DEFAULT_PERIOD = 6, /* the last layer of each is full */
};

static int count_layers(lks_config config) {
    return lks_config_integer(config, "num_hidden_layers", DEFAULT_LAYERS, 1, LKS_MAX_LAYERS);
}

static int kind_of(lks_config config, int layer) {
    bool slides = lks_config_has(config, "layer_types") ? lks_layer_type_slides(config, layer)
                                                        : (layer + 1) % DEFAULT_PERIOD != 0;
    return slides && layer < count_layers(config) - 1 ? SLIDING : FULL;
}

/* transformers saves what sets a layer apart under its number, with any count of leading zeros. */
static lks_config own_settings(lks_config config, int layer) {
    lks_config all = lks_config_section(config, "per_layer_config");
    const char *key;
    json_t *value;
    json_object_foreach(all.object, key, value) {
        char *end;
        if (strtol(key, &end, 10) == layer && end > key && !*end) {
            return lks_config_section(all, key);
        }
    }
    return (lks_config){.file = config.file};
}

static void size_heads(lks_config config, int layer, lks_attention_description *attention) {
    if (lks_config_has(config, "per_layer_config")) {
        lks_config own = own_settings(config, layer);
        size_t known = lks_config_has(own, "head_dim") + lks_config_has(own, "num_key_value_heads");
        if (json_object_size(own.object) > known) {
            lks_config_refuse(config, "per_layer_config may set only head_dim and "
                                      "num_key_value_heads");
        }
        attention->head_dim =
            lks_config_integer(own, "head_dim", attention->head_dim, 2, LKS_MAX_HEAD_DIM);
        attention->kv_heads =
            lks_config_integer(own, "num_key_value_heads", attention->kv_heads, 1, LKS_MAX_HEADS);
    } else if (attention->kind == FULL) {
        attention->head_dim =
            lks_config_integer(config, "global_head_dim", 512, 2, LKS_MAX_HEAD_DIM);
        if (attention->keys_as_values) {
            attention->kv_heads = lks_config_integer(config, "num_global_key_value_heads",
                                                     attention->kv_heads, 1, LKS_MAX_HEADS);
        }
    }
}

/* The last layers read the cache of the last layer of their kind that has one. */
static void find_lender(lks_config config, int layer, lks_attention_description *attention) {
    int layers = count_layers(config);
    int owners = layers - lks_config_integer(config, "num_kv_shared_layers", 0, 0, layers);
    if (layer < owners) {
        return;
    }
    int lender = owners - 1;
    while (lender >= 0 && kind_of(config, lender) != attention->kind) {
        lender--;
    }
    if (lender < 0) {
        lks_config_refuse(config, "num_kv_shared_layers leaves layer %d no keys of its type",
                          layer);
    }
    attention->borrows = true;
    attention->lender = lender;
}

static void describe_attention(lks_config config, int layer, lks_attention_description *attention) {
    attention->kind = kind_of(config, layer);
    if (attention->kind == SLIDING) {
        attention->window = lks_config_integer(config, "sliding_window", 512, 1, INT32_MAX);
    } else {
        attention->keys_as_values = lks_config_flag(config, "attention_k_eq_v", false);
    }
    attention->scale = 1;
    attention->head_norms = attention->value_norm = true;
    attention->qkv_bias = attention->output_bias = lks_config_flag(config, "attention_bias", false);
    size_heads(config, layer, attention);
    find_lender(config, layer, attention);
}

static void describe_experts(lks_config config, lks_feed_forward_description *result) {
    result->experts = lks_config_integer(config, "num_experts", 0, 1, LKS_MAX_EXPERTS);
    result->top_k = lks_config_integer(config, "top_k_experts", 0, 1,
                                       (int)lks_min(result->experts, LKS_MAX_TOP_K));
    int old_width = lks_config_integer(config, "expert_intermediate_size", 0, 0, LKS_MAX_WIDTH);
    result->width =
        lks_config_integer(config, "moe_intermediate_size", old_width, 1, LKS_MAX_WIDTH);
    result->renormalise = true;
    result->own_norms = true;
}

static void describe_layer(lks_config config, int layer, lks_layer_description *description) {
    description->post_norms = description->scaled = true;
    describe_attention(config, layer, &description->attention);
    lks_feed_forward_description *feed_forward = &description->feed_forward;
    feed_forward->gate = lks_parse_gate(config, "hidden_activation", "gelu_pytorch_tanh");
    if (description->attention.borrows && lks_config_flag(config, "use_double_wide_mlp", false)) {
        feed_forward->width *= 2;
    }
    if (lks_config_flag(config, "enable_moe_block", false)) {
        description->shared_expert = *feed_forward;
        describe_experts(config, feed_forward);
    }
}

static void describe_model(lks_config config, lks_architecture *architecture) {
    if (strcmp(lks_config_string(config, "use_bidirectional_attention", ""), "all") == 0) {
        lks_config_refuse(config, "use_bidirectional_attention is \"all\", but lockstep runs only "
                                  "causal models");
    }
    architecture->scaled_embedding = true;
    if (lks_config_has(config, "final_logit_softcapping")) {
        architecture->logit_cap = (float)lks_config_positive(config, "final_logit_softcapping", 0);
    }
}

static void describe_model_with_inputs(lks_config config, lks_architecture *architecture) {
    describe_model(config, architecture);
    lks_layer_inputs_description *inputs = &architecture->layer_inputs;
    inputs->width = lks_config_is_null(config, "hidden_size_per_layer_input")
                        ? 0
                        : lks_config_integer(config, "hidden_size_per_layer_input", 256, 0,
                                             LKS_MAX_WIDTH / architecture->layer_count);
    if (inputs->width > 0) {
        inputs->vocabulary = lks_config_integer(config, "vocab_size_per_layer_input", 262144,
                                                architecture->vocabulary, LKS_MAX_VOCABULARY);
    }
}

static void describe_unified_layer(lks_config config, int layer,
                                   lks_layer_description *description) {
    describe_layer(config, layer, description);
    if (description->attention.window && !lks_config_has(config, "sliding_window")) {
        description->attention.window = 1024;
    }
}

static const char ROPE_PARAMETERS[] =
    "{\"sliding_attention\": {\"rope_theta\": 1e4}, \"full_attention\": {\"rope_type\": "
    "\"proportional\", \"partial_rotary_factor\": 0.25, \"rope_theta\": 1e6}}";

#define COMMON(positions)                                                                          \
    .defaults = {.vocabulary = 262144,                                                             \
                 .hidden = 2304,                                                                   \
                 .width = 9216,                                                                    \
                 .layers = DEFAULT_LAYERS,                                                         \
                 .heads = 8,                                                                       \
                 .kv_heads = 4,                                                                    \
                 .head_dim = 256,                                                                  \
                 .max_positions = (positions),                                                     \
                 .tied_head = true,                                                                \
                 .rope_parameters = ROPE_PARAMETERS},                                              \
    .rope_sections = {[FULL] = "full_attention", [SLIDING] = "sliding_attention"},                 \
    .tensor_names = {[LKS_TENSOR_FEED_FORWARD_NORM] = "pre_feedforward_layernorm.weight",          \
                     [LKS_TENSOR_ROUTER] = "router.proj.weight"},                                  \
    .experts_module = "experts"

const lks_family lks_gemma4 = {
    .alone = {"gemma4_text", "Gemma4ForCausalLM"},
    .nested = {"gemma4", "Gemma4ForConditionalGeneration"},
    COMMON(131072),
    .describe_model = describe_model_with_inputs,
    .describe_layer = describe_layer,
};

/* The dense model that takes images and sound without towers. */
const lks_family lks_gemma4_unified = {
    .alone = {"gemma4_unified_text", "Gemma4UnifiedForCausalLM"},
    .nested = {"gemma4_unified", "Gemma4UnifiedForConditionalGeneration"},
    COMMON(262144),
    .describe_model = describe_model,
    .describe_layer = describe_unified_layer,
};
