/* One rank's part of a replica: its device, its shard of the weights and its cache. It runs step
 * plans in order, and knows nothing of requests. */
#pragma once

#include "collectives/world.h"
#include "kernels/trace/candidates.h"
#include "rank/layout.h"
#include "rank/memory_plan.h"
#include "rank/models/architecture.h"
#include "rank/schedule/plan.h"
#include "weights/model_file.h"

typedef struct lks_runner lks_runner;

/* Everything that it points to must outlive the runner. */
typedef struct {
    const lks_world *world;
    const lks_settings *settings;
    const lks_architecture *architecture;
    const lks_model_file *weights; /* NULL for dummy weights */
} lks_setup;

typedef struct {
    lks_layout layout;
    lks_capacity capacity;
    lks_dtype cache_dtype;
    lks_device_kind device;
    const char *device_name;
    bool multiplies_fp8;
    int ranks_on_device;
    lks_memory_plan memory;
    size_t memory_used; /* as the GPU reports it now; on the CPU, the process's resident peak */
    lks_collective_counts collectives;
    double load_seconds;
    /* Over the collected steps, by the device's clock: inside steps, and between them. */
    double busy_seconds, idle_seconds;
    const lks_candidates *solutions; /* with --apply */
} lks_runner_report;

/* Collective over the world. Opens the device, plans memory, loads the shard and captures graphs;
 * rank 0 logs the plan. It fails on all ranks or none, with one message. */
lks_runner *lks_runner_create(const lks_setup *setup, lks_error *error);

/* Collective over the world. */
void lks_runner_destroy(lks_runner *runner);

lks_runner_report lks_runner_describe(const lks_runner *runner);

/* Queues a step; on the CPU that runs it. The plan may be reused at once. Every rank of the replica
 * launches the same plans, replicas that share experts launch as many, and at most
 * LKS_STEPS_IN_FLIGHT may be uncollected. */
void lks_runner_launch(lks_runner *runner, const lks_plan *plan);

/* A step whose plan has masks stops before sampling until it is given them. Nothing more may be
 * launched meanwhile. */
void lks_runner_mask(lks_runner *runner, const lks_plan_masks *masks);

/* Whether collecting would return without waiting. */
bool lks_runner_ready(lks_runner *runner);

/* Waits for the oldest uncollected step and gives a sample for each of its rows, the same on every
 * rank of the replica, valid until the next launch. NULL is a fault, after which the job cannot go
 * on: a device error, or a peer that never arrived. */
const lks_sample *lks_runner_collect(lks_runner *runner, lks_error *error);

/* Waits for the launched steps, and sets `tallies` to this rank's, as lks_expert_load_add takes
 * them. */
bool lks_runner_tally_experts(lks_runner *runner, lks_buffer *tallies, lks_error *error);
