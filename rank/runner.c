#include "rank/runner.h"

#include <sys/resource.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "kernels/trace/dispatcher.h"
#include "kernels/trace/tracer.h"
#include "rank/applying.h"
#include "rank/determinism.h"
#include "rank/steps.h"
#include "rank/timeline.h"
#include "rank/tracing.h"

/* A CUDA context takes about 520 MiB on an H100. Whatever is in use beyond this much for each of
 * our ranks, before they allocate, belongs to other processes. */
static const int64_t LARGEST_CONTEXT = 768LL << 20;

struct lks_runner {
    lks_setup setup;
    lks_placement placement;
    lks_device *device;
    bool multiplies_fp8;   /* on every rank, since they hand each other activations */
    int64_t others_memory; /* what other processes hold of the device */
    size_t budget;
    int64_t above_mean; /* how much more this rank has reserved than those on its GPU on average */

    lks_layout layout;
    lks_rank_shape shape;
    lks_capacity capacity;
    lks_footprint footprint;
    lks_memory_plan memory;

    void *reserved, *cache;
    lks_weights model;
    lks_state state;
    lks_group *group;
    lks_all2all *all2all;
    lks_collective_counts counts;
    lks_steps *steps;
    lks_candidates solutions;
    double load_seconds;
};

/* What each rank on the GPU holds, on average. */
static int64_t gpu_memory_in_use(const lks_runner *runner) {
    lks_device_memory memory = runner->device->runtime->memory(runner->device);
    return ((int64_t)(memory.total - memory.free) - runner->others_memory) /
           runner->placement.sharers;
}

/* Collective, since ranks that share a device must look at it before any of them allocates. */
static void set_budget(lks_runner *runner) {
    lks_device_memory memory = runner->device->runtime->memory(runner->device);
    MPI_Barrier(runner->setup.world->node);
    int sharers = runner->placement.sharers;
    int64_t used = (int64_t)(memory.total - memory.free);
    int64_t ours = runner->device->kind == LKS_DEVICE_CUDA ? sharers * LARGEST_CONTEXT : 0;
    runner->others_memory = lks_max(0, used - ours);
    runner->budget =
        lks_memory_budget(runner->setup.settings, memory.total, runner->others_memory, sharers);
}

/* Plans memory for `tp` ranks to a replica, and refuses what cannot fit. */
static bool plan(lks_runner *runner, int tp, lks_error *error) {
    const lks_setup *setup = &runner->setup;
    if (!lks_layout_choose(setup->settings, setup->world->size, tp, &runner->layout, error) ||
        !lks_determinism_allows(setup->architecture, runner->layout, error) ||
        !lks_choose_limits(setup->settings, setup->architecture, runner->device->kind,
                           &runner->capacity, error)) {
        return false;
    }
    runner->shape = (lks_rank_shape){
        .architecture = setup->architecture,
        .shard = lks_shard_of(setup->architecture, runner->layout, setup->world->rank),
        .device = runner->device->kind,
        .cache_dtype = lks_choose_cache_dtype(setup->settings, setup->architecture),
        .attention_parallelism = runner->device->attention_parallelism,
        .multiplies_fp8 = runner->multiplies_fp8,
    };
    runner->footprint = lks_measure_footprint(&runner->shape, &runner->capacity);
    runner->memory = lks_plan_memory(&runner->shape, &runner->footprint);
    runner->capacity.swap = lks_plan_swap(&runner->shape, setup->settings, runner->memory.weights);
    lks_capacity best_case = runner->capacity;
    return lks_choose_pages(&runner->shape, setup->settings, &runner->memory, runner->budget,
                            &best_case, error) &&
           lks_fit_model_len(setup->settings, &best_case, error);
}

/* By default each node is a replica; if the model does not fit so, as few nodes as it takes are. */
static bool choose_layout(lks_runner *runner, lks_error *error) {
    const lks_world *world = runner->setup.world;
    bool equal_nodes = lks_ranks_least(world->all, world->node_size) * world->nodes == world->size;
    int node = equal_nodes ? world->node_size : world->size;
    for (int tp = node; tp <= world->size; tp += node) {
        if (world->size % tp == 0 && lks_world_agree(world, plan(runner, tp, error), error)) {
            return true;
        }
    }
    return false;
}

static lks_collective_settings collective_settings(const lks_runner *runner) {
    lks_collective_settings settings = runner->setup.settings->collectives;
    settings.in_tree = runner->layout.in_tree;
    return settings;
}

