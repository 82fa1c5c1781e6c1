#include "weights/scheme.h"

#include <stdlib.h>

/* Dummy activations are near unit size, and this lets them reach 14. */
#define DUMMY_INPUT_SCALE (1.0f / 32)

static const struct {
    const char *name;
    lks_tensor_format format;
} METHODS[] = {
    [LKS_METHOD_NONE] = {"none", {.dtype = LKS_BF16}},
    [LKS_METHOD_MODELOPT] = {"modelopt", {.dtype = LKS_FP8, .activations = LKS_QUANTISE_STATIC}},
    [LKS_METHOD_FP8] = {"fp8", {.dtype = LKS_FP8, .activations = LKS_QUANTISE_PER_TOKEN}},
    [LKS_METHOD_AWQ] = {"awq", {.dtype = LKS_INT4, .group = 128}},
    [LKS_METHOD_MXFP4] = {"mxfp4", {.dtype = LKS_MXFP4, .group = LKS_MXFP4_GROUP}},
    [LKS_METHOD_NVFP4] = {"nvfp4", {.dtype = LKS_NVFP4, .group = LKS_NVFP4_GROUP}},
    [LKS_METHOD_COMPRESSED_TENSORS] = {"compressed-tensors",
                                       {.dtype = LKS_FP8, .activations = LKS_QUANTISE_PER_TOKEN}},
};

const char *lks_method_name(lks_method method) {
    return METHODS[method].name;
}

void lks_scheme_free(lks_scheme *scheme) {
    free(scheme->formats.items);
    lks_module_map_free(&scheme->targets);
    lks_module_map_free(&scheme->excluded);
    *scheme = (lks_scheme){0};
}

lks_scheme lks_scheme_of_method(lks_method method) {
    lks_scheme scheme = {.method = method, .rest = METHODS[method].format};
    lks_module_map_add(&scheme.excluded, "lm_head", 0, &(lks_error){{0}});
    return scheme;
}

unsigned lks_scheme_dtypes(const lks_scheme *scheme) {
    unsigned dtypes = 1u << scheme->rest.dtype;
    for (size_t i = 0; i < scheme->formats.count; i++) {
        dtypes |= 1u << scheme->formats.items[i].dtype;
    }
    return dtypes & ~(1u << LKS_BF16);
}

bool lks_scheme_answers_to(const lks_scheme *scheme, unsigned dtypes, lks_method method) {
    bool names_tool = method == LKS_METHOD_MODELOPT || method == LKS_METHOD_COMPRESSED_TENSORS;
    if (names_tool && scheme->method != LKS_METHOD_NONE) {
        return method == scheme->method;
    }
    unsigned blocks = method == LKS_METHOD_FP8 ? 1u << LKS_FP8_BLOCKS : 0;
    return dtypes & (1u << METHODS[method].format.dtype | blocks);
}

lks_tensor_format lks_scheme_format(const lks_scheme *scheme, const char *module) {
    int target = lks_module_map_find(&scheme->targets, module);
    return target < 0 ? scheme->rest : scheme->formats.items[target];
}

void lks_scheme_apply(const lks_scheme *scheme, lks_tensor_specs *specs) {
    for (size_t i = 0; i < specs->count; i++) {
        lks_tensor_spec *spec = &specs->items[i];
        char *module = lks_tensor_module(spec->name);
        if (spec->packable && lks_module_map_find(&scheme->excluded, module) < 0) {
            lks_tensor_format format = lks_scheme_format(scheme, module);
            format.input_scale = format.activations == LKS_QUANTISE_STATIC ? DUMMY_INPUT_SCALE : 0;
            lks_tensor_set_format(spec, format);
        }
        free(module);
    }
}
