#include "weights/tensor.h"

#include <stdio.h>

#include "base/memory.h"

bool lks_formats_agree(lks_tensor_format a, lks_tensor_format b) {
    return a.dtype == b.dtype && a.group == b.group && a.activations == b.activations;
}

const char *lks_dtype_name(lks_dtype dtype) {
    static const char *const names[] = {
        [LKS_BF16] = "BF16",   [LKS_F32] = "F32",
        [LKS_FP8] = "FP8",     [LKS_FP8_BLOCKS] = "FP8_BLOCKS",
        [LKS_INT4] = "INT4",   [LKS_MXFP4] = "MXFP4",
        [LKS_NVFP4] = "NVFP4",
    };
    return names[dtype];
}

const char *lks_quantisation_name(lks_quantisation kind) {
    static const char *const names[] = {
        [LKS_QUANTISE_NONE] = "none",
        [LKS_QUANTISE_STATIC] = "static",
        [LKS_QUANTISE_PER_TOKEN] = "per-token",
        [LKS_QUANTISE_PER_GROUP] = "per-group",
    };
    return names[kind];
}

lks_format_name lks_name_format(lks_tensor_format format) {
    lks_format_name name;
    const char *dtype = lks_dtype_name(format.dtype);
    if (format.dtype == LKS_INT4) {
        snprintf(name.text, sizeof name.text, "%s in groups of %d", dtype, format.group);
    } else if (format.activations != LKS_QUANTISE_NONE) {
        snprintf(name.text, sizeof name.text, "%s with %s activations", dtype,
                 lks_quantisation_name(format.activations));
    } else {
        snprintf(name.text, sizeof name.text, "%s", dtype);
    }
    return name;
}

size_t lks_plane_bytes(lks_tensor_format format, lks_plane plane, int columns) {
    lks_dtype dtype = format.dtype;
    if (plane == LKS_PLANE_VALUES) {
        return (size_t)lks_divide_up((int64_t)columns * lks_dtype_bits(dtype), 8);
    }
    if (plane == LKS_PLANE_GROUPS) {
        size_t entry_bytes = dtype == LKS_MXFP4 || dtype == LKS_NVFP4 ? 1 : 4;
        return format.group ? (size_t)lks_divide_up(columns, format.group) * entry_bytes : 0;
    }
    return columns > 0 && (dtype == LKS_FP8 || dtype == LKS_NVFP4) ? sizeof(float) : 0;
}

char *lks_tensor_module(const char *name) {
    const char *dot = strrchr(name, '.');
    return lks_duplicate(name, dot ? (size_t)(dot - name) : 0);
}

void lks_tensor_set_format(lks_tensor_spec *spec, lks_tensor_format format) {
    if (format.dtype == LKS_INT4) {
        int published = format.group;
        format.group = LKS_QUANTISATION_GROUP;
        while (format.group > LKS_LEAST_INT4_GROUP &&
               (published % format.group != 0 || spec->head_columns % format.group != 0)) {
            format.group /= 2;
        }
    }
    spec->format = format;
    while (format.group && spec->column_block % format.group != 0) {
        spec->column_block *= 2; /* groups are powers of two */
    }
}
