#include "kernels/cuda/blas.h"

#include <cublasLt.h>
#include <stdio.h>

#include "base/array.h"
#include "base/memory.h"
#include "kernels/cuda/dynamic.h"

enum {
    /* What NVIDIA advises for Hopper; with less, its best kernels are passed over. */
    WORKSPACE_BYTES = 32 << 20,
    MOST_FP8_TOKENS = 1 << 16,
    /* Beyond these, writing sums out in FP32 costs more than the better kernel gains. */
    MOST_BARE_TOKENS = 64,
    MOST_BARE_SUMS = MOST_BARE_TOKENS << 16,
};

typedef struct {
    float ones[MOST_FP8_TOKENS], zero;
} constants;

typedef struct {
    char workspace[WORKSPACE_BYTES];
    float sums[MOST_BARE_SUMS];
    constants constants;
} device_memory;

typedef struct {
    int tokens, rows, columns, dtype, output_dtype;
    cublasLtEpilogue_t epilogue;
} product_shape;

/* cuBLASLt is column-major, so it computes output^T = weight * input^T. */
typedef struct {
    product_shape shape;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t weight, input, output;
    cublasLtMatmulAlgo_t algorithm;
    bool found;
} product_plan;

struct lks_blas {
    LKS_FUNCTION(cublasLtCreate);
    LKS_FUNCTION(cublasLtDestroy);
    LKS_FUNCTION(cublasLtGetStatusString);
    LKS_FUNCTION(cublasLtMatmul);
    LKS_FUNCTION(cublasLtMatmulAlgoGetHeuristic);
    LKS_FUNCTION(cublasLtMatmulDescCreate);
    LKS_FUNCTION(cublasLtMatmulDescDestroy);
    LKS_FUNCTION(cublasLtMatmulDescSetAttribute);
    LKS_FUNCTION(cublasLtMatmulPreferenceCreate);
    LKS_FUNCTION(cublasLtMatmulPreferenceDestroy);
    LKS_FUNCTION(cublasLtMatmulPreferenceSetAttribute);
    LKS_FUNCTION(cublasLtMatrixLayoutCreate);
    LKS_FUNCTION(cublasLtMatrixLayoutDestroy);

    lks_device *device;
    cublasLtHandle_t handle;
    cublasLtMatmulPreference_t preference;
    device_memory *memory;
    LKS_ARRAY(product_plan) plans; /* few, since steps are padded to a ladder of sizes */
};

static bool check(lks_blas *blas, cublasStatus_t status) {
    return status == CUBLAS_STATUS_SUCCESS ||
           lks_cuda_fail(blas->device, "cuBLASLt", blas->cublasLtGetStatusString(status));
}

static bool load(lks_blas *blas, lks_error *error) {
    const lks_symbol symbols[] = {
        LKS_SYMBOL(blas, cublasLtCreate),
        LKS_SYMBOL(blas, cublasLtDestroy),
        LKS_SYMBOL(blas, cublasLtGetStatusString),
        LKS_SYMBOL(blas, cublasLtMatmul),
        LKS_SYMBOL(blas, cublasLtMatmulAlgoGetHeuristic),
        LKS_SYMBOL(blas, cublasLtMatmulDescCreate),
        LKS_SYMBOL(blas, cublasLtMatmulDescDestroy),
        LKS_SYMBOL(blas, cublasLtMatmulDescSetAttribute),
        LKS_SYMBOL(blas, cublasLtMatmulPreferenceCreate),
        LKS_SYMBOL(blas, cublasLtMatmulPreferenceDestroy),
        LKS_SYMBOL(blas, cublasLtMatmulPreferenceSetAttribute),
        LKS_SYMBOL(blas, cublasLtMatrixLayoutCreate),
        LKS_SYMBOL(blas, cublasLtMatrixLayoutDestroy),
    };
    char name[32];
    snprintf(name, sizeof name, "libcublasLt.so.%d", CUBLAS_VER_MAJOR);
    return lks_load_library(name, symbols, LKS_LENGTH(symbols), error);
}

static void prefer(lks_blas *blas, cublasLtMatmulPreferenceAttributes_t what, const void *value,
                   size_t bytes) {
    check(blas, blas->cublasLtMatmulPreferenceSetAttribute(blas->preference, what, value, bytes));
}

static bool write_constants(const lks_blas *blas, lks_error *error) {
    constants *values = LKS_NEW(constants, 1);
    for (size_t i = 0; i < LKS_LENGTH(values->ones); i++) {
        values->ones[i] = 1;
    }
    lks_device_copy(blas->device, &blas->memory->constants, values, sizeof *values);
    bool ok = blas->device->runtime->finish(blas->device, error);
    free(values);
    return ok;
}

