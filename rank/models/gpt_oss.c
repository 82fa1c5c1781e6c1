/* gpt-oss: attention with sinks, a window in every other layer, and experts with a clamped gate.
 * All its matrices have biases. */
#include "rank/models/family.h"

static int window(lks_config config, int layer) {
    bool slides = lks_config_has(config, "layer_types") ? lks_layer_type_slides(config, layer)
                                                        : layer % 2 == 0;
    if (slides && lks_config_is_null(config, "sliding_window")) {
        lks_config_refuse(config, "sliding_window is null, but layer %d has sliding_attention",
                          layer);
    }
    return slides ? lks_config_integer(config, "sliding_window", 128, 1, INT32_MAX) : 0;
}

/* A softmax over the top logits is the whole softmax, renormalised over those experts. */
static void describe_experts(lks_config config, lks_feed_forward_description *result) {
    result->experts = lks_count_experts(config, 1);
    result->top_k = lks_experts_per_token(config, 4, result->experts);
    result->renormalise = true;
    result->router_bias = true;
    result->bias = true;
    result->gate = LKS_GATE_CLAMPED;
    double limit = lks_config_positive(config, "swiglu_limit", 7);
    if (limit != 7) {
        lks_config_refuse(config, "a swiglu_limit of %g is not supported; 7 is", limit);
    }
}

static void describe_layer(lks_config config, int layer, lks_layer_description *description) {
    lks_attention_description *attention = &description->attention;
    attention->qkv_bias = attention->output_bias = lks_config_flag(config, "attention_bias", true);
    attention->sinks = true;
    attention->window = window(config, layer);
    describe_experts(config, &description->feed_forward);
}

const lks_family lks_gpt_oss = {
    .alone = {"gpt_oss", "GptOssForCausalLM"},
    .defaults = {.vocabulary = 201088,
                 .hidden = 2880,
                 .width = 2880,
                 .layers = 36,
                 .heads = 64,
                 .kv_heads = 8,
                 .head_dim = 64,
                 .max_positions = 131072,
                 .norm_epsilon = 1e-5,
                 .rope_theta = 150000,
                 .rope_parameters = "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false,"
                                    " \"original_max_position_embeddings\": 4096}"},
    .tensor_names = {[LKS_TENSOR_ROUTER] = "mlp.router.weight"},
    .interleaved_experts = true,
    .describe_layer = describe_layer,
};
