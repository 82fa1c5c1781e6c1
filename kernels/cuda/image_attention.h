/* The two ways in which CUDA runs the image_attention op: through cuDNN, and with our kernel. */
#pragma once

#include "kernels/cuda/cuda_device.h"

#ifdef __cplusplus
extern "C" {
#endif

void lks_cuda_portable_image_attention(lks_device *device, const lks_image_attention_args *args);

/* What cuDNN wants to know of the images, for `count` of them. Those past the last are empty. */
typedef struct {
    int32_t *lengths;                      /* [count], in patches */
    int32_t *qkv_offsets, *output_offsets; /* [count + 1], in elements */
    int count;
} lks_image_lists;

void lks_cuda_list_images(lks_device *device, const lks_image_attention_args *args,
                          lks_image_lists lists);

lks_cudnn *lks_cudnn_open(lks_device *device, lks_error *error);
void lks_cudnn_close(lks_cudnn *cudnn);

/* Queues the op, or says why cuDNN cannot. The first call in each bucket of sizes compiles a plan.
 */
bool lks_cudnn_attend(lks_cudnn *cudnn, const lks_image_attention_args *args, lks_error *error);

#ifdef __cplusplus
}
#endif
