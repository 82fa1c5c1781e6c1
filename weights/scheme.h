/* What config.json and hf_quant_config.json say about how a checkpoint is quantised.
 *
 * With stored weights the tensors tell which layers are quantised, and the scheme only adds what
 * they cannot: how activations are scaled, and whose conventions they follow. With dummy weights it
 * decides everything. */
#pragma once

#include "weights/assets.h"
#include "weights/module_map.h"
#include "weights/tensor.h"

/* The choices of --quantization. All but NVFP4 are also the methods that write checkpoints. */
typedef enum {
    LKS_METHOD_NONE,
    LKS_METHOD_MODELOPT,
    LKS_METHOD_FP8,
    LKS_METHOD_AWQ,
    LKS_METHOD_MXFP4,
    LKS_METHOD_NVFP4,
    LKS_METHOD_COMPRESSED_TENSORS,
} lks_method;

const char *lks_method_name(lks_method method);

/* Zeroed, it quantises nothing. */
typedef struct {
    lks_method method;
    /* INT4's groups are as published, and 0 for whole rows. */
    LKS_ARRAY(lks_tensor_format) formats;
    lks_module_map targets; /* to indices of `formats` */
    lks_tensor_format rest; /* of the linear layers that no target names */
    lks_module_map excluded;
    bool has_zero_points;  /* all of compressed-tensors' INT4 does */
    lks_dtype cache_dtype; /* what it asks for keys and values */
} lks_scheme;

/* Refuses, by name, a scheme or a variant that lockstep does not read. The caller frees `scheme`
 * either way. */
bool lks_scheme_parse(const lks_assets *assets, lks_scheme *scheme, lks_error *error);
void lks_scheme_free(lks_scheme *scheme);

/* What `method` makes of a BF16 model: every linear layer but the head in its usual format. */
lks_scheme lks_scheme_of_method(lks_method method);

/* The formats that it uses, as bits 1 << lks_dtype. */
unsigned lks_scheme_dtypes(const lks_scheme *scheme);

/* Whether `method` is the scheme's own, or names one of the formats in `dtypes`. */
bool lks_scheme_answers_to(const lks_scheme *scheme, unsigned dtypes, lks_method method);

/* The format that it gives a module if that is quantised at all, whatever it excludes. */
lks_tensor_format lks_scheme_format(const lks_scheme *scheme, const char *module);

/* Gives BF16 specs the formats that its patterns call for, with input scales for dummy weights. */
void lks_scheme_apply(const lks_scheme *scheme, lks_tensor_specs *specs);
