/* Large matrix products, through cuBLASLt. */
#pragma once

#include "kernels/cuda/cuda_device.h"

lks_blas *lks_blas_open(lks_device *device, lks_error *error);
void lks_blas_close(lks_blas *blas);

/* The linear op without its gate, for BF16, or FP8 weights with FP8 inputs, and then GELU's tanh
 * approximation if asked. Returns false, having queued nothing, if the library has no such product.
 */
bool lks_blas_multiply(lks_device *device, const lks_linear_args *args, bool gelu);

/* With a scale for each row, cuBLASLt has only one kernel, which is slow for few tokens. For those,
 * this gives an FP8 product's sums without scales or bias, [tokens, weight.rows], which last until
 * the next call. Otherwise it does nothing, and gives NULL. */
const float *lks_blas_sum_codes(lks_device *device, const lks_linear_args *args);
