/* Qwen2 and Qwen2.5: biases on query, key and value, and sliding windows in the later layers. */
#include "rank/models/family.h"

int lks_qwen_window_length(lks_config config) {
    bool enabled = lks_config_flag(config, "use_sliding_window", false) &&
                   !lks_config_is_null(config, "sliding_window");
    return enabled ? lks_config_integer(config, "sliding_window", 4096, 1, INT32_MAX) : 0;
}

int lks_qwen_window(lks_config config, int layer) {
    int window = lks_qwen_window_length(config);
    if (!lks_config_has(config, "layer_types")) {
        bool slides =
            window && layer >= lks_config_integer(config, "max_window_layers", 28, 0, INT32_MAX);
        return slides ? window : 0;
    }
    if (!lks_layer_type_slides(config, layer)) {
        return 0;
    }
    if (!window) {
        lks_config_refuse(config, "layer_types has sliding_attention, which needs "
                                  "use_sliding_window and sliding_window");
    }
    return window;
}

static void describe_layer(lks_config config, int layer, lks_layer_description *description) {
    description->attention.qkv_bias = true;
    description->attention.window = lks_qwen_window(config, layer);
}

const lks_family lks_qwen2 = {
    .alone = {"qwen2", "Qwen2ForCausalLM"},
    .defaults = {.vocabulary = 151936,
                 .hidden = 4096,
                 .width = 22016,
                 .layers = 32,
                 .heads = 32,
                 .kv_heads = 32,
                 .max_positions = 32768},
    .describe_layer = describe_layer,
};
