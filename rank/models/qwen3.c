/* Qwen3's dense models: each query and key head is normalised before it is rotated. */
#include "rank/models/family.h"

void lks_qwen3_attention(lks_config config, lks_attention_description *attention) {
    bool bias = lks_config_flag(config, "attention_bias", false);
    attention->head_norms = true;
    attention->qkv_bias = bias;
    attention->output_bias = bias;
}

static void describe_layer(lks_config config, int layer, lks_layer_description *description) {
    lks_qwen3_attention(config, &description->attention);
    description->attention.window = lks_qwen_window(config, layer);
}

const lks_family lks_qwen3 = {
    .alone = {"qwen3", "Qwen3ForCausalLM"},
    .defaults = {.vocabulary = 151936,
                 .hidden = 4096,
                 .width = 22016,
                 .layers = 32,
                 .heads = 32,
                 .kv_heads = 32,
                 .head_dim = 128,
                 .max_positions = 32768},
    .describe_layer = describe_layer,
};
