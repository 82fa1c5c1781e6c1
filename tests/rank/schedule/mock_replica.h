/* A replica with a toy model in place of a transformer. It keeps what real ranks keep (pages, page
 * tables, states, histories, last tokens) and knows only what plans tell it. Its logits are a hash
 * of all that a token can see through its page table, so any wrong entry changes the answers. It
 * fails the test when a plan breaks a promise of plan.h. */
#pragma once

#include "rank/schedule/plan.h"

enum {
    MOCK_VOCABULARY = 24,
    MOCK_PAGE_BYTES = 256, /* of a page or a state, in the swap space */
};

/* The toy model: the state after one more token. The empty context is zero. */
uint64_t mock_extend(uint64_t context, int32_t token);

/* Its sampler. `biases` and `history` are by token. */
lks_sample mock_sample(uint64_t context, const lks_sample_row *row, const float *biases,
                       const uint16_t *history);

typedef struct mock_replica mock_replica;

mock_replica *mock_replica_create(const lks_capacity *capacity);
void mock_replica_destroy(mock_replica *replica);

/* Runs the plan as it is after packing and unpacking, and writes a sample for each row. It may
 * touch only the pages that are true in `held`, [groups, pages]. No window may be 1. */
void mock_replica_run(mock_replica *replica, const lks_plan *plan, const bool *held,
                      lks_sample *samples);
