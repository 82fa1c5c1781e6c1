/* The collectives of ranks that split a model by tensor.
 *
 * Calls are queued on the device like ops and can be captured in graphs. Every rank makes the same
 * calls with the same sizes. Buffers marked "shared" are taken from lks_group_memory. A NULL group
 * does nothing, which serves the dry run. */
#pragma once

#include "collectives/channel.h"
#include "collectives/settings.h"

typedef struct lks_group lks_group;

typedef struct {
    const lks_world *world;
    const lks_placement *placement;
    const lks_collective_settings *settings;
    const lks_carrier *carrier;    /* NULL for the device's own */
    int ranks;                     /* neighbours in the world form groups of this many */
    int hidden, max_tokens;        /* of an allreduce */
    size_t shared_bytes;           /* the most that will be taken from lks_group_memory */
    lks_collective_counts *counts; /* each call adds to it */
} lks_group_setup;

/* The device memory that a group takes on each rank, the library's own aside. */
size_t lks_group_bytes(lks_device_kind kind, int ranks, int hidden, size_t shared_bytes);

/* What a group that adds in a tree keeps of its `shared_bytes` for itself. */
size_t lks_tree_scratch_bytes(int ranks, int hidden, int max_tokens);

/* Collective over the world; fails on all ranks or none. Peer memory is used only after it has
 * passed a test against a sum taken on the host. */
lks_group *lks_group_create(const lks_group_setup *setup, lks_error *error);
void lks_group_destroy(lks_group *group);

/* Logs which path takes which messages, and why. */
void lks_group_explain(const lks_group *group);

/* An empty arena over the shared memory. */
lks_arena lks_group_memory(const lks_group *group);

/* False once a peer has failed to arrive. */
bool lks_group_healthy(const lks_group *group, lks_error *error);

/* A long step on the CPU shows by this, layer by layer, that it does not hang. */
void lks_group_note_progress(const lks_group *group);

/* Replaces `values` [tokens, hidden], shared, by their sum over the ranks. */
void lks_allreduce(lks_group *group, lks_bf16 *values, int tokens);

/* The same for any number of values, in room that is rounded up to whole tokens. */
void lks_allreduce_values(lks_group *group, lks_bf16 *values, size_t count);

/* lks_allreduce of args->input, which it may overwrite, and then the add_norm op, with the same
 * bits. Input, output and written scales are shared. The residual may be kept up for this rank's
 * lks_share of the tokens alone, so calls that hand one on must have the same number of tokens. */
void lks_allreduce_norm(lks_group *group, const lks_add_norm_args *args);

/* Each rank has filled its lks_share of `rows` [count, row_bytes], shared; afterwards all have all.
 */
void lks_all_gather(lks_group *group, void *rows, int count, size_t row_bytes);

/* Turns a split by columns into a split by rows. */
typedef struct {
    const void *columns; /* [count, bytes]: this rank's part of every row */
    void *rows;          /* [its lks_share of count, ranks * bytes], shared */
    void *scratch;       /* as large as `rows` */
    int count;
    size_t bytes;
} lks_deal_args;

void lks_deal_rows(lks_group *group, const lks_deal_args *args);
