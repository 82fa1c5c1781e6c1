#include "rank/tracing.h"

#include "base/log.h"
#include "base/memory.h"
#include "kernels/profile.h"
#include "kernels/trace/trace_set.h"
#include "kernels/trace/tracer.h"

enum {
    SUMMARY_VERSION = 1,
    LOGGED_OPS = 10,
};

bool lks_tracing_start(const lks_world *world, lks_device *device, const char *folder,
                       lks_error *error) {
    if (!lks_world_agree(world, lks_trace_set_prepare(folder, error), error)) {
        return LKS_FAIL_WITHIN(error, "--trace-dir");
    }
    if (!device->profile) {
        lks_profile_start(device);
    }
    lks_tracer_start(device);
    return true;
}

static int by_seconds(const void *left, const void *right) {
    double a = ((const lks_span_total *)left)->seconds,
           b = ((const lks_span_total *)right)->seconds;
    return (a < b) - (a > b);
}

/* Shares are of the steps' time, less the tracer's own. */
static json_t *summarise(const lks_device *device) {
    const lks_profile_results *results = lks_profile_results_of(device);
    lks_span_total *ops = LKS_NEW(lks_span_total, results->totals.count);
    size_t count = 0;
    double seconds = 0;
    for (size_t i = 0; i < results->totals.count; i++) {
        lks_span_total total = results->totals.items[i];
        if (total.kind == LKS_SPAN_STEP) {
            seconds += total.seconds;
        } else if (strcmp(total.name, LKS_TRACING_SPAN) == 0) {
            seconds -= total.seconds;
        } else {
            ops[count++] = total;
        }
    }
    qsort(ops, count, sizeof *ops, by_seconds);
    json_t *list = json_array();
    for (size_t i = 0; i < count && seconds > 0; i++) {
        double share = ops[i].seconds / seconds;
        json_array_append_new(
            list, json_pack("{s:s, s:s, s:I, s:f, s:f}", "name", ops[i].name, "kind",
                            ops[i].kind == LKS_SPAN_COLLECTIVE ? "collective" : "op", "calls",
                            (json_int_t)ops[i].calls, "seconds", ops[i].seconds, "share", share));
        if (i < LOGGED_OPS) {
            lks_log("%5.1f%%  %s", 100 * share, ops[i].name);
        }
    }
    free(ops);
    return json_pack("{s:i, s:s, s:f, s:o}", "version", SUMMARY_VERSION, "device", device->name,
                     "step_seconds", seconds, "ops", list);
}

void lks_tracing_save(const lks_world *world, const lks_device *device, const char *folder) {
    lks_error error;
    bool ok = lks_trace_set_add(folder, lks_tracer_records(device), &error);
    if (ok && world->rank == 0) {
        lks_log("the trace is in %s; rank 0's steps spent most on", folder);
        ok = lks_trace_set_write(folder, "summary.json", summarise(device), &error);
    }
    if (!ok) {
        lks_log("warning: rank %d's trace was not written: %s", world->rank, error.message);
    }
}
