/* Reads each method's settings into a scheme. Whatever would change the meaning of the tensors and
 * is not known here is refused. */
#include <strings.h>

#include "weights/config.h"
#include "weights/scheme.h"

enum {
    MAX_GROUP = 1 << 20
};

static const lks_tensor_format NVFP4 = {.dtype = LKS_NVFP4, .group = LKS_NVFP4_GROUP};

static bool is(const char *text, const char *word) {
    return strcasecmp(text, word) == 0;
}

static void add_pattern(lks_config config, lks_module_map *map, const char *pattern, int value) {
    lks_error error;
    if (!lks_module_map_add(map, pattern, value, &error)) {
        lks_config_refuse(config, "%s", error.message);
    }
}

static void add_target(lks_config config, const char *pattern, lks_tensor_format format,
                       lks_scheme *scheme) {
    add_pattern(config, &scheme->targets, pattern, (int)scheme->formats.count);
    LKS_PUSH(&scheme->formats, format);
}

static void exclude(lks_config config, const char *key, lks_scheme *scheme) {
    for (int i = 0; i < lks_config_length(config, key); i++) {
        add_pattern(config, &scheme->excluded, lks_config_item(config, key, i), 0);
    }
}

static void require_word(lks_config config, const char *key, const char *word, const char *of) {
    const char *found = lks_config_string(config, key, word);
    if (!is(found, word)) {
        lks_config_refuse(config, "%s with the %s \"%s\" is not supported, only with \"%s\"", of,
                          key, found, word);
    }
}

static void require_number(lks_config config, const char *key, int number, const char *of) {
    int found = lks_config_integer(config, key, number, -1, MAX_GROUP);
    if (found != number) {
        lks_config_refuse(config, "%s with the %s %d is not supported, only with %d", of, key,
                          found, number);
    }
}

/* The kernels scale FP8 activations by group under blocks, however the checkpoint would. */
static lks_tensor_format fp8_blocks(lks_config config, const char *key, bool scales_activations) {
    json_t *sides = json_object_get(config.object, key);
    const char *spelt = json_string_value(sides);
    bool square = spelt ? is(spelt, "128x128") : json_array_size(sides) == 2;
    for (size_t i = 0; i < json_array_size(sides); i++) {
        square = square && json_number_value(json_array_get(sides, i)) == LKS_QUANTISATION_GROUP;
    }
    if (!square) {
        lks_config_refuse(config, "FP8 with a %s other than [128, 128] is not supported", key);
    }
    return (lks_tensor_format){
        .dtype = LKS_FP8_BLOCKS,
        .group = LKS_QUANTISATION_GROUP,
        .activations = scales_activations ? LKS_QUANTISE_PER_GROUP : LKS_QUANTISE_NONE,
    };
}

static lks_tensor_format int4(lks_config config, int usual_group) {
    int group =
        (int)lks_max(0, lks_config_integer(config, "group_size", usual_group, -1, MAX_GROUP));
    if (group % LKS_LEAST_INT4_GROUP != 0) {
        lks_config_refuse(config,
                          "INT4 with the group_size %d is not supported, only with multiples of %d",
                          group, LKS_LEAST_INT4_GROUP);
    }
    return (lks_tensor_format){.dtype = LKS_INT4, .group = group};
}

static void read_fp8(lks_config config, lks_scheme *scheme) {
    require_word(config, "fmt", "e4m3", "FP8");
    const char *activations = lks_config_string(config, "activation_scheme", "dynamic");
    if (is(activations, "static")) {
        scheme->rest.activations = LKS_QUANTISE_STATIC;
    } else if (!is(activations, "dynamic")) {
        lks_config_refuse(config,
                          "the activation_scheme \"%s\" is not supported; static and dynamic are",
                          activations);
    }
    if (lks_config_has(config, "weight_block_size")) {
        scheme->rest = fp8_blocks(config, "weight_block_size", true);
    }
    exclude(config, "ignored_layers", scheme);
}

static void read_awq(lks_config config, lks_scheme *scheme) {
    require_number(config, "bits", 4, "AWQ");
    require_number(config, "w_bit", 4, "AWQ");
    require_word(config, "version", "gemm", "AWQ");
    require_word(config, "format", "gemm", "AWQ");
    if (is(lks_config_string(config, "backend", ""), "llm-awq")) {
        lks_config_refuse(config, "AWQ with the backend \"llm-awq\" is not supported");
    }
    if (!lks_config_flag(config, "zero_point", true)) {
        lks_config_refuse(config, "AWQ without a zero_point is not supported");
    }
    scheme->rest = int4(config, scheme->rest.group);
}

static void read_mxfp4(lks_config config, lks_scheme *scheme) {
    add_target(config, "experts", scheme->rest, scheme);
    scheme->rest = (lks_tensor_format){0};
}

