#include "kernels/cuda/tensor_map.h"

#include "base/array.h"
#include "kernels/cuda/dynamic.h"

static struct { LKS_FUNCTION(cuTensorMapEncodeTiled); } driver;

bool lks_tensor_maps_open(lks_device *device, lks_error *error) {
    const lks_symbol symbol = LKS_SYMBOL(&driver, cuTensorMapEncodeTiled);
    return !lks_cuda(device)->hopper || lks_load_library("libcuda.so.1", &symbol, 1, error);
}

CUtensorMap lks_tensor_map(lks_device *device, const lks_mapped_array *array) {
    CUtensorMap map = {0};
    cuuint64_t sizes[LKS_MOST_MAP_AXES], strides[LKS_MOST_MAP_AXES];
    cuuint32_t box[LKS_MOST_MAP_AXES], steps[LKS_MOST_MAP_AXES];
    for (int i = 0; i < array->axis_count; i++) {
        if (array->axes[i].size == 0) {
            return map;
        }
        sizes[i] = array->axes[i].size;
        strides[i] = array->axes[i].stride;
        box[i] = array->axes[i].box;
        steps[i] = 1;
    }
    CUresult status = driver.cuTensorMapEncodeTiled(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, array->axis_count, (void *)array->data, sizes,
        strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        array->axes[0].box == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
        lks_cuda_fail(device, "mapping an array", "the driver refuses its shape");
    }
    return map;
}
