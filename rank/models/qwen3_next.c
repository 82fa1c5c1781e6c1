/* Qwen3-Next, and Qwen3.5 and 3.6 after it: the gated delta rule in most layers and gated attention
 * in the rest, norms whose weights count from 1, and a gated shared expert beside any others. */
#include "rank/models/family.h"

enum {
    MAX_TAPS = 64,
};

static bool is_recurrent(lks_config config, int layer) {
    if (!lks_config_has(config, "layer_types")) {
        return (layer + 1) % lks_config_integer(config, "full_attention_interval", 4, 1, INT32_MAX);
    }
    return lks_layer_type_is(config, layer, "linear_attention");
}

static lks_delta_shape parse_delta(lks_config config) {
    lks_delta_shape shape = {
        .key_heads = lks_config_integer(config, "linear_num_key_heads", 16, 1, LKS_MAX_HEADS),
        .value_heads = lks_config_integer(config, "linear_num_value_heads", 32, 1, LKS_MAX_HEADS),
        .key_dim = lks_config_integer(config, "linear_key_head_dim", 128, 1, LKS_MAX_HEAD_DIM),
        .value_dim = lks_config_integer(config, "linear_value_head_dim", 128, 1, LKS_MAX_HEAD_DIM),
        .taps = lks_config_integer(config, "linear_conv_kernel_dim", 4, 1, MAX_TAPS),
    };
    if (shape.value_heads % shape.key_heads != 0) {
        lks_config_refuse(
            config, "linear_num_value_heads (%d) is not a multiple of linear_num_key_heads (%d)",
            shape.value_heads, shape.key_heads);
    }
    return shape;
}

static void describe_model(lks_config config, lks_architecture *architecture) {
    architecture->norm_offset = 1;
    if (lks_parse_gate(config, "hidden_act", "silu") != LKS_GATE_SILU ||
        lks_parse_gate(config, "output_gate_type", "silu") != LKS_GATE_SILU) {
        lks_config_refuse(config, "linear attention needs silu as hidden_act and output_gate_type");
    }
    if (!lks_config_flag(config, "attn_output_gate", true)) {
        lks_config_refuse(config, "an attn_output_gate of false is not supported");
    }
}

static void describe_mixer(lks_config config, int layer, lks_layer_description *description) {
    if (is_recurrent(config, layer)) {
        description->mixer = LKS_MIXER_DELTA;
        description->attention = (lks_attention_description){0};
        description->delta.shape = parse_delta(config);
    } else {
        lks_qwen3_attention(config, &description->attention);
        description->attention.gated = true;
    }
}

static int count_experts(lks_config config, int fallback, int least) {
    return lks_config_integer(config, "num_experts", fallback, least, LKS_MAX_EXPERTS);
}

static void describe_experts(lks_config config, int experts, int top_k,
                             lks_layer_description *description) {
    lks_feed_forward_description *mixture = &description->feed_forward;
    description->shared_expert = *mixture;
    description->shared_expert.width =
        lks_config_integer(config, "shared_expert_intermediate_size", 512, 1, LKS_MAX_WIDTH);
    description->gates_shared_expert = true;
    mixture->experts = experts;
    mixture->top_k = lks_experts_per_token(config, top_k, experts);
    mixture->width = lks_config_integer(config, "moe_intermediate_size", 512, 1, LKS_MAX_WIDTH);
    mixture->renormalise = true;
}

static void describe_next_layer(lks_config config, int layer, lks_layer_description *description) {
    describe_mixer(config, layer, description);
    description->delta.grouped = description->mixer == LKS_MIXER_DELTA;
    int experts = count_experts(config, 512, 0);
    if (experts && lks_qwen_layer_is_sparse(config, layer)) {
        describe_experts(config, experts, 10, description);
        description->feed_forward.renormalise = lks_config_flag(config, "norm_topk_prob", true);
    }
}

static void describe_moe_layer(lks_config config, int layer, lks_layer_description *description) {
    describe_mixer(config, layer, description);
    describe_experts(config, count_experts(config, 256, 1), 8, description);
}

#define SHARED_DEFAULTS .heads = 16, .head_dim = 256, .max_positions = 32768, .rotary_share = 0.25

const lks_family lks_qwen3_next = {
    .alone = {"qwen3_next", "Qwen3NextForCausalLM"},
    .defaults = {.vocabulary = 151936,
                 .hidden = 2048,
                 .width = 5632,
                 .layers = 48,
                 .kv_heads = 2,
                 SHARED_DEFAULTS},
    .tensor_names = {[LKS_TENSOR_DELTA_INPUT] = "linear_attn.in_proj_qkvz.weight",
                     [LKS_TENSOR_DELTA_B] = "linear_attn.in_proj_ba.weight"},
    .describe_model = describe_model,
    .describe_layer = describe_next_layer,
};

const lks_family lks_qwen3_5 = {
    .alone = {"qwen3_5_text", "Qwen3_5ForCausalLM"},
    .nested = {"qwen3_5", "Qwen3_5ForConditionalGeneration"},
    .images = {.placeholder = 248056, .sections = {11, 10}},
    .defaults = {.vocabulary = 248320,
                 .hidden = 4096,
                 .width = 12288,
                 .layers = 32,
                 .kv_heads = 4,
                 SHARED_DEFAULTS},
    .describe_model = describe_model,
    .describe_layer = describe_mixer,
};

const lks_family lks_qwen3_5_moe = {
    .alone = {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"},
    .nested = {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"},
    .images = {.placeholder = 248056, .sections = {11, 10}},
    .defaults = {.vocabulary = 248320,
                 .hidden = 2048,
                 .width = 512,
                 .layers = 40,
                 .kv_heads = 2,
                 SHARED_DEFAULTS},
    .describe_model = describe_model,
    .describe_layer = describe_moe_layer,
};