lks_blas *lks_blas_open(lks_device *device, lks_error *error) {
    lks_blas *blas = LKS_NEW(lks_blas, 1);
    blas->device = device;
    blas->memory = device->runtime->allocate(device, sizeof *blas->memory, error);
    bool loaded = blas->memory && write_constants(blas, error) && load(blas, error);
    if (loaded && check(blas, blas->cublasLtCreate(&blas->handle)) &&
        check(blas, blas->cublasLtMatmulPreferenceCreate(&blas->preference))) {
        /* Split sums stay in FP32 until the end. */
        uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        prefer(blas, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions, sizeof reductions);
        uint32_t alignment = 16; /* all that ops are promised; it would assume 256 */
        for (int matrix = CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
             matrix <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES; matrix++) {
            prefer(blas, matrix, &alignment, sizeof alignment);
        }
        size_t room = WORKSPACE_BYTES;
        prefer(blas, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &room, sizeof room);
    }
    if (!loaded || !device->runtime->healthy(device, error)) {
        lks_blas_close(blas);
        return NULL;
    }
    return blas;
}

void lks_blas_close(lks_blas *blas) {
    if (!blas) {
        return;
    }
    for (size_t i = 0; i < blas->plans.count; i++) {
        const product_plan *plan = &blas->plans.items[i];
        blas->cublasLtMatmulDescDestroy(plan->operation);
        blas->cublasLtMatrixLayoutDestroy(plan->weight);
        blas->cublasLtMatrixLayoutDestroy(plan->input);
        blas->cublasLtMatrixLayoutDestroy(plan->output);
    }
    if (blas->preference) {
        blas->cublasLtMatmulPreferenceDestroy(blas->preference);
    }
    if (blas->handle) {
        blas->cublasLtDestroy(blas->handle);
    }
    blas->device->runtime->release(blas->device, blas->memory);
    free(blas->plans.items);
    free(blas);
}

static bool set(lks_blas *blas, const product_plan *plan, cublasLtMatmulDescAttributes_t what,
                const void *value, size_t bytes) {
    return check(blas, blas->cublasLtMatmulDescSetAttribute(plan->operation, what, value, bytes));
}

static bool lay_out(lks_blas *blas, cublasLtMatrixLayout_t *layout, lks_dtype dtype, int rows,
                    int columns, size_t stride) {
    cudaDataType type = dtype == LKS_F32   ? CUDA_R_32F
                        : dtype == LKS_FP8 ? CUDA_R_8F_E4M3
                                           : CUDA_R_16BF;
    return check(blas,
                 blas->cublasLtMatrixLayoutCreate(layout, type, columns, rows, (int64_t)stride));
}

/* An FP8 product that is not bare. */
static bool has_scales(product_shape shape) {
    return shape.dtype == LKS_FP8 && shape.output_dtype == LKS_BF16;
}

/* A scale for each row of the weight and each token. It takes both or neither, and only from 12.9.
 * A static scale is the whole product's factor, which is therefore on the device. */
static bool scale_by_vectors(lks_blas *blas, const product_plan *plan) {
#if CUBLAS_VERSION >= 120900
    int32_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    int32_t factors = CUBLASLT_POINTER_MODE_DEVICE;
    return blas->cublasLtMatmulDescSetAttribute(plan->operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
                                                &mode, sizeof mode) == CUBLAS_STATUS_SUCCESS &&
           set(blas, plan, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, &mode, sizeof mode) &&
           set(blas, plan, CUBLASLT_MATMUL_DESC_POINTER_MODE, &factors, sizeof factors);
#else
    (void)blas;
    (void)plan;
    return false;
#endif
}

static const float *row_scales(const lks_matrix *weight) {
    return (const float *)((const char *)weight->data +
                           lks_matrix_planes(weight).row_scales_offset);
}

static const float *token_scales(const lks_blas *blas, lks_scaling scaling) {
    return scaling.kind == LKS_QUANTISE_STATIC ? blas->memory->constants.ones : scaling.scales;
}

/* The choice of an algorithm looks at these too. */
static bool set_pointers(lks_blas *blas, const product_plan *plan, const lks_linear_args *args) {
    const float *rows = row_scales(&args->weight);
    const float *tokens = token_scales(blas, args->input_scaling);
    return set(blas, plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &args->bias, sizeof args->bias) &&
           (!has_scales(plan->shape) ||
            (set(blas, plan, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &rows, sizeof rows) &&
             set(blas, plan, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &tokens, sizeof tokens)));
}

