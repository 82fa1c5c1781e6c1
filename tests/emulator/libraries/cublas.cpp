/* In place of cuBLASLt: the one product that lockstep asks of it, D = A^T B + bias, in BF16, or in
 * FP8 with any scales for the rows, the columns and all of D, and with or without GELU. */
#include <cublasLt.h>

#include "tests/emulator/device_memory.hpp"
#include "tests/emulator/queue.hpp"

using namespace emulator;

namespace {

struct layout {
    cudaDataType type;
    size_t rows, columns, stride;
};

struct operation {
    cublasOperation_t left = CUBLAS_OP_N;
    cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    const void *bias = nullptr, *left_scales = nullptr, *right_scales = nullptr;
    cublasLtPointerMode_t factors = CUBLASLT_POINTER_MODE_HOST;
};

template <typename T, typename Handle>
cublasStatus_t create(Handle *handle, T value) {
    *handle = reinterpret_cast<Handle>(new T(value));
    return CUBLAS_STATUS_SUCCESS;
}

template <typename T, typename Handle>
cublasStatus_t destroy(Handle handle) {
    delete reinterpret_cast<T *>(handle);
    return CUBLAS_STATUS_SUCCESS;
}

std::vector<float> widened(const void *values, layout shape) {
    std::vector<float> wide(shape.rows * shape.columns);
    for (size_t column = 0; column < shape.columns; column++) {
        size_t first = column * shape.stride;
        auto *target = &wide[column * shape.rows];
        if (shape.type == CUDA_R_8F_E4M3) {
            const auto *codes = reach<uint8_t>(values, first + shape.rows) + first;
            std::transform(codes, codes + shape.rows, target,
                           [](auto code) { return E4M3.decode(code); });
        } else {
            const auto *codes = reach<uint16_t>(values, first + shape.rows) + first;
            std::transform(codes, codes + shape.rows, target,
                           [](auto code) { return BF16.decode(code); });
        }
    }
    return wide;
}

float scale(const void *scales, size_t index) {
    return scales ? reach<float>(scales, index + 1)[index] : 1;
}

float dot(const float *a, const float *b, size_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count; i++) {
        sum += a[i] * b[i];
    }
    return sum;
}

void multiply(const std::vector<float> &a, const std::vector<float> &b, operation described,
              float factor, void *output, layout result) {
    size_t depth = a.size() / result.rows;
    std::vector<float> offsets = described.bias
                                     ? widened(described.bias, {CUDA_R_16BF, result.rows, 1, 0})
                                     : std::vector<float>(result.rows);
    size_t count = result.rows * result.columns;
    auto *floats = result.type == CUDA_R_32F ? reach<float>(output, count) : nullptr;
    auto *halves = reach<uint16_t>(output, count);
    for (size_t i = 0; i < count; i++) {
        size_t row = i % result.rows;
        size_t column = i / result.rows;
        float sum = offsets[row] + factor * scale(described.left_scales, row) *
                                       scale(described.right_scales, column) *
                                       dot(&a[row * depth], &b[column * depth], depth);
        if (described.epilogue & CUBLASLT_EPILOGUE_GELU) {
            sum *= (1 + std::tanh(0.79788456f * (sum + 0.044715f * sum * sum * sum))) / 2;
        }
        if (floats) {
            floats[i] = sum;
        } else {
            halves[i] = BF16.encode(sum);
        }
    }
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle) {
    return create(lightHandle, 0);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
    return destroy<int>(lightHandle);
}

const char *cublasLtGetStatusString(cublasStatus_t) {
    return "the emulator does not have this product";
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref) {
    return create(pref, 0);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
    return destroy<int>(pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t,
                                                    cublasLtMatmulPreferenceAttributes_t,
                                                    const void *, size_t) {
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
    return create(matLayout, layout{type, rows, cols, (size_t)ld});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
    return destroy<layout>(matLayout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc, cublasComputeType_t,
                                        cudaDataType_t) {
    return create(matmulDesc, operation{});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
    return destroy<operation>(matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes) {
    auto *described = reinterpret_cast<operation *>(matmulDesc);
    if (attr == CUBLASLT_MATMUL_DESC_TRANSA) {
        memcpy(&described->left, buf, sizeInBytes);
    } else if (attr == CUBLASLT_MATMUL_DESC_EPILOGUE) {
        memcpy(&described->epilogue, buf, sizeInBytes);
    } else if (attr == CUBLASLT_MATMUL_DESC_BIAS_POINTER) {
        memcpy(&described->bias, buf, sizeInBytes);
    } else if (attr == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER) {
        memcpy(&described->left_scales, buf, sizeInBytes);
    } else if (attr == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER) {
        memcpy(&described->right_scales, buf, sizeInBytes);
    } else if (attr == CUBLASLT_MATMUL_DESC_POINTER_MODE) {
        memcpy(&described->factors, buf, sizeInBytes);
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t[],
                                              int *returnAlgoCount) {
    *returnAlgoCount = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t computeDesc, const void *alpha,
                              const void *A, cublasLtMatrixLayout_t Adesc, const void *B,
                              cublasLtMatrixLayout_t Bdesc, const void *beta, const void *,
                              cublasLtMatrixLayout_t, void *D, cublasLtMatrixLayout_t Ddesc,
                              const cublasLtMatmulAlgo_t *, void *, size_t, cudaStream_t) {
    operation described = *reinterpret_cast<operation *>(computeDesc);
    layout left = *reinterpret_cast<layout *>(Adesc);
    layout right = *reinterpret_cast<layout *>(Bdesc);
    layout result = *reinterpret_cast<layout *>(Ddesc);
    bool aligned = ((uintptr_t)A | (uintptr_t)B | (uintptr_t)D | (uintptr_t)described.left_scales |
                    (uintptr_t)described.right_scales) %
                       16 ==
                   0;
    bool on_device = described.factors == CUBLASLT_POINTER_MODE_DEVICE;
    if (!aligned || described.left != CUBLAS_OP_T || left.type != right.type ||
        result.stride != result.rows || (!on_device && *static_cast<const float *>(alpha) != 1) ||
        (on_device ? scale(beta, 0) : *static_cast<const float *>(beta)) != 0) {
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    enqueue([=] {
        multiply(widened(A, left), widened(B, right), described, on_device ? scale(alpha, 0) : 1, D,
                 result);
    });
    return CUBLAS_STATUS_SUCCESS;
}
