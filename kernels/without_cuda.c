/* Takes the place of kernels/cuda/ in a build made without the CUDA toolkit. */
#include "kernels/device.h"

int lks_cuda_count(lks_error *why_none) {
    lks_error_set(why_none, "this build has no CUDA support; build it again where nvcc exists");
    return 0;
}

lks_device *lks_cuda_open(int ordinal, bool portable, lks_error *error) {
    (void)ordinal;
    (void)portable;
    lks_cuda_count(error);
    return NULL;
}