static bool describe(lks_blas *blas, product_plan *plan, const lks_linear_args *args) {
    product_shape shape = plan->shape;
    size_t weight_stride =
        lks_matrix_planes(&args->weight).code_stride * 8 / lks_dtype_bits(shape.dtype);
    int8_t in_tensor_cores = (int8_t)(shape.dtype == LKS_FP8); /* where our own kernel adds too */
    cublasOperation_t transpose = CUBLAS_OP_T;
    return check(blas, blas->cublasLtMatmulDescCreate(&plan->operation, CUBLAS_COMPUTE_32F,
                                                      CUDA_R_32F)) &&
           set(blas, plan, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose) &&
           set(blas, plan, CUBLASLT_MATMUL_DESC_EPILOGUE, &shape.epilogue, sizeof shape.epilogue) &&
           lay_out(blas, &plan->weight, shape.dtype, shape.rows, shape.columns, weight_stride) &&
           lay_out(blas, &plan->input, shape.dtype, shape.tokens, shape.columns, shape.columns) &&
           lay_out(blas, &plan->output, shape.output_dtype, shape.tokens, shape.rows, shape.rows) &&
           set(blas, plan, CUBLASLT_MATMUL_DESC_FAST_ACCUM, &in_tensor_cores,
               sizeof in_tensor_cores) &&
           (!has_scales(shape) || scale_by_vectors(blas, plan)) && set_pointers(blas, plan, args);
}

static cublasLtEpilogue_t epilogue_for(bool bias, bool gelu) {
    if (gelu) {
        return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    }
    return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

static const product_plan *find_plan(lks_blas *blas, const lks_linear_args *args, bool gelu) {
    product_plan plan = {.shape = {.tokens = args->tokens,
                                   .rows = args->weight.rows,
                                   .columns = args->weight.columns,
                                   .dtype = args->weight.dtype,
                                   .output_dtype = args->output_dtype,
                                   .epilogue = epilogue_for(args->bias != NULL, gelu)}};
    for (size_t i = 0; i < blas->plans.count; i++) {
        if (memcmp(&blas->plans.items[i].shape, &plan.shape, sizeof plan.shape) == 0) {
            return &blas->plans.items[i];
        }
    }
    cublasLtMatmulHeuristicResult_t best = {0};
    int found = 0;
    plan.found = describe(blas, &plan, args) &&
                 blas->cublasLtMatmulAlgoGetHeuristic(
                     blas->handle, plan.operation, plan.weight, plan.input, plan.output,
                     plan.output, blas->preference, 1, &best, &found) == CUBLAS_STATUS_SUCCESS &&
                 found > 0;
    plan.algorithm = best.algo;
    LKS_PUSH(&blas->plans, plan);
    return &blas->plans.items[blas->plans.count - 1];
}

/* With FP8, every vector and matrix must start and end on a multiple of 16 bytes. */
static bool multiplies_codes(const lks_linear_args *args) {
    return args->weight.dtype == LKS_FP8 && args->input_scaling.kind &&
           args->output_dtype == LKS_BF16 && args->weight.rows % 16 == 0;
}

static bool suits(const lks_blas *blas, const lks_linear_args *args) {
    return args->weight.dtype == LKS_BF16 ||
           (multiplies_codes(args) && args->tokens % 4 == 0 && args->tokens <= MOST_FP8_TOKENS &&
            (uintptr_t)token_scales(blas, args->input_scaling) % 16 == 0);
}

static bool multiply(lks_blas *blas, const lks_linear_args *args, bool gelu) {
    const product_plan *plan = find_plan(blas, args, gelu);
    if (!plan->found || !set_pointers(blas, plan, args)) {
        return false;
    }
    const float *factor = &(float){1}, *zero = &(float){0};
    if (has_scales(plan->shape)) {
        bool is_static = args->input_scaling.kind == LKS_QUANTISE_STATIC;
        factor = is_static ? args->input_scaling.scales : blas->memory->constants.ones;
        zero = &blas->memory->constants.zero;
    }
    check(blas, blas->cublasLtMatmul(blas->handle, plan->operation, factor, args->weight.data,
                                     plan->weight, args->input, plan->input, zero, args->output,
                                     plan->output, args->output, plan->output, &plan->algorithm,
                                     blas->memory->workspace, WORKSPACE_BYTES,
                                     lks_cuda(blas->device)->stream));
    return true;
}

bool lks_blas_multiply(lks_device *device, const lks_linear_args *args, bool gelu) {
    lks_blas *blas = lks_cuda(device)->blas;
    return suits(blas, args) && multiply(blas, args, gelu);
}

const float *lks_blas_sum_codes(lks_device *device, const lks_linear_args *args) {
    lks_blas *blas = lks_cuda(device)->blas;
    const lks_linear_args bare = {.input = args->input,
                                  .weight = args->weight,
                                  .output = blas->memory->sums,
                                  .output_dtype = LKS_F32,
                                  .tokens = args->tokens};
    bool few = args->tokens <= MOST_BARE_TOKENS &&
               (size_t)args->tokens * args->weight.rows <= MOST_BARE_SUMS;
    return few && multiplies_codes(args) && multiply(blas, &bare, false) ? bare.output : NULL;
}
