#include "rank/models/architecture.h"

#include <strings.h>

#include "base/log.h"
#include "base/memory.h"
#include "rank/models/family.h"
#include "rank/models/rotary.h"

static const lks_family *const FAMILIES[] = {
    &lks_llama,   &lks_qwen2,       &lks_qwen3,          &lks_qwen3_moe,
    &lks_gpt_oss, &lks_gemma4,      &lks_gemma4_unified, &lks_qwen3_next,
    &lks_qwen3_5, &lks_qwen3_5_moe, &lks_qwen3_vl,       &lks_qwen3_vl_moe};

/* Both names must agree where both are given: a classifier has its family's model_type too. */
static bool is_named(lks_config config, const lks_family_name *name) {
    int classes = lks_config_length(config, "architectures");
    bool has_class = classes == 0;
    for (int i = 0; i < classes; i++) {
        has_class |= strcasecmp(lks_config_item(config, "architectures", i), name->class_name) == 0;
    }
    const char *type = lks_config_string(config, "model_type", name->model_type);
    return has_class && strcmp(type, name->model_type) == 0;
}

/* Returns the name under which `*family` was found. */
static const lks_family_name *find_family(lks_config config, const lks_family **family) {
    const char *type = lks_config_string(config, "model_type", NULL);
    bool has_class = lks_config_length(config, "architectures") > 0;
    if (!type && !has_class) {
        lks_config_refuse(config, "it has neither model_type nor architectures");
        return NULL;
    }
    lks_buffer known = {0};
    for (size_t i = 0; i < LKS_LENGTH(FAMILIES); i++) {
        *family = FAMILIES[i];
        const lks_family_name *names[] = {&FAMILIES[i]->alone, &FAMILIES[i]->nested};
        for (size_t n = 0; n < LKS_LENGTH(names); n++) {
            if (names[n]->model_type && is_named(config, names[n])) {
                lks_buffer_free(&known);
                return names[n];
            }
        }
        const lks_family_name *published = names[names[1]->model_type != NULL];
        lks_buffer_format(&known, "%s%s (%s)", i ? ", " : "", published->class_name,
                          published->model_type);
    }
    lks_config_refuse(config, "the architecture %s (%s) is not supported; lockstep runs %s",
                      has_class ? lks_config_item(config, "architectures", 0) : "of its model_type",
                      type ? type : "no model_type", known.data);
    lks_buffer_free(&known);
    return NULL;
}

static lks_attention_description parse_attention(lks_config config, const lks_family *family,
                                                 int hidden) {
    int heads =
        lks_config_integer(config, "num_attention_heads", family->defaults.heads, 1, LKS_MAX_HEADS);
    bool ungrouped =
        !family->defaults.kv_heads || lks_config_is_null(config, "num_key_value_heads");
    int kv_heads =
        lks_config_integer(config, "num_key_value_heads",
                           ungrouped ? heads : family->defaults.kv_heads, 1, LKS_MAX_HEADS);
    int implied = family->defaults.head_dim ? family->defaults.head_dim : hidden / heads;
    int head_dim = lks_config_integer(config, "head_dim", implied, 2, LKS_MAX_HEAD_DIM);
    return (lks_attention_description){
        .heads = heads,
        .kv_heads = kv_heads,
        .head_dim = head_dim,
        .scale = (float)(1 / sqrt(head_dim)),
        .key_scale = 1,
        .value_scale = 1,
    };
}

static void check_attention(lks_config config, const lks_architecture *architecture, int layer) {
    const lks_attention_description *own = &architecture->layers[layer].attention;
    if (own->heads % own->kv_heads != 0) {
        lks_config_refuse(config,
                          "num_attention_heads (%d) is not a multiple of num_key_value_heads (%d)",
                          own->heads, own->kv_heads);
    }
    if (own->head_dim % 2 != 0) {
        lks_config_refuse(config, "head_dim (%d) is odd, but rotary positions need pairs",
                          own->head_dim);
    }
    lks_attention_description first = lks_architecture_attention(architecture, own->kind);
    if (own->kv_heads != first.kv_heads || own->head_dim != first.head_dim) {
        lks_config_refuse(config,
                          "layer %d's head_dim and num_key_value_heads are not those of "
                          "the other layers of its type",
                          layer);
    }
}

