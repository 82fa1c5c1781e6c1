/* The CUDA device as its ops and collectives see it. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/device.h"

typedef struct lks_blas lks_blas;
typedef struct lks_cudnn lks_cudnn;

typedef struct {
    lks_device base;
    cudaStream_t stream;
    int processors;
    int shared_bytes; /* the most that a block may have */
    bool portable;    /* --portable-kernels */
    bool hopper;      /* its own instructions may be used */

    bool overlaps;   /* a kernel may start while the one before it runs; see launch.cuh */
    bool fence_next; /* but not the next one */
    lks_blas *blas;
    lks_cudnn *cudnn; /* NULL unless images are expected, and it has passed its trial */
    bool warned_of_cudnn;
    bool failed;
    lks_error failure; /* the first */
} lks_cuda_device;

static inline lks_cuda_device *lks_cuda(lks_device *device) {
    return (lks_cuda_device *)device;
}

/* Keeps the first failure for the next wait to report. Both return whether all was well. */
bool lks_cuda_check(lks_device *device, cudaError_t status, const char *what);
bool lks_cuda_fail(lks_device *device, const char *what, const char *cause);

void lks_cuda_fill_dummy(lks_device *device, const lks_fill_dummy_args *args);
void lks_cuda_fill_codes(lks_device *device, const lks_fill_codes_args *args);
void lks_cuda_pack(lks_device *device, const lks_matrix *matrix);
void lks_cuda_embed(lks_device *device, const lks_embed_args *args);
void lks_cuda_add_norm(lks_device *device, const lks_add_norm_args *args);
void lks_cuda_quantise(lks_device *device, const lks_quantise_args *args);
void lks_cuda_gate(lks_device *device, const lks_gate_args *args);
void lks_cuda_blend(lks_device *device, const lks_blend_args *args);
void lks_cuda_cap(lks_device *device, const lks_cap_args *args);
void lks_cuda_rotate(lks_device *device, const lks_rotate_args *args);
void lks_cuda_decode_attention(lks_device *device, const lks_attention_args *args);
void lks_cuda_prefill_attention(lks_device *device, const lks_attention_args *args);
/* The same on Hopper, for heads of up to 256. Its bits are not those of the other two. */
void lks_cuda_hopper_attention(lks_device *device, const lks_attention_args *args);
/* Decode items, none of them split, with the very arithmetic of prefill. */
void lks_cuda_decode_as_prefill(lks_device *device, const lks_attention_args *args);
void lks_cuda_adapt(lks_device *device, const lks_adapt_args *args);
void lks_cuda_sum_tree(lks_device *device, const lks_sum_tree_args *args);
void lks_cuda_delta_rule(lks_device *device, const lks_delta_args *args);
void lks_cuda_route(lks_device *device, const lks_route_args *args);
/* Whether a cache's rows are whole runs, as kernels/cuda/pages.cuh has them. */
static inline bool lks_cuda_reads_runs(const lks_attention_args *args) {
    return args->cache.dtype == LKS_BF16 || args->shape.head_dim % 16 == 0;
}

void lks_cuda_gather(lks_device *device, const lks_gather_args *args);
void lks_cuda_expect_images(lks_device *device, lks_image_heads shape);
void lks_cuda_prepare_patches(lks_device *device, const lks_prepare_patches_args *args);
void lks_cuda_layer_norm(lks_device *device, const lks_layer_norm_args *args);
void lks_cuda_rotate_patches(lks_device *device, const lks_rotate_patches_args *args);
void lks_cuda_image_attention(lks_device *device, const lks_image_attention_args *args);
void lks_cuda_move_rows(lks_device *device, const lks_move_rows_args *args);
void lks_cuda_scatter(lks_device *device, const lks_scatter_args *args);
void lks_cuda_copy_pages(lks_device *device, const lks_copy_pages_args *args);
void lks_cuda_sample(lks_device *device, const lks_sample_args *args);
void lks_cuda_remember(lks_device *device, const lks_remember_args *args);
void lks_cuda_read_through(lks_device *device, const void *source, size_t bytes);

const lks_ops *lks_cuda_ops(void);

#ifdef __cplusplus
}
#endif