static bool join_group(lks_runner *runner, lks_error *error) {
    lks_collective_settings settings = collective_settings(runner);
    lks_group_setup group = {
        .world = runner->setup.world,
        .placement = &runner->placement,
        .settings = &settings,
        .ranks = runner->layout.tp,
        .hidden = runner->setup.architecture->hidden,
        .max_tokens = runner->capacity.step_tokens,
        .shared_bytes = runner->footprint.shared,
        .counts = &runner->counts,
    };
    runner->group = lks_group_create(&group, error);
    return runner->group != NULL;
}

static bool join_experts(lks_runner *runner, lks_error *error) {
    if (!runner->shape.shard.experts.dispatches) {
        return true;
    }
    lks_collective_settings settings = collective_settings(runner);
    lks_all2all_setup all2all = {
        .world = runner->setup.world,
        .placement = &runner->placement,
        .settings = &settings,
        .size = lks_largest_all2all(&runner->shape, &runner->capacity),
        .counts = &runner->counts,
    };
    runner->all2all = lks_all2all_create(&all2all, error);
    return runner->all2all != NULL;
}

/* Takes everything but the cache in one allocation, and loads the weights. */
static bool reserve_and_load(lks_runner *runner, lks_error *error) {
    const lks_footprint *footprint = &runner->footprint;
    lks_arena memory = {.capacity = runner->memory.weights + runner->memory.workspace};
    memory.base = runner->device->runtime->allocate(runner->device, memory.capacity, error);
    runner->reserved = memory.base;
    if (!memory.base) {
        return false;
    }
    runner->model = lks_weights_place(runner->shape.architecture, runner->shape.shard,
                                      runner->multiplies_fp8, &memory);
    runner->state = lks_place_state(&runner->shape, &runner->capacity, &memory);
    lks_steps_setup steps = {
        .pass = {.model = &runner->model,
                 .state = &runner->state,
                 .device = runner->device,
                 .group = runner->group,
                 .all2all = runner->all2all,
                 .workspace = {.base = lks_arena_take(&memory, footprint->activations),
                               .capacity = footprint->activations},
                 .shared = lks_group_memory(runner->group)},
        .capacity = &runner->capacity,
        .staging_bytes = footprint->staging,
        .swap_bytes = runner->capacity.swap.bytes,
        .counts = &runner->counts,
    };
    steps.staging = lks_arena_take(&memory, footprint->staging);
    runner->steps = lks_steps_create(&steps, error);
    return runner->steps && lks_weights_load(&runner->model, runner->setup.weights, runner->device,
                                             runner->setup.world->threads, error);
}

/* Before graphs are captured, so that they hold the solutions' kernels. */
static bool apply_solutions(lks_runner *runner, lks_error *error) {
    const lks_world *world = runner->setup.world;
    const lks_settings *settings = runner->setup.settings;
    return !settings->apply ||
           (lks_applying_start(world, runner->device, settings, &runner->solutions, error) &&
            lks_world_agree(world, lks_steps_rehearse(runner->steps, error), error) &&
            lks_applying_choose(world, runner->device, settings, runner->capacity.step_tokens,
                                &runner->solutions, error));
}

/* A tracer sees nothing of what a graph replays. */
static bool capture(lks_runner *runner, lks_error *error) {
    const lks_settings *settings = runner->setup.settings;
    return settings->enforce_eager || settings->trace_dir ||
           lks_steps_capture(runner->steps, error);
}

/* Collective. Ranks on one GPU can measure only their sum, and their shards may differ in size. */
static void compare_with_sharers(lks_runner *runner) {
    int64_t reserved = (int64_t)(lks_memory_plan_total(&runner->memory) - runner->memory.runtime);
    runner->above_mean =
        reserved - lks_sharers_mean(runner->setup.world, &runner->placement, reserved);
}

/* What libraries and graphs take cannot be computed, so they are made once and measured. */
static bool measure_runtime(lks_runner *runner, lks_error *error) {
    const lks_world *world = runner->setup.world;
    if (runner->device->kind != LKS_DEVICE_CUDA) {
        return true;
    }
    bool ok = lks_steps_rehearse(runner->steps, error) && capture(runner, error);
    if (!lks_world_agree(world, ok, error)) {
        return false;
    }
    compare_with_sharers(runner);
    runner->memory.runtime = lks_max(0, gpu_memory_in_use(runner) + runner->above_mean -
                                            (int64_t)lks_memory_plan_total(&runner->memory));
    return true;
}

