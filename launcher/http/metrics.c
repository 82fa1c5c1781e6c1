#include "launcher/http/metrics.h"

#include <inttypes.h>
#include <math.h>

static double bucket_limit(int bucket) {
    return ldexp(0.001, bucket);
}

void lks_latencies_add(lks_latencies *latencies, double seconds) {
    for (int i = 0; i < LKS_LATENCY_BUCKETS; i++) {
        latencies->buckets[i] += seconds <= bucket_limit(i);
    }
    latencies->count++;
    latencies->seconds += seconds;
}

static void introduce(lks_buffer *text, const char *name, const char *type, const char *help) {
    lks_buffer_format(text, "# HELP lockstep_%s %s\n# TYPE lockstep_%s %s\n", name, help, name,
                      type);
}

static void write_latencies(lks_buffer *text, const char *name, const char *help,
                            const lks_latencies *latencies) {
    introduce(text, name, "histogram", help);
    for (int i = 0; i < LKS_LATENCY_BUCKETS; i++) {
        lks_buffer_format(text, "lockstep_%s_bucket{le=\"%g\"} %" PRId64 "\n", name,
                          bucket_limit(i), latencies->buckets[i]);
    }
    lks_buffer_format(text, "lockstep_%s_bucket{le=\"+Inf\"} %" PRId64 "\n", name,
                      latencies->count);
    lks_buffer_format(text, "lockstep_%s_sum %.6f\n", name, latencies->seconds);
    lks_buffer_format(text, "lockstep_%s_count %" PRId64 "\n", name, latencies->count);
}

static void write_statuses(lks_buffer *text, const int64_t *statuses) {
    introduce(text, "responses_total", "counter", "Answers on any route, by HTTP status.");
    for (int status = 0; status < LKS_HTTP_STATUSES; status++) {
        if (statuses[status] > 0) {
            lks_buffer_format(text, "lockstep_responses_total{status=\"%d\"} %" PRId64 "\n", status,
                              statuses[status]);
        }
    }
}

void lks_metrics_write(const lks_metrics *metrics, lks_buffer *text) {
    const lks_engine_counts *engine = &metrics->engine;
    const struct {
        const char *name, *type, *help;
        int64_t value;
    } rows[] = {
        {"requests_open", "gauge", "Requests taken and not yet answered.", metrics->open},
        {"sequences_running", "gauge", "Sequences with a slot.", engine->running},
        {"sequences_waiting", "gauge", "Sequences that wait for one.", engine->waiting},
        {"cache_pages", "gauge", "Pages in the cache.", metrics->pages},
        {"cache_pages_free", "gauge", "Pages that no sequence holds.", engine->free_pages},
        {"requests_abandoned_total", "counter", "Clients that left early.", metrics->abandoned},
        {"prompt_tokens_total", "counter", "Tokens in prompts.", engine->prompt_tokens},
        {"cached_tokens_total", "counter", "Prompt tokens found cached.", engine->cached_tokens},
        {"generated_tokens_total", "counter", "Tokens generated.", engine->generated_tokens},
        {"preemptions_total", "counter", "Sequences put back for room.", engine->preemptions},
        {"steps_total", "counter", "Steps of all replicas.", engine->steps},
    };
    for (size_t i = 0; i < LKS_LENGTH(rows); i++) {
        introduce(text, rows[i].name, rows[i].type, rows[i].help);
        lks_buffer_format(text, "lockstep_%s %" PRId64 "\n", rows[i].name, rows[i].value);
    }
    write_statuses(text, metrics->statuses);
    write_latencies(text, "time_to_first_token_seconds", "Until a stream's first chunk.",
                    &metrics->first_chunk);
    write_latencies(text, "request_seconds", "Until a completion's end.", &metrics->whole);
}
