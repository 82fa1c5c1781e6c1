/* The engine: submit, step, collect, cancel. Rank 0 drives it, from the thread that joined the
 * world, and the other ranks follow. */
#pragma once

#include "moe_ep/load.h"
#include "rank/runner.h"
#include "rank/schedule/generation.h"

typedef struct lks_engine lks_engine;

typedef struct {
    int64_t steps, preemptions, swaps;
    int64_t prompt_tokens, cached_tokens, generated_tokens;
    int64_t encoded_images;
    int waiting, running; /* sequences, now */
    int free_pages;       /* now, those that only hold a cached prefix included */
} lks_engine_counts;

/* Collective. Fails on all ranks or none, with one message. */
lks_engine *lks_engine_create(const lks_setup *setup, lks_error *error);

/* On the other ranks: runs rank 0's steps until it destroys its engine. A fault aborts the job. */
void lks_engine_follow(lks_engine *engine);

/* Collective. Unfinished generations are dropped without events. */
void lks_engine_destroy(lks_engine *engine);

/* The rest is for rank 0. */

lks_runner_report lks_engine_describe(const lks_engine *engine);
lks_engine_counts lks_engine_count(const lks_engine *engine);

/* Ends the steps in flight, and asks every rank what its experts have had so far. The result lasts
 * until the next call on the engine, and is NULL for a dense model. A fault aborts the job. */
const lks_expert_load *lks_engine_expert_load(lks_engine *engine);

/* False while enough work is queued to fill the next steps. It lets a source stream its input. */
bool lks_engine_has_room(const lks_engine *engine);

void lks_engine_submit(lks_engine *engine, const lks_generation *generation);

/* Ends one choice, or LKS_ALL_CHOICES; the finish events come from a later step. What has already
 * finished is left alone. */
void lks_engine_cancel(lks_engine *engine, int64_t id, int choice);

/* Whether any choice has yet to deliver its finish event. */
bool lks_engine_busy(const lks_engine *engine);

/* Launches what can be launched, waits for a step to end if any is running, and appends what
 * happened to `events`. False is a fault: save finished work and call lks_world_abort. */
bool lks_engine_step(lks_engine *engine, lks_events *events, lks_error *error);
