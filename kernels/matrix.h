/* A weight matrix in any number format.
 *
 * Its memory holds up to three planes, each row-major: the values or their codes, an entry for each
 * group of columns, and an FP32 scale for each row.
 *
 *   format      code                  group       group's entry     weight
 *   BF16        BF16                                                the value
 *   FP8         E4M3                                                code * row's scale
 *   FP8_BLOCKS  E4M3                  128         FP32 scale        code * scale
 *   INT4        0 to 15               32, 64, 128 lks_int4_group    BF16((code - zero) * scale)
 *   MXFP4       E2M1                  32          exponent byte e   code * 2^(e - 127)
 *   NVFP4       E2M1                  16          E4M3 scale        code * scale * row's scale
 *
 * Every row has its own entries, so matrices with different scales stack and split by rows freely.
 * The low nibble is the even column. Rows, and a quantised row's columns, are padded with zero
 * bytes, which are zero weights in every format. A matrix is filled in this layout and then given
 * to the `pack` op, after which only ops may read it. */
#pragma once

#include <stdbool.h>

#include "kernels/formats.h"

enum {
    LKS_MATRIX_ROW_ALIGNMENT = 32,
    LKS_QUANTISATION_GROUP =
        128, /* of activations and FP8 blocks; quantised rows are padded to it */
};

typedef struct {
    lks_bf16 scale, zero;
} lks_int4_group;

typedef struct {
    void *data;
    lks_dtype dtype;
    int rows, columns;
    int group; /* columns that share an entry, or 0 */
} lks_matrix;

LKS_INLINE bool lks_is_quantised(lks_dtype dtype) {
    return dtype != LKS_BF16 && dtype != LKS_F32;
}

/* Sizes are in bytes; offsets count from `data`. */
typedef struct {
    size_t code_stride;
    size_t groups_offset, group_stride, entry_bytes;
    size_t row_scales_offset;
    size_t bytes;
} lks_planes;

LKS_INLINE lks_planes lks_matrix_planes(const lks_matrix *matrix) {
    lks_dtype dtype = matrix->dtype;
    size_t rows = lks_round_up(matrix->rows, LKS_MATRIX_ROW_ALIGNMENT);
    size_t columns =
        lks_round_up(matrix->columns, lks_is_quantised(dtype) ? LKS_QUANTISATION_GROUP : 1);
    lks_planes planes;
    planes.entry_bytes = dtype == LKS_MXFP4 || dtype == LKS_NVFP4 ? 1 : 4;
    planes.code_stride = columns * lks_dtype_bits(dtype) / 8;
    planes.groups_offset = rows * planes.code_stride;
    planes.group_stride = matrix->group ? columns / matrix->group * planes.entry_bytes : 0;
    planes.row_scales_offset = planes.groups_offset + rows * planes.group_stride;
    planes.bytes = planes.row_scales_offset +
                   (dtype == LKS_FP8 || dtype == LKS_NVFP4 ? rows * sizeof(float) : 0);
    return planes;
}

LKS_INLINE size_t lks_matrix_bytes(const lks_matrix *matrix) {
    return lks_matrix_planes(matrix).bytes;
}
