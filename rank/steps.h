/* Runs step plans on a device: stages their inputs, replays a graph or queues the forward pass,
 * and brings the samples back. */
#pragma once

#include "rank/staging.h"

typedef struct lks_steps lks_steps;

/* What it points to must outlive the steps, and may change between captures. */
typedef struct {
    lks_pass pass; /* with empty arenas */
    const lks_capacity *capacity;
    char *staging; /* on the device */
    size_t staging_bytes;
    size_t swap_bytes;
    lks_collective_counts *counts; /* the group's */
} lks_steps_setup;

lks_steps *lks_steps_create(const lks_steps_setup *setup, lks_error *error);
void lks_steps_destroy(lks_steps *steps);

/* On a device with graphs, steps are padded to a short ladder of sizes. Rehearsing runs one layer
 * of each kind at each, so that libraries load what they need now rather than in mid-job. Its
 * tokens are all padding, which no expert counts. The CPU runs only one token. Collective. */
bool lks_steps_rehearse(lks_steps *steps, lks_error *error);

/* Captures a decode step of each size, in place of earlier captures. */
bool lks_steps_capture(lks_steps *steps, lks_error *error);

/* As the lks_runner calls of the same names. */
void lks_steps_launch(lks_steps *steps, const lks_plan *plan);
void lks_steps_mask(lks_steps *steps, const lks_plan_masks *masks);
bool lks_steps_ready(lks_steps *steps);
const lks_sample *lks_steps_collect(lks_steps *steps, double timeout, lks_error *error);

typedef struct {
    double busy, idle;
} lks_step_seconds;

lks_step_seconds lks_steps_seconds(const lks_steps *steps);
