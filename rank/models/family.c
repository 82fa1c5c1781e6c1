#include "rank/models/family.h"

bool lks_layer_type_is(lks_config config, int layer, const char *type) {
    if (layer >= lks_config_length(config, "layer_types")) {
        lks_config_refuse(config, "layer_types has fewer entries than num_hidden_layers");
    }
    const char *own = lks_config_item(config, "layer_types", layer);
    bool matches = strcmp(own, type) == 0;
    if (!matches && strcmp(own, "full_attention") != 0) {
        lks_config_refuse(config, "the layer type \"%s\" is not supported", own);
    }
    return matches;
}

/* transformers takes either name, and writes the first. */
int lks_count_experts(lks_config config, int least) {
    const char *key =
        lks_config_has(config, "num_local_experts") ? "num_local_experts" : "num_experts";
    return lks_config_integer(config, key, 128, least, LKS_MAX_EXPERTS);
}

int lks_experts_per_token(lks_config config, int fallback, int experts) {
    int top_k = lks_config_integer(config, "num_experts_per_tok", fallback, 1, LKS_MAX_TOP_K);
    if (top_k > experts) {
        lks_config_refuse(config, "num_experts_per_tok (%d) is more than the %d experts", top_k,
                          experts);
    }
    return top_k;
}

lks_gate_kind lks_parse_gate(lks_config config, const char *key, const char *fallback) {
    static const struct {
        const char *name;
        lks_gate_kind kind;
    } gates[] = {
        {"silu", LKS_GATE_SILU},          {"swish", LKS_GATE_SILU},
        {"gelu", LKS_GATE_GELU},          {"gelu_pytorch_tanh", LKS_GATE_GELU_TANH},
        {"gelu_new", LKS_GATE_GELU_TANH}, {"gelu_fast", LKS_GATE_GELU_TANH},
    };
    const char *name = lks_config_string(config, key, fallback);
    for (size_t i = 0; i < LKS_LENGTH(gates); i++) {
        if (strcmp(gates[i].name, name) == 0) {
            return gates[i].kind;
        }
    }
    lks_config_refuse(config, "the %s \"%s\" is not supported; silu and gelu are", key, name);
    return LKS_GATE_SILU;
}
