/* What /metrics reports, in Prometheus's text format. */
#pragma once

#include "base/buffer.h"
#include "rank/engine.h"

enum {
    LKS_LATENCY_BUCKETS = 18, /* from a millisecond, each twice the last */
    LKS_HTTP_STATUSES = 600,
};

typedef struct {
    int64_t buckets[LKS_LATENCY_BUCKETS], count;
    double seconds;
} lks_latencies;

typedef struct {
    lks_engine_counts engine;
    int pages;
    int64_t open, abandoned;             /* requests */
    int64_t statuses[LKS_HTTP_STATUSES]; /* answers with each */
    lks_latencies first_chunk, whole;
} lks_metrics;

void lks_latencies_add(lks_latencies *latencies, double seconds);

void lks_metrics_write(const lks_metrics *metrics, lks_buffer *text);