static bool allocate_cache(lks_runner *runner, lks_error *error) {
    const lks_setup *setup = &runner->setup;
    lks_capacity *capacity = &runner->capacity;
    bool ok = lks_choose_pages(&runner->shape, setup->settings, &runner->memory, runner->budget,
                               capacity, error);
    if (!lks_world_agree(setup->world, ok, error)) {
        return false;
    }
    capacity->pages = (int)lks_ranks_least(setup->world->all, capacity->pages);
    capacity->states = (int)lks_ranks_least(setup->world->all, capacity->states);
    for (int pool = 0; pool < LKS_POOLS; pool++) {
        int64_t *bytes = &capacity->swap.page_bytes[pool];
        *bytes = -lks_ranks_least(setup->world->all, -*bytes);
    }
    runner->memory.cache = lks_cache_bytes(&runner->state.cache, capacity);
    if (!lks_fit_model_len(setup->settings, capacity, error)) {
        return false;
    }
    compare_with_sharers(runner);
    size_t bytes = lks_max(1, (int64_t)runner->memory.cache);
    runner->cache = runner->device->runtime->allocate(runner->device, bytes, error);
    if (runner->cache) {
        lks_cache_place_pages(&runner->state.cache, capacity, runner->cache);
    }
    return lks_world_agree(setup->world, runner->cache && capture(runner, error), error);
}

static bool start_profile(lks_runner *runner, lks_error *error) {
    const char *path = runner->setup.settings->profile;
    return !path || lks_timeline_start(runner->setup.world, runner->device, path, error);
}

static bool start_trace(lks_runner *runner, lks_error *error) {
    const char *folder = runner->setup.settings->trace_dir;
    return !folder || lks_tracing_start(runner->setup.world, runner->device, folder, error);
}

static void explain_experts(const lks_runner *runner) {
    lks_expert_spread spread = runner->shape.shard.experts.spread;
    lks_log("%d experts in %d group%s (ep) of %d rank%s", spread.experts, spread.groups,
            spread.groups == 1 ? "" : "s", spread.split, spread.split == 1 ? "" : "s");
    lks_all2all_explain(runner->all2all);
}

static void explain(const lks_runner *runner) {
    const lks_memory_plan *memory = &runner->memory;
    const lks_capacity *capacity = &runner->capacity;
    const lks_world *world = runner->setup.world;
    if (runner->placement.why_cpu.message[0]) {
        lks_log("running on the CPU: %s", runner->placement.why_cpu.message);
    }
    lks_log("%s on %d rank%s (tp %d, dp %d) of %s, ready in %.1f s",
            runner->setup.architecture->model_type, world->size, world->size == 1 ? "" : "s",
            runner->layout.tp, runner->layout.dp, runner->device->name, runner->load_seconds);
    if (world->nodes > 1) {
        lks_log("%d nodes, joined by Open MPI over %s", world->nodes, world->transport);
    }
    if (runner->device->kind == LKS_DEVICE_CUDA && runner->placement.sharers > 1) {
        lks_log("%d ranks share one GPU, which is slow unless an MPS daemon runs",
                runner->placement.sharers);
    }
    if (runner->layout.in_tree) {
        lks_log("deterministic: any layout gives these answers, with this build on %s",
                runner->device->instructions);
    }
    lks_group_explain(runner->group);
    if (runner->all2all) {
        explain_experts(runner);
    }
    lks_log("memory plan of rank 0: weights %s, workspace %s, collectives %s, runtime %s, "
            "cache %s; %s in all",
            lks_bytes((int64_t)memory->weights).text, lks_bytes((int64_t)memory->workspace).text,
            lks_bytes((int64_t)memory->collectives).text, lks_bytes((int64_t)memory->runtime).text,
            lks_bytes((int64_t)memory->cache).text,
            lks_bytes((int64_t)lks_memory_plan_total(memory)).text);
    bool lowered = !runner->setup.settings->max_model_len &&
                   capacity->max_model_len < runner->setup.architecture->max_positions;
    lks_log("the cache holds %s tokens; up to %s sequences of %s tokens%s",
            lks_count((int64_t)(capacity->pages - 1) * LKS_PAGE_TOKENS).text,
            lks_count(lks_running_limit(capacity)).text, lks_count(capacity->max_model_len).text,
            lowered ? ", which is less than the model allows" : "");
    for (int group = 1; group < capacity->group_count; group++) {
        lks_log("layers with a window of %s keep only that, in a pool of %s tokens",
                lks_count(capacity->groups[group].window).text,
                lks_count((int64_t)(lks_pool_pages(capacity, group) - 1) * LKS_PAGE_TOKENS).text);
    }
    if (capacity->states) {
        lks_log("it also holds %s recurrent states of %s, for running sequences and prefixes",
                lks_count(capacity->states).text,
                lks_bytes(capacity->swap.page_bytes[LKS_STATE_POOL]).text);
    }
}

