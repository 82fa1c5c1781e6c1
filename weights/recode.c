#include "weights/recode.h"

#include "kernels/dummy_codes.h"

enum {
    PARALLEL_VALUES = 1 << 20 /* fewer are not worth waking threads for */
};

static const void *row_of(const lks_plane_rows *packed, lks_plane plane, int row) {
    return (const char *)packed->planes[plane] +
           row * lks_plane_bytes(packed->format, plane, packed->columns);
}

static float dequantise(const lks_plane_rows *packed, int row, int column) {
    lks_dtype dtype = packed->format.dtype;
    const uint8_t *codes = row_of(packed, LKS_PLANE_VALUES, row);
    const float *row_scales = packed->planes[LKS_PLANE_ROW_SCALES];
    if (dtype == LKS_FP8) {
        return lks_from_fp8(codes[column]) * row_scales[row];
    }
    const void *groups = row_of(packed, LKS_PLANE_GROUPS, row);
    int group = column / packed->format.group;
    if (dtype == LKS_FP8_BLOCKS) {
        return lks_from_fp8(codes[column]) * ((const float *)groups)[group];
    }
    unsigned code = codes[column / 2] >> column % 2 * 4 & 15;
    if (dtype == LKS_INT4) {
        lks_int4_group entry = ((const lks_int4_group *)groups)[group];
        return ((float)code - lks_from_bf16(entry.zero)) * lks_from_bf16(entry.scale);
    }
    uint8_t entry = ((const uint8_t *)groups)[group];
    return dtype == LKS_MXFP4 ? ldexpf(lks_from_fp4(code), entry - 127)
                              : lks_from_fp4(code) * lks_from_fp8(entry) * row_scales[row];
}

void lks_dequantise_rows(const lks_plane_rows *packed, lks_bf16 *target) {
    for (int row = 0; row < packed->rows; row++) {
        for (int column = 0; column < packed->columns; column++) {
            *target++ = lks_to_bf16(dequantise(packed, row, column));
        }
    }
}

static float row_scale(const lks_bf16 *values, int columns) {
    int peak = 0; /* magnitudes are ordered as their bits are */
    for (int i = 0; i < columns; i++) {
        int magnitude = values[i] & 0x7FFF;
        peak = magnitude > peak ? magnitude : peak;
    }
    return lks_fp8_scale(lks_from_bf16((lks_bf16)peak));
}

void lks_quantise_rows(const lks_bf16 *values, int rows, int columns, lks_plane plane,
                       void *target) {
#pragma omp parallel for if ((int64_t)rows * columns > PARALLEL_VALUES)
    for (int row = 0; row < rows; row++) {
        size_t first = (size_t)row * columns;
        float scale = row_scale(values + first, columns);
        if (plane == LKS_PLANE_ROW_SCALES) {
            ((float *)target)[row] = scale;
            continue;
        }
        for (size_t i = first; i < first + columns; i++) {
            ((lks_fp8 *)target)[i] = lks_to_fp8(lks_from_bf16(values[i]) / scale);
        }
    }
}

static void dummy_row(const lks_tensor_spec *spec, lks_plane plane, int row, void *target) {
    lks_dtype dtype = spec->format.dtype;
    int bytes = (int)lks_plane_bytes(spec->format, plane, spec->columns);
    if (!lks_is_quantised(dtype)) {
        for (int i = 0; i < spec->columns; i++) {
            ((lks_bf16 *)target)[i] =
                lks_dummy_value(spec->dummy, (uint64_t)row * spec->columns + i);
        }
    } else if (plane == LKS_PLANE_VALUES) {
        for (int i = 0; i < bytes; i++) {
            ((uint8_t *)target)[i] = lks_dummy_code(spec->dummy, dtype, row, i);
        }
    } else if (plane == LKS_PLANE_GROUPS) {
        int entry_bytes = (int)lks_plane_bytes(spec->format, plane, 1);
        for (int i = 0; i < bytes; i += entry_bytes) {
            uint32_t entry = lks_dummy_group(spec->dummy, dtype, row, i / entry_bytes);
            memcpy((char *)target + i, &entry, entry_bytes);
        }
    } else {
        *(float *)target = lks_dummy_row_scale(spec->dummy, dtype, row);
    }
}

void lks_dummy_rows(const lks_tensor_spec *spec, lks_plane plane, lks_range rows, void *target) {
    size_t stride = lks_plane_bytes(spec->format, plane, spec->columns);
#pragma omp parallel for if (rows.count * stride > PARALLEL_VALUES)
    for (int row = 0; row < rows.count; row++) {
        dummy_row(spec, plane, rows.first + row, (char *)target + row * stride);
    }
}
