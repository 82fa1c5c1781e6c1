/* The memory plan that a job would make on GPUs that are not at hand. It takes the runner's steps
 * for every rank in turn, and estimates the one part that the runner measures. */
#pragma once

#include "rank/memory_plan.h"

enum {
    /* What the CUDA context, cuBLASLt and the graphs take of each GPU: Llama-3.1-8B and
     * Qwen3-30B-A3B measured 590 and 607 MiB on an H200. */
    LKS_RUNTIME_ESTIMATE = 600 << 20
};

typedef struct {
    size_t memory; /* all that CUDA reports, of which no other process holds any */
    int processors;
    bool multiplies_fp8;
} lks_gpu_size;

typedef struct {
    lks_layout layout;
    lks_dtype cache_dtype;
    lks_capacity capacity;  /* of each replica */
    lks_memory_plan memory; /* of the rank that takes the most */
} lks_job_plan;

/* Each rank has a GPU to itself. It refuses what the job would refuse, in the same words. */
bool lks_plan_job(const lks_settings *settings, const lks_architecture *architecture,
                  lks_layout layout, lks_gpu_size gpu, lks_job_plan *plan, lks_error *error);
