/* Timing queued work by the device's own clock. */
#pragma once

#include "kernels/device.h"

typedef struct {
    double median;
    double spread; /* (largest - smallest) / median */
} lks_summary;

/* Sorts the values. */
lks_summary lks_summarise(double *values, int count);

/* The value below which `share` of sorted values lie, interpolated between its neighbours. */
double lks_quantile(const double *sorted, int count, double share);

typedef struct {
    void (*queue)(void *context);   /* what is timed; in a graph, where the device has them */
    void (*prepare)(void *context); /* before each run, untimed; may be NULL */
    void (*inspect)(void *context); /* once each run has ended; may be NULL */
    void *context;
    int repeats; /* after one run to warm up */
} lks_timed_work;

/* The seconds that a run takes. A failure shows at the device's next wait. */
lks_summary lks_time_work(lks_device *device, const lks_timed_work *work);
