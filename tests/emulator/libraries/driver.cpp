/* The one call that is made straight to NVIDIA's driver, with its documented limits. */
#include <cuda.h>

#include <cstring>

#include "tests/emulator/tensor_map.hpp"

using namespace emulator;

CUresult cuTensorMapEncodeTiled(CUtensorMap *tensorMap, CUtensorMapDataType tensorDataType,
                                cuuint32_t tensorRank, void *globalAddress,
                                const cuuint64_t *globalDim, const cuuint64_t *globalStrides,
                                const cuuint32_t *boxDim, const cuuint32_t *elementStrides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*l2Promotion*/,
                                CUtensorMapFloatOOBfill oobFill) {
    tensor_map map = {reinterpret_cast<uint64_t>(globalAddress), (int)tensorRank, {}, {}, {}};
    static_assert(sizeof map <= sizeof *tensorMap);
    bool known = tensorDataType == CU_TENSOR_MAP_DATA_TYPE_UINT8 &&
                 interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
                 oobFill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE &&
                 ((swizzle == CU_TENSOR_MAP_SWIZZLE_64B && boxDim[0] == 64) ||
                  (swizzle == CU_TENSOR_MAP_SWIZZLE_128B && boxDim[0] == 128));
    bool valid = known && map.address % 16 == 0 && map.axes <= tensor_map::MOST_AXES;
    for (int i = 0; valid && i < map.axes; i++) {
        map.sizes[i] = (uint32_t)globalDim[i];
        map.box[i] = boxDim[i];
        map.strides[i] = i ? globalStrides[i - 1] : 0;
        valid = map.sizes[i] > 0 && map.sizes[i] == globalDim[i] && map.strides[i] % 16 == 0 &&
                map.box[i] > 0 && map.box[i] <= 256 && elementStrides[i] == 1;
    }
    memcpy(tensorMap, &map, sizeof map);
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
