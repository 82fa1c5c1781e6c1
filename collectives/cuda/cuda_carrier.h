/* The kernels of CUDA's carrier; collectives/carrier.h says what they do. */
#pragma once

#include "kernels/cuda/cuda_device.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "collectives/peers.h"

void lks_cuda_empty_inbox(lks_device *device, lks_bf16 *inbox, size_t bytes);
void lks_cuda_one_shot(lks_device *device, const lks_peers *peers,
                       const lks_peer_allreduce_args *args);
void lks_cuda_two_shot(lks_device *device, const lks_peers *peers,
                       const lks_peer_allreduce_args *args);
void lks_cuda_push(lks_device *device, const lks_peers *peers, const lks_push_args *args);
void lks_cuda_dispatch(lks_device *device, const lks_peers *peers, const lks_all2all_args *args);
void lks_cuda_combine(lks_device *device, const lks_peers *peers, const lks_all2all_args *args);

/* What those two do when they are given an inbox. */
void lks_cuda_dispatch_few(lks_device *device, const lks_peers *peers,
                           const lks_all2all_args *args);
void lks_cuda_combine_few(lks_device *device, const lks_peers *peers, const lks_all2all_args *args);

#ifdef __cplusplus
}
#endif
