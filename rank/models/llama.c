/* Llama 2 and 3, and the many models that borrow their shape. */
#include "rank/models/family.h"

static void describe_layer(lks_config config, __attribute__((unused)) int layer,
                           lks_layer_description *description) {
    bool attention_bias = lks_config_flag(config, "attention_bias", false);
    description->attention.qkv_bias = attention_bias;
    description->attention.output_bias = attention_bias;
    description->feed_forward.bias = lks_config_flag(config, "mlp_bias", false);
}

const lks_family lks_llama = {
    .alone = {"llama", "LlamaForCausalLM"},
    .defaults = {.vocabulary = 32000,
                 .hidden = 4096,
                 .width = 11008,
                 .layers = 32,
                 .heads = 32,
                 .max_positions = 2048},
    .describe_layer = describe_layer,
};