static lks_tensor_format modelopt_format(lks_config config) {
    const char *algorithm = lks_config_string(config, "quant_algo", "none");
    if (is(algorithm, "FP8")) {
        return (lks_tensor_format){.dtype = LKS_FP8, .activations = LKS_QUANTISE_STATIC};
    }
    if (is(algorithm, "FP8_PER_CHANNEL_PER_TOKEN")) {
        return (lks_tensor_format){.dtype = LKS_FP8, .activations = LKS_QUANTISE_PER_TOKEN};
    }
    if (is(algorithm, "NVFP4") || is(algorithm, "W4A16_NVFP4")) {
        require_number(config, "group_size", LKS_NVFP4_GROUP, "NVFP4");
        return NVFP4;
    }
    if (!is(algorithm, "none")) {
        lks_config_refuse(config,
                          "ModelOpt's quant_algo %s is not supported; FP8, "
                          "FP8_PER_CHANNEL_PER_TOKEN, NVFP4, W4A16_NVFP4 and mixtures of them are",
                          algorithm);
    }
    return (lks_tensor_format){0};
}

typedef struct {
    const char *type; /* "int" or "float" */
    int bits;
} number_type;

static number_type type_of(lks_config numbers) {
    return (number_type){.type = lks_config_string(numbers, "type", "int"),
                         .bits = lks_config_integer(numbers, "num_bits", 8, 1, 64)};
}

static bool is_type(number_type found, const char *type, int bits) {
    return is(found.type, type) && found.bits == bits;
}

/* As in vLLM, only a wish for FP8 is followed. The weights suit a BF16 cache whatever is asked. */
static lks_dtype wanted_cache(lks_config config) {
    const char *spelt = json_string_value(json_object_get(config.object, "kv_cache_scheme"));
    if (spelt || !lks_config_has(config, "kv_cache_scheme")) {
        const char *name = spelt ? spelt : lks_config_string(config, "kv_cache_quant_algo", "");
        return is(name, "FP8") ? LKS_FP8 : LKS_BF16;
    }
    return is_type(type_of(lks_config_section(config, "kv_cache_scheme")), "float", 8) ? LKS_FP8
                                                                                       : LKS_BF16;
}

static void read_modelopt(lks_config top, lks_scheme *scheme) {
    lks_config config =
        lks_config_has(top, "quantization") ? lks_config_section(top, "quantization") : top;
    *scheme = (lks_scheme){.method = LKS_METHOD_MODELOPT, .cache_dtype = wanted_cache(config)};
    exclude(config, "exclude_modules", scheme);
    exclude(config, "ignore", scheme);
    if (!is(lks_config_string(config, "quant_algo", ""), "MIXED_PRECISION")) {
        scheme->rest = modelopt_format(config);
        if (!lks_config_has(config, "exclude_modules") && !lks_config_has(config, "ignore")) {
            add_pattern(config, &scheme->excluded, "lm_head", 0);
        }
        return;
    }
    lks_config layers = lks_config_section(config, "quantized_layers");
    if (!layers.object) {
        lks_config_refuse(config, "MIXED_PRECISION needs quantized_layers");
    }
    const char *module;
    json_t *value;
    json_object_foreach(layers.object, module, value) {
        add_target(config, module, modelopt_format(lks_config_section(layers, module)), scheme);
    }
}

static lks_tensor_format compressed_fp8(lks_config weights, lks_config inputs) {
    const char *strategy = lks_config_string(weights, "strategy", "tensor");
    if (is(strategy, "block")) {
        return fp8_blocks(weights, "block_structure", inputs.object != NULL);
    }
    if (!is(strategy, "tensor") && !is(strategy, "channel")) {
        lks_config_refuse(
            weights, "FP8 with the strategy \"%s\" is not supported; tensor, channel and block are",
            strategy);
    }
    lks_tensor_format format = {.dtype = LKS_FP8};
    if (inputs.object) {
        bool dynamic = lks_config_flag(inputs, "dynamic", false);
        format.activations = dynamic ? LKS_QUANTISE_PER_TOKEN : LKS_QUANTISE_STATIC;
    }
    return format;
}

static lks_tensor_format compressed_format(lks_config group) {
    lks_config weights = lks_config_section(group, "weights");
    lks_config inputs = lks_config_section(group, "input_activations");
    number_type weight = type_of(weights), input = type_of(inputs);
    if (!weights.object && !inputs.object) {
        return (lks_tensor_format){0};
    }
    if (is_type(weight, "int", 4) && !inputs.object) {
        return int4(weights, 0);
    }
    if (!lks_config_flag(weights, "symmetric", true) && is(weight.type, "float")) {
        lks_config_refuse(group, "float weights that are not symmetric are not supported");
    }
    if (is_type(weight, "float", 8) && (!inputs.object || is_type(input, "float", 8))) {
        return compressed_fp8(weights, inputs);
    }
    if (is_type(weight, "float", 4)) {
        require_number(weights, "group_size", LKS_NVFP4_GROUP, "compressed-tensors' FP4");
        return NVFP4;
    }
    lks_config_refuse(group,
                      "compressed-tensors with %s%d weights and %s%d activations is not supported; "
                      "FP8, NVFP4 and weight-only INT4 are",
                      weight.type, weight.bits, inputs.object ? input.type : "float",
                      inputs.object ? input.bits : 16);
    return (lks_tensor_format){0};
}

