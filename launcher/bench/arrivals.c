/* bench latency --request-rate: requests that arrive at random, whether or not the engine keeps up.
 * A request's clock starts when it was due, so one that arrives during a step waits for it. */
#include "base/clock.h"
#include "base/memory.h"
#include "launcher/bench/workload.h"

enum {
    DEFAULT_REQUESTS = 100,
};

static const uint64_t ARRIVALS_STREAM = UINT64_MAX; /* prompts take the streams from 0 up */
static const double LONGEST_SLEEP = 0.05;

/* In seconds from the start. */
typedef struct {
    double due, first_token, last_token;
    int tokens;
} request_times;

/* The first comes at once, and the gaps are exponential. */
static request_times *draw_arrivals(const lks_options *options, int count) {
    request_times *requests = LKS_NEW(request_times, count);
    uint64_t key = lks_random(lks_max(options->seed, 0), ARRIVALS_STREAM);
    for (int i = 1; i < count; i++) {
        double gap = -log((double)lks_noise_uniform(key, i)) / options->request_rate;
        requests[i].due = requests[i - 1].due + gap;
    }
    return requests;
}

static void note_tokens(const lks_events *events, double now) {
    for (size_t i = 0; i < events->events.count; i++) {
        request_times *request = events->events.items[i].owner;
        if (events->events.items[i].kind == LKS_EVENT_TOKEN) {
            request->first_token = request->tokens++ == 0 ? now : request->first_token;
            request->last_token = now;
        }
    }
}

/* Returns the seconds until the last token. */
static double serve(lks_workload *workload, request_times *requests, int count) {
    lks_engine *engine = workload->engine;
    double start = lks_now();
    for (int next = 0; next < count || lks_engine_busy(engine);) {
        double now = lks_now() - start;
        while (next < count && requests[next].due <= now && lks_engine_has_room(engine)) {
            lks_workload_submit(workload, &requests[next++]);
        }
        if (lks_engine_busy(engine)) {
            const lks_events *events = lks_workload_step(workload);
            note_tokens(events, lks_now() - start);
        } else {
            lks_watchdog_note_progress(workload->bench->world->watchdog);
            lks_sleep(fmin(requests[next].due - now, LONGEST_SLEEP));
        }
    }
    return lks_now() - start;
}

/* The keys are those of vLLM's serving benchmark. */
static void report_times(lks_report *report, const char *key, const char *label, double *seconds,
                         int count) {
    static const char *const statistics[][2] = {
        {"mean", "mean"}, {"median", "median"}, {"p99", "99th percentile"}};
    double sum = 0;
    for (int i = 0; i < count; i++) {
        sum += seconds[i];
    }
    double median = lks_summarise(seconds, count).median;
    double values[] = {sum / count, median, lks_quantile(seconds, count, 0.99)};
    for (size_t i = 0; i < LKS_LENGTH(values); i++) {
        char *full_key = lks_format("%s_%s_ms", statistics[i][0], key);
        char *full_label = lks_format("%s, %s, ms", label, statistics[i][1]);
        lks_report_figure(report, (lks_figure){full_key, full_label, 3}, 1e3 * values[i]);
        free(full_key);
        free(full_label);
    }
}

static void report_requests(lks_report *report, const request_times *requests, int count) {
    double *first = LKS_NEW(double, 3 * (size_t)count);
    double *later = first + count, *whole = later + count;
    for (int i = 0; i < count; i++) {
        const request_times *request = &requests[i];
        first[i] = request->first_token - request->due;
        later[i] = (request->last_token - request->first_token) / (request->tokens - 1);
        whole[i] = request->last_token - request->due;
    }
    report_times(report, "ttft", "time to first token", first, count);
    report_times(report, "tpot", "time per output token", later, count);
    report_times(report, "e2el", "whole request", whole, count);
    free(first);
}

void lks_measure_arrivals(lks_workload *workload) {
    const lks_options *options = workload->bench->options;
    int count = options->num_prompts ? options->num_prompts : DEFAULT_REQUESTS;
    free(lks_workload_run(workload, 1).items); /* to warm up */
    request_times *requests = draw_arrivals(options, count);
    double seconds = serve(workload, requests, count);

    lks_report *report = workload->bench->report;
    lks_report_figure(report, (lks_figure){"requests", "requests", 0}, count);
    lks_report_figure(report, (lks_figure){"request_rate", "asked for, requests/s", 2},
                      options->request_rate);
    lks_report_figure(report, (lks_figure){"arrival_rate", "arrived, requests/s", 2},
                      (count - 1) / requests[count - 1].due);
    lks_report_figure(report, (lks_figure){"requests_per_second", "answered, requests/s", 2},
                      count / seconds);
    lks_report_figure(report, (lks_figure){"seconds", "whole job, s", 2}, seconds);
    lks_report_figure(report, (lks_figure){"output_tokens_per_second", "output tokens/s", 1},
                      (double)count * workload->output_len / seconds);
    report_requests(report, requests, count);
    lks_workload_report_experts(workload);
    free(requests);
}
