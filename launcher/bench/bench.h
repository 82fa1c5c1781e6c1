/* The benchmarks. Each is a file in this folder, a line here and a row in bench.c. */
#pragma once

#include "collectives/placement.h"
#include "launcher/bench/report.h"
#include "launcher/options.h"

typedef struct {
    const lks_options *options;
    const lks_world *world;
    lks_report *report; /* NULL on all ranks but 0 */
} lks_bench;

/* Collective. Each returns the exit status, which unless it is 0 comes with an error on rank 0. */
int lks_bench_ceilings(const lks_bench *bench, lks_error *error);
int lks_bench_latency(const lks_bench *bench, lks_error *error);
int lks_bench_throughput(const lks_bench *bench, lks_error *error);
int lks_bench_kernels(const lks_bench *bench, lks_error *error);
int lks_bench_encoder(const lks_bench *bench, lks_error *error);
int lks_bench_allreduce(const lks_bench *bench, lks_error *error);
int lks_bench_all2all(const lks_bench *bench, lks_error *error);

/* lks_place, for timing a collective of `hidden` values a token; refuses what cannot run one. */
bool lks_place_for_collective(const lks_bench *bench, int hidden, lks_placement *placement,
                              lks_error *error);
