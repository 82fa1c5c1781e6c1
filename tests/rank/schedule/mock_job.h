/* Drives a router over mock replicas as the engine does, and checks every event against the toy
 * model run directly on the request: no pages, no batch, no steps. */
#pragma once

#include "rank/schedule/router.h"
#include "tests/rank/schedule/mock_replica.h"
#include "tests/testing.h"

enum {
    MOCK_MAX_REPLICAS = 3
};

typedef struct {
    uint64_t context;
    uint16_t history[MOCK_VOCABULARY];
    int generated;
    bool stopped, cancelled, finished;
} mock_choice;

typedef struct {
    lks_request *copy; /* for its generation */
    mock_choice *choices;
    uint64_t scored_context;
    int scores, cached_tokens;
} mock_request;

typedef struct {
    mock_replica *replica;
    lks_step steps[LKS_STEPS_IN_FLIGHT];
    bool *held[LKS_STEPS_IN_FLIGHT]; /* the pages that had a user once each step was planned */
    int launched, collected;
    int64_t tokens; /* computed so far */
} mock_lane;

/* Set the first five fields and call mock_job_start. */
typedef struct {
    lks_capacity capacity;
    int replicas, depth;
    bool prefix_caching;
    bool in_step; /* the replicas are planned in rounds */

    lks_router *router;
    mock_lane lanes[MOCK_MAX_REPLICAS];
    LKS_ARRAY(mock_request *) requests; /* by id */
    int unfinished;                     /* choices */
    int64_t generated_tokens;
} mock_job;

void mock_job_start(mock_job *job);

/* Sets the id and the owner itself. */
mock_request *mock_job_submit(mock_job *job, lks_generation generation);
void mock_job_cancel(mock_job *job, int64_t id, int choice);

/* Fills one replica's pipeline, and ends its oldest step. */
void mock_job_step(mock_job *job, int replica);

/* Steps until every choice has finished, and checks that everything was given back. */
void mock_job_run(mock_job *job);

/* Also for a job that has not finished. */
void mock_job_free(mock_job *job);
