/* bench latency: one batch at a time, from submission to its last token. */
#include <stdlib.h>

#include "launcher/bench/workload.h"
#include "launcher/commands.h"

enum {
    REPEATS = 3,
};

typedef struct {
    double whole[REPEATS], first_token[REPEATS], per_token[REPEATS];
} timings;

static void time_batch(lks_workload *workload, int batch, timings *times, int repeat) {
    lks_timeline timeline = lks_workload_run(workload, batch);
    const lks_progress_point *last = &timeline.items[timeline.count - 1];
    const lks_progress_point *first = timeline.items;
    while (first->generated_tokens < batch) {
        first++;
    }
    double later_tokens = (double)(last->generated_tokens - first->generated_tokens) / batch;
    times->whole[repeat] = last->seconds;
    times->first_token[repeat] = first->seconds;
    times->per_token[repeat] = (last->seconds - first->seconds) / later_tokens;
    free(timeline.items);
}

static void measure(lks_workload *workload) {
    int batch = (int)lks_max(1, workload->bench->options->batch_size);
    timings times;
    time_batch(workload, batch, &times, 0); /* to warm up */
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        time_batch(workload, batch, &times, repeat);
    }
    lks_summary per_token = lks_summarise(times.per_token, REPEATS);
    double attention =
        lks_decode_attention_floor(&workload->floor, workload->input_len, workload->output_len);
    double touched_share = lks_workload_report_experts(workload);
    double least = (lks_step_floor(&workload->floor, batch, batch, touched_share) +
                    batch * attention / (workload->output_len - 1)) /
                   lks_workload_devices(workload);

    lks_report *report = workload->bench->report;
    lks_report_figure(report, (lks_figure){"batch_size", "sequences", 0}, batch);
    lks_report_figure(report, (lks_figure){"repeats", "repeats, of which medians follow", 0},
                      REPEATS);
    lks_report_figure(report, (lks_figure){"latency_ms", "whole batch, ms", 2},
                      1e3 * lks_summarise(times.whole, REPEATS).median);
    lks_report_figure(report, (lks_figure){"first_token_ms", "time to first token, ms", 2},
                      1e3 * lks_summarise(times.first_token, REPEATS).median);
    lks_report_figure(report, (lks_figure){"output_token_ms", "time per output token, ms", 3},
                      1e3 * per_token.median);
    lks_report_figure(report, (lks_figure){"spread_percent", "its spread, %", 1},
                      100 * per_token.spread);
    lks_report_figure(report, (lks_figure){"output_tokens_per_second", "output tokens/s", 1},
                      batch / per_token.median);
    lks_workload_report_floor(workload, least / per_token.median);
}

int lks_bench_latency(const lks_bench *bench, lks_error *error) {
    bool arrivals = bench->options->request_rate > 0;
    if (arrivals && bench->options->batch_size) {
        lks_error_set(error, "under --request-rate the arrivals decide the batch; leave out "
                             "--batch-size, and limit it with --max-num-seqs");
        return LKS_EXIT_REFUSED;
    }
    return lks_with_workload(bench, arrivals ? lks_measure_arrivals : measure, error);
}
