/* Describing an array to Hopper's copy engine, which then moves a box of it at a time. */
#pragma once

#include <cuda.h>

#include "kernels/cuda/cuda_device.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    LKS_MOST_MAP_AXES = 5
};

typedef struct {
    size_t size, stride; /* the stride is in bytes, and a multiple of 16 */
    int box;
} lks_map_axis;

/* The first axis is of neighbouring bytes, and has no stride. A box has 64 or 128 of them, which is
 * also the width of its swizzle. */
typedef struct {
    const void *data;
    int axis_count;
    lks_map_axis axes[LKS_MOST_MAP_AXES];
} lks_mapped_array;

bool lks_tensor_maps_open(lks_device *device, lks_error *error);

/* A box has zeros where it passes the array's edge. An empty array gives a map of no use. */
CUtensorMap lks_tensor_map(lks_device *device, const lks_mapped_array *array);

#ifdef __cplusplus
}
#endif
