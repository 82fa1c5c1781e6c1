/* Synthetic requests through the real engine: distinct random prompts, so nothing hits the prefix
 * cache, and answers of a fixed length. */
#pragma once

#include "launcher/bench/floor.h"
#include "rank/engine.h"

typedef struct {
    const lks_bench *bench;
    lks_engine *engine;
    lks_floor_basis floor;
    int input_len, output_len;
    int64_t submitted;
    lks_events events; /* of the last step */
} lks_workload;

/* Collective. Starts the engine as `run` does, and calls `measure` on rank 0. Returns the status.
 */
int lks_with_workload(const lks_bench *bench, void (*measure)(lks_workload *), lks_error *error);

/* Submits the next request, whose events will name `owner`. */
void lks_workload_submit(lks_workload *workload, void *owner);

/* Steps the engine, and returns what happened. A fault aborts the job. */
const lks_events *lks_workload_step(lks_workload *workload);

/* The `measure` of bench latency --request-rate. */
void lks_measure_arrivals(lks_workload *workload);

/* The totals so far, at the end of a step. */
typedef struct {
    double seconds; /* since the first submission */
    int64_t prompt_tokens, generated_tokens, finished;
} lks_progress_point;

typedef LKS_ARRAY(lks_progress_point) lks_timeline;

/* Runs `requests` to their end. A fault aborts the job. The caller frees the timeline's items. */
lks_timeline lks_workload_run(lks_workload *workload, int requests);

/* The separate devices at work, which a floor for one is divided by. */
double lks_workload_devices(const lks_workload *workload);

/* Reports how the tokens so far fell on the experts, and returns lks_step_floor's touched_share. */
double lks_workload_report_experts(lks_workload *workload);

/* Reports the floor's share of the time taken, and any rate in it that was not measured. */
void lks_workload_report_floor(const lks_workload *workload, double share);
