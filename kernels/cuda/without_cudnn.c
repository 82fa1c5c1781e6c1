/* Stands in where the build found no cuDNN headers. */
#include "kernels/cuda/image_attention.h"

#define ABSENT "this build was made without cudnn.h"

lks_cudnn *lks_cudnn_open(lks_device *device, lks_error *error) {
    (void)device;
    lks_error_set(error, ABSENT);
    return NULL;
}

void lks_cudnn_close(lks_cudnn *cudnn) {
    (void)cudnn;
}

bool lks_cudnn_attend(lks_cudnn *cudnn, const lks_image_attention_args *args, lks_error *error) {
    (void)cudnn;
    (void)args;
    return LKS_FAIL(error, ABSENT);
}