static void describe(lks_config top, const lks_family *family, const lks_family_name *name,
                     lks_architecture *architecture) {
    bool nested = name == &family->nested;
    lks_config config = nested ? lks_config_section(top, "text_config") : top;
    double epsilon = family->defaults.norm_epsilon > 0 ? family->defaults.norm_epsilon : 1e-6;
    *architecture = (lks_architecture){
        .family = family,
        .model_type = name->model_type,
        .prefix = nested ? "model.language_model" : "model",
        .vocabulary = lks_config_integer(config, "vocab_size", family->defaults.vocabulary, 1,
                                         LKS_MAX_VOCABULARY),
        .hidden =
            lks_config_integer(config, "hidden_size", family->defaults.hidden, 1, LKS_MAX_HIDDEN),
        .max_positions = lks_config_integer(config, "max_position_embeddings",
                                            family->defaults.max_positions, 1, LKS_MAX_POSITIONS),
        .norm_epsilon = (float)lks_config_positive(config, "rms_norm_eps", epsilon),
        .tied_head = lks_config_flag(
            top, "tie_word_embeddings",
            lks_config_flag(config, "tie_word_embeddings", family->defaults.tied_head)),
        .layer_count = lks_config_integer(config, "num_hidden_layers", family->defaults.layers, 1,
                                          LKS_MAX_LAYERS),
    };
    lks_layer_description plain = {
        .attention = parse_attention(config, family, architecture->hidden),
        .feed_forward = {.width = lks_config_integer(config, "intermediate_size",
                                                     family->defaults.width, 1, LKS_MAX_WIDTH),
                         .gate = lks_parse_gate(config, "hidden_act", "silu")},
    };
    if (family->describe_model) {
        family->describe_model(config, architecture);
    }
    architecture->layers = LKS_NEW(lks_layer_description, (size_t)architecture->layer_count);
    for (int layer = 0; layer < architecture->layer_count; layer++) {
        architecture->layers[layer] = plain;
        family->describe_layer(config, layer, &architecture->layers[layer]);
        if (architecture->layers[layer].mixer == LKS_MIXER_ATTENTION) {
            check_attention(config, architecture, layer);
        }
    }
    lks_rotary_parse(config, architecture);
    if (nested && family->images.placeholder) {
        lks_tower_host host = {.hidden = architecture->hidden,
                               .vocabulary = architecture->vocabulary,
                               .tapped_layers =
                                   family->images.deepstack ? architecture->layer_count : 0,
                               .placeholder = family->images.placeholder};
        architecture->tower = lks_tower_describe(top, host);
    }
}

bool lks_architecture_parse(const lks_assets *assets, lks_architecture *architecture,
                            lks_error *error) {
    *architecture = (lks_architecture){0};
    const lks_buffer *text = &assets->files[LKS_ASSET_CONFIG];
    if (!text->data) {
        return LKS_FAIL(error, "there is no config.json, so this is not a Hugging Face checkpoint");
    }
    lks_config config;
    if (!lks_config_open(text, lks_asset_name(LKS_ASSET_CONFIG), &config, error)) {
        return false;
    }
    const lks_family *family;
    const lks_family_name *name = find_family(config, &family);
    if (name) {
        describe(config, family, name, architecture);
    }
    if (!lks_config_close(config, error) ||
        !lks_tower_read_processor(&architecture->tower, assets, error)) {
        lks_architecture_free(architecture);
        return false;
    }
    return true;
}

void lks_architecture_free(lks_architecture *architecture) {
    for (size_t i = 0; i < architecture->adapters.count; i++) {
        lks_adapter_free(&architecture->adapters.items[i]);
    }
    free(architecture->adapters.items);
    free(architecture->layers);
    for (int kind = 0; kind < LKS_ATTENTION_KINDS; kind++) {
        free(architecture->rotary[kind].frequencies);
    }
    *architecture = (lks_architecture){0};
}

static bool attentions_alike(const lks_attention_description *a,
                             const lks_attention_description *b) {
    return a->kind == b->kind && a->gated == b->gated && a->borrows == b->borrows &&
           a->keys_as_values == b->keys_as_values &&
           lks_formats_agree(a->qkv_format, b->qkv_format) &&
           lks_formats_agree(a->output_format, b->output_format);
}

static bool feed_forwards_alike(const lks_feed_forward_description *a,
                                const lks_feed_forward_description *b) {
    return a->width == b->width && a->experts == b->experts &&
           lks_formats_agree(a->gate_up_format, b->gate_up_format) &&
           lks_formats_agree(a->down_format, b->down_format);
}

bool lks_layers_alike(const lks_layer_description *a, const lks_layer_description *b) {
    return a->mixer == b->mixer && attentions_alike(&a->attention, &b->attention) &&
           lks_formats_agree(a->delta.input_format, b->delta.input_format) &&
           lks_formats_agree(a->delta.output_format, b->delta.output_format) &&
           feed_forwards_alike(&a->feed_forward, &b->feed_forward) &&
           feed_forwards_alike(&a->shared_expert, &b->shared_expert);
}

lks_attention_description lks_architecture_attention(const lks_architecture *architecture,
                                                     int kind) {
    for (int i = 0; i < architecture->layer_count; i++) {
        const lks_layer_description *layer = &architecture->layers[i];
        if (layer->mixer == LKS_MIXER_ATTENTION && layer->attention.kind == kind) {
            return layer->attention;
        }
    }
    return (lks_attention_description){0};
}

lks_delta_shape lks_architecture_delta(const lks_architecture *architecture) {
    for (int layer = 0; layer < architecture->layer_count; layer++) {
        if (architecture->layers[layer].mixer == LKS_MIXER_DELTA) {
            return architecture->layers[layer].delta.shape;
        }
    }
    return (lks_delta_shape){0};
}

int lks_count_delta_layers(const lks_architecture *architecture, int layers) {
    int count = 0;
    for (int layer = 0; layer < layers; layer++) {
        count += architecture->layers[layer].mixer == LKS_MIXER_DELTA;
    }
    return count;
}

lks_feed_forward_description lks_architecture_experts(const lks_architecture *architecture) {
    for (int layer = 0; layer < architecture->layer_count; layer++) {
        if (architecture->layers[layer].feed_forward.experts) {
            return architecture->layers[layer].feed_forward;
        }
    }
    return (lks_feed_forward_description){0};
}

int lks_count_expert_layers(const lks_architecture *architecture, int layers) {
    int count = 0;
    for (int layer = 0; layer < layers; layer++) {
        count += architecture->layers[layer].feed_forward.experts > 0;
    }
    return count;
}
