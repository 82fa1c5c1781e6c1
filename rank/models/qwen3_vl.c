/* Qwen3-VL: Qwen3's dense models and mixtures, without windows, beside a vision tower. */
#include "rank/models/family.h"

static void describe_dense_layer(lks_config config, int layer, lks_layer_description *description) {
    (void)layer;
    lks_qwen3_attention(config, &description->attention);
}

static void describe_mixture_layer(lks_config config, int layer,
                                   lks_layer_description *description) {
    lks_qwen3_moe.describe_layer(config, layer, description);
    description->attention.window = 0;
    lks_feed_forward_description *mixture = &description->feed_forward;
    if (mixture->experts) {
        mixture->top_k = lks_experts_per_token(config, 4, mixture->experts);
        mixture->renormalise = true; /* whatever norm_topk_prob says */
    }
}

const lks_family lks_qwen3_vl = {
    .nested = {"qwen3_vl", "Qwen3VLForConditionalGeneration"},
    .defaults = {.vocabulary = 151936,
                 .hidden = 4096,
                 .width = 22016,
                 .layers = 32,
                 .heads = 32,
                 .kv_heads = 32,
                 .head_dim = 128,
                 .max_positions = 128000,
                 .rope_theta = 500000},
    .images = {.placeholder = 151655, .sections = {20, 20}, .deepstack = true},
    .describe_layer = describe_dense_layer,
};

const lks_family lks_qwen3_vl_moe = {
    .nested = {"qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"},
    .defaults = {.vocabulary = 151936,
                 .hidden = 2048,
                 .width = 5632,
                 .layers = 24,
                 .heads = 16,
                 .kv_heads = 16,
                 .max_positions = 128000,
                 .rope_theta = 500000},
    .images = {.placeholder = 151655, .sections = {20, 20}, .deepstack = true},
    .describe_layer = describe_mixture_layer,
};
