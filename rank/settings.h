/* How the user wants the engine run. A count of zero asks for the default. */
#pragma once

#include "collectives/settings.h"
#include "kernels/device.h"
#include "rank/vision/tower.h"

/* In the order of --kv-cache-dtype's words. */
typedef enum {
    LKS_CACHE_AUTO,
    LKS_CACHE_BF16,
    LKS_CACHE_FP8,
    LKS_CACHE_FP8_E4M3, /* the same, by its full name */
    LKS_CACHE_NVFP4,
} lks_cache_choice;

typedef struct {
    int tp, dp, ep;
    bool expert_parallel; /* an ep of all ranks */
    lks_tower_split tower_split;
    lks_device_kind device;
    double gpu_memory_utilization;
    bool enforce_eager, portable_kernels;
    int max_model_len, max_num_seqs, max_num_batched_tokens;
    lks_cache_choice kv_cache_dtype;
    long long kv_cache_tokens;
    double swap_space; /* GiB for each rank */
    bool prefix_caching, async_scheduling;
    bool deterministic;
    lks_collective_settings collectives;
    const char *profile;           /* where to write a timeline, or NULL */
    const char *trace_dir, *apply; /* trace sets to write and to take kernels from, or NULL */
    bool apply_if_slower;
} lks_settings;

static inline lks_settings lks_default_settings(void) {
    return (lks_settings){
        .gpu_memory_utilization = 0.9,
        .prefix_caching = true,
        .async_scheduling = true,
        .collectives = {.fuse_allreduce = true, .fuse_quantisation = true, .stall_timeout = 600},
    };
}
