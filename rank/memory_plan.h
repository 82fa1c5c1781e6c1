/* Where one rank's device memory goes, worked out before any of it is taken. Nothing here needs
 * the device itself. */
#pragma once

#include "rank/models/forward.h"
#include "rank/schedule/plan.h"
#include "rank/settings.h"

typedef struct {
    size_t weights;
    size_t workspace;   /* activations, logits, page tables and histories */
    size_t collectives; /* buffers that peers may map */
    size_t runtime;     /* the CUDA context, libraries and graphs */
    size_t cache;
} lks_memory_plan;

static inline size_t lks_memory_plan_total(const lks_memory_plan *plan) {
    return plan->weights + plan->workspace + plan->collectives + plan->runtime + plan->cache;
}

/* What a rank's needs depend on. */
typedef struct {
    const lks_architecture *architecture;
    lks_shard shard;
    lks_device_kind device;
    lks_dtype cache_dtype;
    int attention_parallelism;
    bool multiplies_fp8;
} lks_rank_shape;

/* Exact sizes, from a dry run of the real forward pass. */
typedef struct {
    size_t weights, state, staging, activations, shared, all2all;
} lks_footprint;

/* The type of cached keys and values: the user's choice, or else the checkpoint's. */
lks_dtype lks_choose_cache_dtype(const lks_settings *settings,
                                 const lks_architecture *architecture);

/* Refuses delta layers whose shape the CUDA kernels do not take. */
bool lks_cuda_runs_delta(lks_delta_shape shape, lks_error *error);

/* The limits of a step from the settings and the defaults for the device; all but `pages`. */
bool lks_choose_limits(const lks_settings *settings, const lks_architecture *architecture,
                       lks_device_kind device, lks_capacity *capacity, lks_error *error);

/* Gives the state, but for its cache, its place in `memory`, which is zeroed or only counts. */
lks_state lks_place_state(const lks_rank_shape *shape, const lks_capacity *capacity,
                          lks_arena *memory);

/* With expert parallelism: a full step on every replica, all of which may go to one rank. */
lks_all2all_size lks_largest_all2all(const lks_rank_shape *shape, const lks_capacity *capacity);

lks_footprint lks_measure_footprint(const lks_rank_shape *shape, const lks_capacity *capacity);

/* The plan without runtime and cache. */
lks_memory_plan lks_plan_memory(const lks_rank_shape *shape, const lks_footprint *footprint);

/* What each of the `sharers` ranks on a device may use, when other processes hold `others` of its
 * `total` bytes. */
size_t lks_memory_budget(const lks_settings *settings, size_t total, int64_t others, int sharers);

size_t lks_planned_cache_bytes(const lks_rank_shape *shape, const lks_capacity *capacity);

/* How many states and pages this rank can keep when it may use `budget` bytes in all. Refuses a
 * plan or a
 * --kv-cache-tokens that does not fit. */
bool lks_choose_pages(const lks_rank_shape *shape, const lks_settings *settings,
                      const lks_memory_plan *plan, size_t budget, lks_capacity *capacity,
                      lks_error *error);

/* Lowers a default max_model_len to what the pages hold, and refuses one that the user chose. */
bool lks_fit_model_len(const lks_settings *settings, lks_capacity *capacity, lks_error *error);

/* The swap space of this rank alone, which has `weights` bytes of them. */
lks_swap_space lks_plan_swap(const lks_rank_shape *shape, const lks_settings *settings,
                             size_t weights);