static void check_compressed_layout(lks_config config) {
    static const char *const known[] = {
        "dense",          "float-quantized",      "naive-quantized",
        "pack-quantized", "nvfp4-pack-quantized", "mixed-precision"};
    const char *format = lks_config_string(config, "format", known[0]);
    for (size_t i = 0; i < LKS_LENGTH(known); i++) {
        if (is(format, known[i])) {
            return;
        }
    }
    lks_config_refuse(config, "the compressed-tensors format \"%s\" is not supported", format);
}

static void read_compressed_tensors(lks_config config, lks_scheme *scheme) {
    *scheme =
        (lks_scheme){.method = LKS_METHOD_COMPRESSED_TENSORS, .cache_dtype = wanted_cache(config)};
    check_compressed_layout(config);
    require_word(lks_config_section(config, "sparsity_config"), "format", "dense",
                 "sparsity_config");
    if (lks_config_section(config, "transform_config").object) {
        lks_config_refuse(config, "compressed-tensors with a transform_config is not supported");
    }
    exclude(config, "ignore", scheme);
    lks_config groups = lks_config_section(config, "config_groups");
    const char *name;
    json_t *value;
    bool any_symmetric = false;
    json_object_foreach(groups.object, name, value) {
        lks_config group = lks_config_section(groups, name);
        check_compressed_layout(group);
        lks_tensor_format format = compressed_format(group);
        if (format.dtype == LKS_INT4) {
            any_symmetric |=
                lks_config_flag(lks_config_section(group, "weights"), "symmetric", true);
            scheme->has_zero_points = !any_symmetric;
        }
        for (int i = 0; i < lks_config_length(group, "targets"); i++) {
            const char *target = lks_config_item(group, "targets", i);
            if (strcmp(target, "Linear") == 0) {
                scheme->rest = format;
            } else {
                add_target(group, target, format, scheme);
            }
        }
    }
}

/* The methods of transformers' own share their exclusions, and never quantise the head. */
static bool read_common_method(lks_config config, const char *name, lks_scheme *scheme) {
    static const struct {
        lks_method method;
        void (*read)(lks_config config, lks_scheme *scheme);
    } readers[] = {
        {LKS_METHOD_FP8, read_fp8}, {LKS_METHOD_AWQ, read_awq}, {LKS_METHOD_MXFP4, read_mxfp4}};
    for (size_t i = 0; i < LKS_LENGTH(readers); i++) {
        if (is(name, lks_method_name(readers[i].method))) {
            *scheme = lks_scheme_of_method(readers[i].method);
            exclude(config, "modules_to_not_convert", scheme);
            readers[i].read(config, scheme);
            return true;
        }
    }
    return false;
}

/* Leaves ModelOpt to its own file where there is one, which says more in early versions. */
static void read_model_config(lks_config top, bool has_modelopt_file, lks_scheme *scheme) {
    if (lks_config_section(top, "quantization").object) {
        lks_config_refuse(top, "weights quantised by MLX are not supported");
    }
    const char *key =
        lks_config_has(top, "quantization_config") ? "quantization_config" : "compression_config";
    lks_config config = lks_config_section(top, key);
    bool by_modelopt = has_modelopt_file || lks_config_has(config, "quant_algo");
    const char *name = lks_config_string(config, "quant_method", by_modelopt ? "modelopt" : "");
    if (!config.object) {
        return;
    }
    if (strncasecmp(name, "modelopt", strlen("modelopt")) == 0) {
        if (!has_modelopt_file) {
            read_modelopt(config, scheme);
        }
    } else if (is(name, lks_method_name(LKS_METHOD_COMPRESSED_TENSORS))) {
        read_compressed_tensors(config, scheme);
    } else if (!read_common_method(config, name, scheme)) {
        lks_config_refuse(config,
                          "weights quantised with the quant_method \"%s\" are not supported; "
                          "lockstep reads modelopt, compressed-tensors, fp8, awq and mxfp4",
                          name);
    }
}

bool lks_scheme_parse(const lks_assets *assets, lks_scheme *scheme, lks_error *error) {
    *scheme = (lks_scheme){0};
    const lks_buffer *modelopt_file = &assets->files[LKS_ASSET_QUANT_CONFIG];
    lks_config config;
    if (!lks_config_open(&assets->files[LKS_ASSET_CONFIG], lks_asset_name(LKS_ASSET_CONFIG),
                         &config, error)) {
        return false;
    }
    read_model_config(config, modelopt_file->data != NULL, scheme);
    if (!lks_config_close(config, error)) {
        return false;
    }
    if (scheme->method != LKS_METHOD_NONE || !modelopt_file->data) {
        return true;
    }
    if (!lks_config_open(modelopt_file, lks_asset_name(LKS_ASSET_QUANT_CONFIG), &config, error)) {
        return false;
    }
    read_modelopt(config, scheme);
    return lks_config_close(config, error);
}
