/* cuDNN's plan for attention within images of any lengths that lie end to end.
 *
 * Before 9.15 its single attention operation takes no lengths, so this is the graph of products,
 * mask and softmax that cuDNN knows as attention and fuses, node for node as its C++ frontend makes
 * it. */
#pragma once

#include <cudnn.h>

#include "base/array.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/dynamic.h"

typedef struct {
    LKS_FUNCTION(cudnnBackendCreateDescriptor);
    LKS_FUNCTION(cudnnBackendDestroyDescriptor);
    LKS_FUNCTION(cudnnBackendExecute);
    LKS_FUNCTION(cudnnBackendFinalize);
    LKS_FUNCTION(cudnnBackendGetAttribute);
    LKS_FUNCTION(cudnnBackendSetAttribute);
    LKS_FUNCTION(cudnnCreate);
    LKS_FUNCTION(cudnnDestroy);
    LKS_FUNCTION(cudnnGetErrorString);
    LKS_FUNCTION(cudnnSetStream);
    cudnnHandle_t handle;
} lks_cudnn_library;

/* Descriptors that refer to each other, and so live and die together. Once a call has failed,
 * `status` says why and later ones do nothing. */
typedef struct {
    const lks_cudnn_library *library;
    LKS_ARRAY(cudnnBackendDescriptor_t) made;
    cudnnStatus_t status;
} lks_descriptors;

typedef struct {
    cudnnBackendAttributeName_t name;
    cudnnBackendAttributeType_t type;
    int64_t count; /* 0 leaves it unset */
    const void *values;
} lks_attribute;

/* Creates a descriptor, sets its attributes and finalises it. */
cudnnBackendDescriptor_t lks_describe(lks_descriptors *set, cudnnBackendDescriptorType_t type,
                                      const lks_attribute *attributes, size_t count);
void lks_descriptors_free(lks_descriptors *set);

/* The ids of what a plan is run on. Lengths are [images] of patches, and offsets [images + 1] of
 * elements, both int32. The last two are floats on the host. */
typedef enum {
    LKS_CUDNN_QUERIES = 1,
    LKS_CUDNN_KEYS,
    LKS_CUDNN_VALUES,
    LKS_CUDNN_OUTPUT,
    LKS_CUDNN_QUERY_OFFSETS,
    LKS_CUDNN_KEY_OFFSETS,
    LKS_CUDNN_VALUE_OFFSETS,
    LKS_CUDNN_OUTPUT_OFFSETS,
    LKS_CUDNN_QUERY_LENGTHS,
    LKS_CUDNN_KEY_LENGTHS,
    LKS_CUDNN_SCALE,
    LKS_CUDNN_MASKED_SCORE,
    LKS_CUDNN_OPERANDS = LKS_CUDNN_MASKED_SCORE,
} lks_cudnn_operand;

/* The most that one plan takes. Images that it does not have are given no patches. */
typedef struct {
    lks_image_heads shape;
    int images, longest;
} lks_cudnn_bucket;

/* The graph's operations go to the plan of the first engine that takes them with no more than
 * `workspace` bytes. It belongs to `set`, and is NULL if there is none. */
cudnnBackendDescriptor_t lks_cudnn_plan(lks_descriptors *set, lks_cudnn_bucket bucket,
                                        size_t workspace);
