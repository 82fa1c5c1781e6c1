/* Makes a tensor's planes on the host, and turns them back into BF16. Rows have no padding. */
#pragma once

#include "weights/tensor.h"

typedef struct {
    lks_tensor_format format;
    void *planes[LKS_PLANES];
    int rows, columns;
} lks_plane_rows;

void lks_dequantise_rows(const lks_plane_rows *packed, lks_bf16 *target);

/* One plane of `values` as FP8, under a scale for each row that takes its peak to LKS_FP8_MAX. */
void lks_quantise_rows(const lks_bf16 *values, int rows, int columns, lks_plane plane,
                       void *target);

/* One plane of some rows of a dummy tensor: what a device fills them with. */
void lks_dummy_rows(const lks_tensor_spec *spec, lks_plane plane, lks_range rows, void *target);
