/* A group with buffers and seeded inputs, for the tests of collectives. */
#pragma once

#include "collectives/group.h"
#include "tests/testing.h"

#define REQUIRE(condition) ((condition) ? (void)0 : fail_job(__FILE__, __LINE__, #condition))

_Noreturn void fail_job(const char *file, int line, const char *what);

typedef struct {
    lks_world world;
    lks_placement placement;
    const lks_carrier *carrier;
} test_job;

/* Starts MPI and opens the device, "cpu" or "cuda". */
test_job join_job(const char *device);
void leave_job(test_job *job);

enum {
    POOL_SLACK = 1000 /* inputs start anywhere within this many values of a pool */
};

typedef struct {
    const test_job *job;
    lks_device *device;
    lks_group *group;
    lks_collective_counts counts;
    lks_error error;
    int hidden, max_tokens;
    lks_bf16 *input, *output, *residual, *weight;
    float *scales, *static_scale;
    lks_bf16 *pools[2]; /* this rank's ordinary values, and those with -0, infinities and NaN */
    lks_bf16 *first_residual;
    void *memory;
} test_rig;

typedef struct {
    int tokens;
    lks_quantisation quantisation;
    bool special;
    int pool_offset;
} trial;

/* On the host. */
typedef struct {
    char *output, *residual, *scales;
} outcome;

test_rig *open_rig(const test_job *job, const lks_collective_settings *settings, int hidden,
                   int max_tokens);
void close_rig(test_rig *rig);
void finish(test_rig *rig);

/* Also poisons the outputs. */
void load_inputs(test_rig *rig, const trial *what);
void queue_fused(test_rig *rig, const trial *what);
void queue_unfused(test_rig *rig, const trial *what);

outcome new_outcome(test_rig *rig);
void free_outcome(test_rig *rig, outcome *result);
void fetch_outcome(test_rig *rig, const trial *what, outcome *result);

/* Collective. The same bits in both, and in all ranks' outputs. */
void require_same(const test_rig *rig, const trial *what, const outcome *a, const outcome *b);

/* Against a sum on the host: its very bits if `exact`, and otherwise within BF16 roundings. */
void check_plain_sum(test_rig *rig, int tokens, bool special, bool exact);
