/* What a PEFT adapter_config.json says of each module, read as PEFT reads it. */
#pragma once

#include "base/buffer.h"

typedef struct lks_adapter_config lks_adapter_config;

/* Refuses, by the name of its setting, whatever is more than plain LoRA. */
lks_adapter_config *lks_adapter_config_parse(const lks_buffer *text, lks_error *error);
void lks_adapter_config_free(lks_adapter_config *config);

typedef struct {
    bool targeted; /* or else PEFT would pass over the module's weights */
    int rank;
    float scale; /* of B * A */
} lks_module_setting;

/* `module` is a name such as model.layers.0.self_attn.q_proj. */
lks_module_setting lks_adapter_config_module(const lks_adapter_config *config, const char *module);
