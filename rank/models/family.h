/* What a family's file provides, and the helpers that such files share. To add a family, write its
 * file and list it here and in architecture.c. */
#pragma once

#include "rank/models/architecture.h"
#include "weights/config.h"

enum {
    LKS_MAX_POSITIONS = 1 << 24, /* beyond it, FP32 rotary angles cannot tell positions apart */
    /* Several times those of any published model. */
    LKS_MAX_WIDTH = 1 << 18,
    LKS_MAX_VOCABULARY = 1 << 22,
    LKS_MAX_HIDDEN = 1 << 16,
    LKS_MAX_LAYERS = 1 << 10,
    LKS_MAX_HEADS = 1 << 9,
    LKS_MAX_HEAD_DIM = 1 << 9,
};

/* As config.json has them. */
typedef struct {
    const char *model_type, *class_name;
} lks_family_name;

struct lks_family {
    /* Of a text model, and of one that has towers beside it. The second keeps the text model's
     * settings in text_config. A family may lack either. */
    lks_family_name alone, nested;
    /* What the family's config class in transformers assumes where config.json is silent. A zero
     * means that kv_heads is heads, or that head_dim is hidden / heads. */
    struct {
        int vocabulary, hidden, width, layers, heads, kv_heads, head_dim, max_positions;
        double norm_epsilon, rope_theta; /* zeros for 1e-6 and 10,000 */
        const char *rope_parameters;     /* as JSON, or NULL for no scaling */
        bool tied_head;
        double rotary_share; /* of a head; 0 if the family ignores partial_rotary_factor */
    } defaults;
    /* If rope_parameters has a section for each kind of attention, their names. */
    const char *rope_sections[LKS_ATTENTION_KINDS];
    /* Not zero if the nested model has Qwen3-VL's tower. The first two are defaults. */
    struct {
        int32_t placeholder;
        lks_rotary_sections sections;
        bool deepstack;
    } images;
    /* Where they are not those of tensors.c. */
    const char *tensor_names[LKS_TENSOR_ROLES];
    const char *experts_module;
    /* Checkpoints keep a layer's experts in two transposed tensors in which gate and up alternate,
     * as gpt-oss does. */
    bool interleaved_experts;
    /* NULL, or adds what sets the family apart to a model that has its sizes but no layers yet. */
    void (*describe_model)(lks_config config, lks_architecture *architecture);
    /* Adds what sets the family apart to a layer that has its sizes and activation. */
    void (*describe_layer)(lks_config config, int layer, lks_layer_description *description);
};

extern const lks_family lks_llama, lks_qwen2, lks_qwen3, lks_qwen3_moe, lks_gpt_oss, lks_gemma4,
    lks_gemma4_unified, lks_qwen3_next, lks_qwen3_5, lks_qwen3_5_moe, lks_qwen3_vl,
    lks_qwen3_vl_moe;

/* The activation that a setting names. */
lks_gate_kind lks_parse_gate(lks_config config, const char *key, const char *fallback);

/* Whether layer_types, which must be there, gives the layer that type rather than full attention.
 */
bool lks_layer_type_is(lks_config config, int layer, const char *type);

static inline bool lks_layer_type_slides(lks_config config, int layer) {
    return lks_layer_type_is(config, layer, "sliding_attention");
}

/* A layer's experts, which are at least `least`, and how many of them a token goes to. */
int lks_count_experts(lks_config config, int least);
int lks_experts_per_token(lks_config config, int fallback, int experts);

/* By the Qwen families' settings: the sliding window of the layers that have one, and that of one
 * layer. Each is 0 for none. */
int lks_qwen_window_length(lks_config config);
int lks_qwen_window(lks_config config, int layer);

/* Qwen3's head norms and biases. */
void lks_qwen3_attention(lks_config config, lks_attention_description *attention);

/* Whether a Qwen model that has experts has them in this layer. */
bool lks_qwen_layer_is_sparse(lks_config config, int layer);
