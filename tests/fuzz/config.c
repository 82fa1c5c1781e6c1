/* Reads the input as config.json, and describes the tensors of a model that it accepts. */
#include <math.h>

#include "rank/models/architecture.h"
#include "tests/fuzz/fuzzing.h"

static void check_attention(const lks_architecture *architecture,
                            const lks_attention_description *attention) {
    const lks_rotary *rotary = &architecture->rotary[attention->kind];
    require(attention->heads % attention->kv_heads == 0 && isfinite(attention->scale));
    require(isfinite(rotary->magnitude) && rotary->pairs <= attention->head_dim / 2);
    for (int i = 0; i < rotary->pairs; i++) {
        require(isfinite(rotary->frequencies[i]));
    }
}

static void check_layer(const lks_architecture *architecture, int layer) {
    if (architecture->layers[layer].mixer == LKS_MIXER_ATTENTION) {
        check_attention(architecture, &architecture->layers[layer].attention);
    }
    for (lks_tensor_role role = 0; role < LKS_TENSOR_ROLES; role++) {
        lks_tensor_id id = {.role = role, .layer = layer};
        lks_tensor_spec spec;
        if (lks_architecture_tensor(architecture, id, &spec)) {
            require(spec.rows > 0 && spec.columns > 0);
        }
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lks_assets assets = {0};
    lks_buffer_append(&assets.files[LKS_ASSET_CONFIG], data, size);
    lks_architecture architecture;
    lks_error error = {0};
    if (lks_architecture_parse(&assets, &architecture, &error)) {
        require(architecture.max_positions > 0);
        for (int layer = 0; layer < architecture.layer_count; layer++) {
            check_layer(&architecture, layer);
        }
        lks_architecture_free(&architecture);
    } else {
        require(error.message[0]);
    }
    lks_assets_free(&assets);
    return 0;
}
