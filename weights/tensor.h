/* What a model expects of one tensor, the format that it is kept in, and a part of one. */
#pragma once

#include <stdbool.h>

#include "base/array.h"
#include "kernels/ops.h"

enum {
    LKS_LEAST_INT4_GROUP = 32,
    LKS_MXFP4_GROUP = 32,
    LKS_NVFP4_GROUP = 16,
};

/* All zero is plain BF16. */
typedef struct {
    lks_dtype dtype;
    int group; /* as in lks_matrix */
    /* How the checkpoint scales the matrix's input to FP8: statically or by token for FP8, by group
     * for FP8_BLOCKS. LKS_QUANTISE_NONE leaves it BF16. */
    lks_quantisation activations;
    float input_scale; /* with LKS_QUANTISE_STATIC; else 0 */
} lks_tensor_format;

/* Whether two matrices can be stacked. Their input scales may differ. */
bool lks_formats_agree(lks_tensor_format a, lks_tensor_format b);

typedef struct {
    char text[64];
} lks_format_name;

/* Such as "INT4 in groups of 64" or "FP8 with static activations". */
lks_format_name lks_name_format(lks_tensor_format format);

/* As the enumerators spell them: "FP8_BLOCKS", "per-token". */
const char *lks_dtype_name(lks_dtype dtype);
const char *lks_quantisation_name(lks_quantisation kind);

/* The planes of kernels/matrix.h. A BF16 tensor has only the first. */
typedef enum {
    LKS_PLANE_VALUES,
    LKS_PLANE_GROUPS,
    LKS_PLANE_ROW_SCALES,
    LKS_PLANES,
} lks_plane;

/* What `columns` columns of one row take up in a plane, unpadded; 0 if the format lacks the plane.
 * Any columns take up the whole of the row's scale. */
size_t lks_plane_bytes(lks_tensor_format format, lks_plane plane, int columns);

static inline bool lks_has_plane(lks_tensor_format format, lks_plane plane) {
    return lks_plane_bytes(format, plane, 1) > 0;
}

/* A matrix's place within a tensor [matrices, rows, its columns], or a vector's within
 * [matrices, rows]. */
typedef struct {
    char name[64]; /* empty for none */
    int matrices, rows;
    int matrix, first_row, row_step;
    bool transposed; /* unless it is quantised, the tensor is [matrices, its columns, rows] */
} lks_tensor_stack;

typedef struct {
    char name[128];         /* as in a BF16 checkpoint */
    const char *alias;      /* NULL, or another name that a checkpoint may have for it */
    lks_tensor_stack stack; /* where a checkpoint that has neither name may keep it */
    lks_tensor_format format;
    int rows, columns; /* a vector is one row */
    bool is_vector;    /* published with one dimension */
    bool flattened;    /* or with any number, of which only the product counts */
    bool packable;     /* it is kept quantised if it is published so; others become BF16 */
    /* If ranks split its columns, the width of the stored blocks, a multiple of the group; else 0.
     */
    int column_block;
    int head_columns; /* if they split them between heads, the width of one; else 0 */
    /* If it makes keys or values: their scale, or 0 for none, and how that tensor's name ends. */
    float cache_scale;
    const char *cache_scale_name;
    lks_dummy dummy; /* its values under --load-format dummy */
} lks_tensor_spec;

typedef LKS_ARRAY(lks_tensor_spec) lks_tensor_specs;

/* A dotted name without its last part, such as a tensor's module. The caller frees it. */
char *lks_tensor_module(const char *name);

/* Sets the format of a BF16 spec and widens its column_block to whole groups. INT4 may come with
 * any multiple of 32 as its group, or 0 for a whole row. It gets the largest group that the kernels
 * take and that straddles neither those nor, if possible, heads, between which ranks cut. */
void lks_tensor_set_format(lks_tensor_spec *spec, lks_tensor_format format);

typedef struct {
    lks_range rows, columns;
} lks_slice;
