/* OUT.manifest.json: what ran, how, and with what outcome. docs/batch.md lists its fields. */
#pragma once

#include <jansson.h>

#include "launcher/batch/digest_set.h"
#include "launcher/batch/tally.h"
#include "launcher/model.h"
#include "launcher/options.h"
#include "rank/engine.h"

enum {
    LKS_MANIFEST_FORMAT = 1
};

typedef struct {
    const char *status; /* "finished", "stopped" or "failed" */
    const lks_options *options;
    const lks_world *world;
    const lks_model *model;
    uint64_t model_stamp;
    lks_digest input; /* means something only when the job is finished */
    lks_tally tally;
    lks_runner_report report;
    lks_engine_counts counts;
    const lks_expert_load *experts; /* NULL for a dense model */
    int64_t first_started;          /* seconds since 1970 */
    double start_seconds, run_seconds;
} lks_manifest;

json_t *lks_manifest_describe(const lks_manifest *manifest);

/* The manifest of shards' merged results: their counters summed, and themselves under "parts". It
 * takes over `parts`, an array that is not empty. */
json_t *lks_manifest_join(json_t *parts);

/* Replaces the file, and releases `description`. */
bool lks_manifest_write(const char *path, json_t *description, lks_error *error);

/* NULL if it is missing, damaged or in another format. */
json_t *lks_manifest_read(const char *path, lks_error *error);
