/* Qwen3's mixtures of experts: Qwen3's attention, and experts in some or all of the layers. */
#include "rank/models/family.h"

bool lks_qwen_layer_is_sparse(lks_config config, int layer) {
    int step = lks_config_integer(config, "decoder_sparse_step", 1, 1, INT32_MAX);
    return !lks_config_lists(config, "mlp_only_layers", layer) && (layer + 1) % step == 0;
}

static void describe_experts(lks_config config, int layer, lks_feed_forward_description *result) {
    int experts = lks_count_experts(config, 0);
    if (!lks_qwen_layer_is_sparse(config, layer) || !experts) {
        return;
    }
    result->experts = experts;
    result->top_k = lks_experts_per_token(config, 8, experts);
    result->renormalise = lks_config_flag(config, "norm_topk_prob", false);
    result->width = lks_config_integer(config, "moe_intermediate_size", 768, 1, LKS_MAX_WIDTH);
}

static void describe_layer(lks_config config, int layer, lks_layer_description *description) {
    lks_qwen3_attention(config, &description->attention);
    /* Unlike in the dense families, a window applies to every layer. */
    description->attention.window = lks_qwen_window_length(config);
    describe_experts(config, layer, &description->feed_forward);
}

const lks_family lks_qwen3_moe = {
    .alone = {"qwen3_moe", "Qwen3MoeForCausalLM"},
    .defaults = {.vocabulary = 151936,
                 .hidden = 2048,
                 .width = 6144,
                 .layers = 24,
                 .heads = 32,
                 .kv_heads = 4,
                 .max_positions = 32768},
    .describe_layer = describe_layer,
};
