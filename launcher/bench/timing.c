#include "launcher/bench/timing.h"

#include "base/memory.h"

static int compare(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

double lks_quantile(const double *sorted, int count, double share) {
    double place = share * (count - 1);
    int below = (int)place;
    return sorted[below] +
           (place - below) * (sorted[lks_min(below + 1, count - 1)] - sorted[below]);
}

lks_summary lks_summarise(double *values, int count) {
    qsort(values, count, sizeof *values, compare);
    double median = lks_quantile(values, count, 0.5);
    return (lks_summary){.median = median, .spread = (values[count - 1] - values[0]) / median};
}

lks_summary lks_time_work(lks_device *device, const lks_timed_work *work) {
    const lks_runtime *runtime = device->runtime;
    lks_error reported_later;
    lks_marker *start = runtime->create_marker(device);
    lks_marker *end = runtime->create_marker(device);
    lks_graph *graph = NULL;
    double *seconds = LKS_NEW(double, 1 + work->repeats);
    for (int run = 0; run <= work->repeats; run++) {
        if (run == 1 && runtime->begin_graph) {
            runtime->begin_graph(device);
            work->queue(work->context);
            graph = runtime->end_graph(device, &reported_later);
        }
        if (work->prepare) {
            work->prepare(work->context);
        }
        runtime->mark(device, start);
        if (graph) {
            runtime->replay(device, graph);
        } else {
            work->queue(work->context);
        }
        runtime->mark(device, end);
        runtime->finish(device, &reported_later);
        seconds[run] = runtime->seconds_between(device, start, end);
        if (work->inspect) {
            work->inspect(work->context);
        }
    }
    lks_summary summary = lks_summarise(seconds + 1, work->repeats);
    free(seconds);
    if (graph) {
        runtime->destroy_graph(device, graph);
    }
    runtime->destroy_marker(device, start);
    runtime->destroy_marker(device, end);
    return summary;
}
