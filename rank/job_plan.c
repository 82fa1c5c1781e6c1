#include "rank/job_plan.h"

#include <limits.h>

#include "base/memory.h"
#include "rank/determinism.h"

typedef struct {
    lks_rank_shape shape;
    lks_memory_plan memory;
} rank_plan;

/* Every rank keeps as many pages and states as the one with the least room can. */
static bool agree_on_pages(const lks_settings *settings, const rank_plan *ranks, int count,
                           size_t budget, lks_capacity *capacity, lks_error *error) {
    int pages = INT_MAX;
    int states = INT_MAX;
    for (int i = 0; i < count; i++) {
        if (!lks_choose_pages(&ranks[i].shape, settings, &ranks[i].memory, budget, capacity,
                              error)) {
            return false;
        }
        pages = (int)lks_min(pages, capacity->pages);
        states = (int)lks_min(states, capacity->states);
    }
    capacity->pages = pages;
    capacity->states = states;
    return lks_fit_model_len(settings, capacity, error);
}

static lks_memory_plan largest_plan(const rank_plan *ranks, int count,
                                    const lks_capacity *capacity) {
    lks_memory_plan largest = {0};
    for (int i = 0; i < count; i++) {
        lks_memory_plan memory = ranks[i].memory;
        memory.cache = lks_planned_cache_bytes(&ranks[i].shape, capacity);
        if (lks_memory_plan_total(&memory) > lks_memory_plan_total(&largest)) {
            largest = memory;
        }
    }
    return largest;
}

bool lks_plan_job(const lks_settings *settings, const lks_architecture *architecture,
                  lks_layout layout, lks_gpu_size gpu, lks_job_plan *plan, lks_error *error) {
    *plan = (lks_job_plan){.layout = layout,
                           .cache_dtype = lks_choose_cache_dtype(settings, architecture)};
    if (!lks_determinism_allows(architecture, layout, error) ||
        !lks_choose_limits(settings, architecture, LKS_DEVICE_CUDA, &plan->capacity, error)) {
        return false;
    }
    int count = layout.ep ? layout.tp * layout.dp : layout.tp; /* or else replicas are alike */
    rank_plan *ranks = LKS_NEW(rank_plan, count);
    for (int i = 0; i < count; i++) {
        ranks[i].shape = (lks_rank_shape){
            .architecture = architecture,
            .shard = lks_shard_of(architecture, layout, i),
            .device = LKS_DEVICE_CUDA,
            .cache_dtype = plan->cache_dtype,
            .multiplies_fp8 = gpu.multiplies_fp8,
            .attention_parallelism = lks_cuda_attention_parallelism(gpu.processors),
        };
        lks_footprint footprint = lks_measure_footprint(&ranks[i].shape, &plan->capacity);
        ranks[i].memory = lks_plan_memory(&ranks[i].shape, &footprint);
        ranks[i].memory.runtime = LKS_RUNTIME_ESTIMATE;
    }
    size_t budget = lks_memory_budget(settings, gpu.memory, 0, 1);
    bool fits = agree_on_pages(settings, ranks, count, budget, &plan->capacity, error);
    if (fits) {
        plan->memory = largest_plan(ranks, count, &plan->capacity);
    }
    free(ranks);
    return fits;
}
