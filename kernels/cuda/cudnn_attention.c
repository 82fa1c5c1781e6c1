#include <stdio.h>

#include "base/arena.h"
#include "base/memory.h"
#include "kernels/cuda/cudnn_plan.h"
#include "kernels/cuda/image_attention.h"

/* Each bucket is twice the last, in images and in patches. Coarser ones would compile fewer plans,
 * but cuDNN spends a little time on all that a bucket has to spare. */
enum {
    FEWEST_IMAGES = 4,
    FEWEST_PATCHES = 1024,
    BUCKET_GROWTH = 2,
    LIST_BYTES = 4 << 20, /* at the start of the scratch; the rest is cuDNN's workspace */
    MOST_IMAGES = 1 << 16,
};

typedef struct {
    lks_cudnn_bucket bucket;
    lks_descriptors parts;
    cudnnBackendDescriptor_t plan; /* NULL if cuDNN has none */
} cached_plan;

struct lks_cudnn {
    lks_cudnn_library library;
    lks_device *device;
    LKS_ARRAY(cached_plan) plans;
};

static bool load(lks_cudnn_library *library, lks_error *error) {
    const lks_symbol symbols[] = {
        LKS_SYMBOL(library, cudnnBackendCreateDescriptor),
        LKS_SYMBOL(library, cudnnBackendDestroyDescriptor),
        LKS_SYMBOL(library, cudnnBackendExecute),
        LKS_SYMBOL(library, cudnnBackendFinalize),
        LKS_SYMBOL(library, cudnnBackendGetAttribute),
        LKS_SYMBOL(library, cudnnBackendSetAttribute),
        LKS_SYMBOL(library, cudnnCreate),
        LKS_SYMBOL(library, cudnnDestroy),
        LKS_SYMBOL(library, cudnnGetErrorString),
        LKS_SYMBOL(library, cudnnSetStream),
    };
    char name[32];
    snprintf(name, sizeof name, "libcudnn.so.%d", CUDNN_MAJOR);
    return lks_load_library(name, symbols, LKS_LENGTH(symbols), error);
}

static bool check(const lks_cudnn *cudnn, cudnnStatus_t status, const char *what,
                  lks_error *error) {
    return !status ||
           LKS_FAIL(error, "%s gave %s", what, cudnn->library.cudnnGetErrorString(status));
}

lks_cudnn *lks_cudnn_open(lks_device *device, lks_error *error) {
    lks_cudnn *cudnn = LKS_NEW(lks_cudnn, 1);
    lks_cudnn_library *library = &cudnn->library;
    cudnn->device = device;
    if (!load(library, error) ||
        !check(cudnn, library->cudnnCreate(&library->handle), "starting it", error) ||
        !check(cudnn, library->cudnnSetStream(library->handle, lks_cuda(device)->stream),
               "starting it", error)) {
        lks_cudnn_close(cudnn);
        return NULL;
    }
    return cudnn;
}

void lks_cudnn_close(lks_cudnn *cudnn) {
    if (!cudnn) {
        return;
    }
    for (size_t i = 0; i < cudnn->plans.count; i++) {
        lks_descriptors_free(&cudnn->plans.items[i].parts);
    }
    if (cudnn->library.handle) {
        cudnn->library.cudnnDestroy(cudnn->library.handle);
    }
    free(cudnn->plans.items);
    free(cudnn);
}

static int bucket_size(int count, int size) {
    while (size < count) {
        size *= BUCKET_GROWTH;
    }
    return size;
}

static const cached_plan *find_plan(lks_cudnn *cudnn, const lks_image_attention_args *args) {
    lks_cudnn_bucket bucket = {args->shape, bucket_size(args->images, FEWEST_IMAGES),
                               bucket_size(args->longest, FEWEST_PATCHES)};
    for (size_t i = 0; i < cudnn->plans.count; i++) {
        if (memcmp(&cudnn->plans.items[i].bucket, &bucket, sizeof bucket) == 0) {
            return &cudnn->plans.items[i];
        }
    }
    cached_plan made = {.bucket = bucket, .parts = {.library = &cudnn->library}};
    made.plan = lks_cudnn_plan(&made.parts, bucket, LKS_IMAGE_ATTENTION_SCRATCH_BYTES - LIST_BYTES);
    LKS_PUSH(&cudnn->plans, made);
    return &cudnn->plans.items[cudnn->plans.count - 1];
}

static cudnnStatus_t execute(const lks_cudnn_library *library, cudnnBackendDescriptor_t plan,
                             const lks_image_attention_args *args, lks_image_lists lists) {
    size_t width = (size_t)args->shape.heads * args->shape.head_dim;
    const void *operands[1 + LKS_CUDNN_OPERANDS] = {
        [LKS_CUDNN_QUERIES] = args->qkv,
        [LKS_CUDNN_KEYS] = args->qkv + width,
        [LKS_CUDNN_VALUES] = args->qkv + 2 * width,
        [LKS_CUDNN_OUTPUT] = args->output,
        [LKS_CUDNN_QUERY_OFFSETS] = lists.qkv_offsets,
        [LKS_CUDNN_KEY_OFFSETS] = lists.qkv_offsets,
        [LKS_CUDNN_VALUE_OFFSETS] = lists.qkv_offsets,
        [LKS_CUDNN_OUTPUT_OFFSETS] = lists.output_offsets,
        [LKS_CUDNN_QUERY_LENGTHS] = lists.lengths,
        [LKS_CUDNN_KEY_LENGTHS] = lists.lengths,
        [LKS_CUDNN_SCALE] = &(float){1 / sqrtf((float)args->shape.head_dim)},
        [LKS_CUDNN_MASKED_SCORE] = &(float){-INFINITY},
    };
    int64_t ids[LKS_CUDNN_OPERANDS];
    for (int i = 0; i < LKS_CUDNN_OPERANDS; i++) {
        ids[i] = 1 + i;
    }
    void *workspace = (char *)args->scratch + LIST_BYTES;
    const lks_attribute attributes[] = {
        {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, LKS_CUDNN_OPERANDS,
         operands + 1},
        {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, LKS_CUDNN_OPERANDS, ids},
        {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &workspace},
    };
    lks_descriptors set = {.library = library};
    cudnnBackendDescriptor_t pack = lks_describe(&set, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
                                                 attributes, LKS_LENGTH(attributes));
    cudnnStatus_t status =
        set.status ? set.status : library->cudnnBackendExecute(library->handle, plan, pack);
    lks_descriptors_free(&set);
    return status;
}

bool lks_cudnn_attend(lks_cudnn *cudnn, const lks_image_attention_args *args, lks_error *error) {
    int64_t elements = 3 * (int64_t)args->patches * args->shape.heads * args->shape.head_dim;
    if (elements > INT32_MAX || args->images > MOST_IMAGES) {
        return LKS_FAIL(error, "a step has too many patches or images for its 32-bit offsets");
    }
    const cached_plan *found = find_plan(cudnn, args);
    if (!check(cudnn, found->parts.status, "planning", error)) {
        return false;
    }
    lks_arena scratch = {.base = args->scratch, .capacity = LIST_BYTES};
    lks_image_lists lists = {.count = found->bucket.images};
    lists.lengths = LKS_TAKE(&scratch, int32_t, lists.count);
    lists.qkv_offsets = LKS_TAKE(&scratch, int32_t, lists.count + 1);
    lists.output_offsets = LKS_TAKE(&scratch, int32_t, lists.count + 1);
    lks_cuda_list_images(cudnn->device, args, lists);
    return check(cudnn, execute(&cudnn->library, found->plan, args, lists), "running its plan",
                 error);
}
