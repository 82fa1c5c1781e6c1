/* driver_model M [WORD...] opens a model and prints it as JSON, or the error with status 2.
 *
 *   no-weights      as check does
 *   tokenizer=DIR   as --tokenizer does
 *   fp8             as --quantization fp8 does
 *   together        on all ranks of an MPI job
 *
 * With NO_LOCKS in the environment, flock fails as it does on some cluster file systems. */
#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/log.h"
#include "launcher/model.h"

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): it replaces libc's */
int flock(int descriptor, int operation) {
    if (getenv("NO_LOCKS")) {
        errno = ENOSYS;
        return -1;
    }
    return (int)syscall(SYS_flock, descriptor, operation);
}

static void describe_formats(const lks_layer_description *layer, json_t *target) {
    const lks_attention_description *attention = &layer->attention;
    const lks_tensor_format stacks[] = {attention->qkv_format, attention->output_format,
                                        layer->feed_forward.gate_up_format,
                                        layer->feed_forward.down_format};
    json_t *names = json_array(), *scales = json_array();
    for (size_t i = 0; i < LKS_LENGTH(stacks); i++) {
        json_array_append_new(names, json_string(lks_name_format(stacks[i]).text));
        json_array_append_new(scales, json_real(stacks[i].input_scale));
    }
    json_object_set_new(target, "formats", names);
    json_object_set_new(target, "input_scales", scales);
    json_object_set_new(
        target, "cache_scales",
        json_pack("[ff]", (double)attention->key_scale, (double)attention->value_scale));
}

static json_t *describe_layers(const lks_architecture *architecture) {
    json_t *layers = json_array();
    for (int i = 0; i < architecture->layer_count; i++) {
        lks_attention_description attention = architecture->layers[i].attention;
        lks_feed_forward_description feed_forward = architecture->layers[i].feed_forward;
        const char *gates[] = {[LKS_GATE_SILU] = "silu",
                               [LKS_GATE_GELU] = "gelu",
                               [LKS_GATE_GELU_TANH] = "gelu_tanh",
                               [LKS_GATE_CLAMPED] = "clamped"};
        json_t *layer = json_pack(
            "{s:i, s:i, s:i, s:i, s:i, s:s, s:i, s:i, s:b}", "heads", attention.heads, "kv_heads",
            attention.kv_heads, "head_dim", attention.head_dim, "window", attention.window, "width",
            feed_forward.width, "gate", gates[feed_forward.gate], "experts", feed_forward.experts,
            "top_k", feed_forward.top_k, "renormalise", feed_forward.renormalise);
        describe_formats(&architecture->layers[i], layer);
        json_array_append_new(layers, layer);
    }
    return layers;
}

static json_t *describe_tensors(const lks_architecture *architecture) {
    lks_tensor_specs specs = {0};
    lks_architecture_tensors(architecture, &specs);
    json_t *tensors = json_object();
    for (size_t i = 0; i < specs.count; i++) {
        const lks_tensor_spec *spec = &specs.items[i];
        json_object_set_new(tensors, spec->name,
                            spec->is_vector ? json_pack("[i]", spec->columns)
                                            : json_pack("[ii]", spec->rows, spec->columns));
    }
    free(specs.items);
    return tensors;
}

static json_t *describe_assets(const lks_assets *assets) {
    json_t *texts = json_object();
    for (lks_asset asset = 0; asset < LKS_ASSET_COUNT; asset++) {
        const lks_buffer *file = &assets->files[asset];
        if (file->data) {
            json_object_set_new(texts, lks_asset_name(asset),
                                json_stringn(file->data, file->length));
        }
    }
    return texts;
}

static void print(const lks_model *model) {
    const lks_architecture *architecture = &model->architecture;
    json_t *frequencies = json_array();
    for (int i = 0; i < architecture->rotary[0].pairs; i++) {
        json_array_append_new(frequencies, json_real(architecture->rotary[0].frequencies[i]));
    }
    json_t *root = json_pack(
        "{s:s, s:b, s:s, s:i, s:f, s:o, s:f, s:o, s:o, s:o}", "fingerprint", model->fingerprint,
        "has_file", model->file != NULL, "model_type", architecture->model_type, "max_positions",
        architecture->max_positions, "norm_epsilon", (double)architecture->norm_epsilon,
        "frequencies", frequencies, "magnitude", (double)architecture->rotary[0].magnitude,
        "layers", describe_layers(architecture), "tensors", describe_tensors(architecture),
        "assets", describe_assets(&model->assets));
    json_dumpf(root, stdout, 0);
    json_decref(root);
}

int main(int count, char **words) {
    lks_model_options options = {.model = words[1]};
    bool together = false;
    for (int i = 2; i < count; i++) {
        together = together || strcmp(words[i], "together") == 0;
        if (strcmp(words[i], "fp8") == 0) {
            options.quantization = LKS_METHOD_FP8;
        }
        if (strcmp(words[i], "no-weights") == 0) {
            options.weights = LKS_WEIGHTS_NONE;
        }
        if (strncmp(words[i], "tokenizer=", strlen("tokenizer=")) == 0) {
            options.tokenizer = words[i] + strlen("tokenizer=");
        }
    }
    lks_world world = {0};
    lks_model model = {0};
    lks_error error;
    bool ok = together ? lks_world_join(&world, 120, &error) &&
                             lks_model_open_together(&world, &options, &model, &error)
                       : lks_model_open(&options, &model, &error);
    if (world.rank == 0 && ok) {
        print(&model);
    } else if (world.rank == 0) {
        lks_log("%s", error.message);
    }
    lks_model_close(&model);
    if (together) {
        lks_world_leave(&world);
    }
    return ok ? 0 : 2;
}
