/* bench throughput: all requests queued at once, and the clock over the whole job. */
#include <stdlib.h>

#include "launcher/bench/workload.h"
#include "launcher/commands.h"

enum {
    DEFAULT_BATCHES = 3,
};

/* Output tokens a second between the ends of the first and the last full batch's first requests,
 * which leaves out the filling and the draining. NaN for a job too short to have such a stretch. */
static double steady_rate(const lks_timeline *timeline, int64_t batch) {
    const lks_progress_point *last = &timeline->items[timeline->count - 1];
    const lks_progress_point *from = timeline->items;
    while (from->finished == 0) {
        from++;
    }
    const lks_progress_point *to = from;
    while (to < last && to->finished <= last->finished - batch) {
        to++;
    }
    return to == from ? NAN
                      : (double)(to->generated_tokens - from->generated_tokens) /
                            (to->seconds - from->seconds);
}

static double job_floor(const lks_workload *workload, const lks_timeline *timeline,
                        double touched_share) {
    lks_progress_point before = {0};
    double seconds = 0;
    for (size_t i = 0; i < timeline->count; before = timeline->items[i++]) {
        const lks_progress_point *point = &timeline->items[i];
        int64_t rows = point->generated_tokens - before.generated_tokens;
        int64_t fed_back = rows - (point->finished - before.finished); /* a last token is not */
        seconds += lks_step_floor(&workload->floor,
                                  (double)(point->prompt_tokens - before.prompt_tokens + fed_back),
                                  (double)rows, touched_share);
    }
    double attention =
        lks_prefill_attention_floor(&workload->floor, workload->input_len) +
        lks_decode_attention_floor(&workload->floor, workload->input_len, workload->output_len);
    return (seconds + (double)before.finished * attention) / lks_workload_devices(workload);
}

static void measure(lks_workload *workload) {
    lks_runner_report runner = lks_engine_describe(workload->engine);
    int length = workload->input_len + workload->output_len;
    int64_t batch = (int64_t)lks_sequences_at_once(&runner.capacity, length) * runner.layout.dp;
    int requests = workload->bench->options->num_prompts;
    requests = requests ? requests : (int)(DEFAULT_BATCHES * batch);

    lks_timeline timeline = lks_workload_run(workload, requests);
    lks_progress_point end = timeline.items[timeline.count - 1];
    double touched_share = lks_workload_report_experts(workload);
    lks_engine_counts counts = lks_engine_count(workload->engine);
    runner = lks_engine_describe(workload->engine);

    lks_report *report = workload->bench->report;
    lks_report_figure(report, (lks_figure){"requests", "requests", 0}, requests);
    lks_report_figure(report, (lks_figure){"batch_size", "sequences that fit at once", 0},
                      (double)batch);
    lks_report_figure(report, (lks_figure){"seconds", "whole job, s", 2}, end.seconds);
    lks_report_figure(report, (lks_figure){"output_tokens_per_second", "output tokens/s", 1},
                      (double)end.generated_tokens / end.seconds);
    lks_report_figure(report, (lks_figure){"steady_tokens_per_second", "while steady", 1},
                      steady_rate(&timeline, batch));
    lks_workload_report_floor(workload,
                              job_floor(workload, &timeline, touched_share) / end.seconds);
    lks_report_figure(report, (lks_figure){"idle_percent", "device idle between steps, %", 2},
                      100 * runner.idle_seconds / (runner.idle_seconds + runner.busy_seconds));
    lks_report_figure(report, (lks_figure){"steps", "steps", 0}, (double)counts.steps);
    lks_report_figure(report, (lks_figure){"preemptions", "preemptions", 0},
                      (double)counts.preemptions);
    lks_report_figure(report, (lks_figure){"cached_tokens", "prefix hits, tokens", 0},
                      (double)counts.cached_tokens);
    free(timeline.items);
}

int lks_bench_throughput(const lks_bench *bench, lks_error *error) {
    if (bench->options->request_rate > 0) {
        lks_error_set(error, "throughput queues all requests at once; --request-rate is for "
                             "`lockstep bench latency`");
        return LKS_EXIT_REFUSED;
    }
    return lks_with_workload(bench, measure, error);
}
