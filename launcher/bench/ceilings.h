/* The two rates that nothing on a device beats, which floors are worked out from. */
#pragma once

#include "launcher/bench/bench.h"
#include "launcher/bench/timing.h"

typedef struct {
    lks_summary read;     /* bytes a second, from a buffer far larger than the caches */
    lks_summary multiply; /* operations a second, sustained over a Llama-8B layer's products */
} lks_ceilings;

/* Collective. Rank 0 measures, on a device that it opens for the purpose, while the others wait.
 * With --no-floors they are NaN, and so is every floor. */
bool lks_measure_ceilings(const lks_bench *bench, lks_ceilings *ceilings, lks_error *error);

/* The least time for work that reads and computes this much. */
static inline double lks_floor_seconds(const lks_ceilings *ceilings, double bytes,
                                       double operations) {
    return fmax(bytes / ceilings->read.median, operations / ceilings->multiply.median);
}