lks_runner *lks_runner_create(const lks_setup *setup, lks_error *error) {
    double start = lks_now();
    lks_runner *runner = LKS_NEW(lks_runner, 1);
    runner->setup = *setup;
    if (!lks_place(setup->world, setup->settings->device, setup->settings->portable_kernels,
                   &runner->placement, error)) {
        free(runner);
        return NULL;
    }
    runner->device = runner->placement.device;
    runner->device->deterministic = setup->settings->deterministic;
    runner->multiplies_fp8 = lks_ranks_least(setup->world->all, runner->device->multiplies_fp8);
    set_budget(runner);
    bool ok =
        (!setup->settings->deterministic ||
         lks_devices_are_alike(setup->world, runner->device, error)) &&
        lks_layout_suits(setup->settings, setup->architecture, error) &&
        choose_layout(runner, error) && join_group(runner, error) && join_experts(runner, error) &&
        lks_world_agree(setup->world, reserve_and_load(runner, error), error) &&
        apply_solutions(runner, error) && measure_runtime(runner, error) &&
        allocate_cache(runner, error) && start_profile(runner, error) && start_trace(runner, error);
    if (!ok) {
        lks_runner_destroy(runner);
        return NULL;
    }
    runner->load_seconds = lks_now() - start;
    if (setup->world->rank == 0) {
        explain(runner);
    }
    return runner;
}

void lks_runner_destroy(lks_runner *runner) {
    lks_device *device = runner->device;
    device->runtime->finish(device, &(lks_error){{0}});
    if (device->profile && runner->setup.settings->profile) {
        lks_timeline_save(runner->setup.world, device, runner->setup.settings->profile);
    }
    if (device->tracer) {
        lks_tracing_save(runner->setup.world, device, runner->setup.settings->trace_dir);
    }
    lks_tracer_stop(device);
    lks_profile_stop(device);
    lks_dispatcher_stop(device);
    lks_candidates_free(&runner->solutions);
    lks_steps_destroy(runner->steps);
    lks_all2all_destroy(runner->all2all);
    lks_group_destroy(runner->group);
    lks_weights_release(&runner->model);
    device->runtime->release(device, runner->cache);
    device->runtime->release(device, runner->reserved);
    device->runtime->close(device);
    free(runner);
}

static size_t memory_used(const lks_runner *runner) {
    if (runner->device->kind == LKS_DEVICE_CUDA) {
        return gpu_memory_in_use(runner) + runner->above_mean;
    }
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return (size_t)usage.ru_maxrss << 10;
}

lks_runner_report lks_runner_describe(const lks_runner *runner) {
    lks_step_seconds seconds = lks_steps_seconds(runner->steps);
    return (lks_runner_report){
        .layout = runner->layout,
        .capacity = runner->capacity,
        .cache_dtype = runner->shape.cache_dtype,
        .device = runner->device->kind,
        .device_name = runner->device->name,
        .multiplies_fp8 = runner->multiplies_fp8,
        .ranks_on_device = runner->placement.sharers,
        .memory = runner->memory,
        .memory_used = memory_used(runner),
        .collectives = runner->counts,
        .load_seconds = runner->load_seconds,
        .busy_seconds = seconds.busy,
        .idle_seconds = seconds.idle,
        .solutions = runner->setup.settings->apply ? &runner->solutions : NULL,
    };
}

void lks_runner_launch(lks_runner *runner, const lks_plan *plan) {
    lks_steps_launch(runner->steps, plan);
}

void lks_runner_mask(lks_runner *runner, const lks_plan_masks *masks) {
    lks_steps_mask(runner->steps, masks);
}

bool lks_runner_ready(lks_runner *runner) {
    return lks_steps_ready(runner->steps);
}

const lks_sample *lks_runner_collect(lks_runner *runner, lks_error *error) {
    return lks_steps_collect(runner->steps, runner->setup.settings->collectives.stall_timeout,
                             error);
}

bool lks_runner_tally_experts(lks_runner *runner, lks_buffer *tallies, lks_error *error) {
    size_t bytes = runner->state.tally_bytes;
    void *copy = lks_allocate(bytes, 1);
    lks_device_copy(runner->device, copy, runner->state.expert_tally, bytes);
    bool ok = runner->device->runtime->finish(runner->device, error);
    lks_buffer_truncate(tallies, 0);
    lks_buffer_append(tallies, copy, bytes);
    free(copy);
    return ok;
}
