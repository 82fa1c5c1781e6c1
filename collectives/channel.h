/* The means by which a team of ranks exchanges device memory: peer memory where they can map each
 * other's, and the library where they cannot or where it is faster. */
#pragma once

#include "base/arena.h"
#include "collectives/carrier.h"
#include "collectives/placement.h"

typedef struct {
    lks_team team;
    const lks_carrier *carrier;
    lks_mapping *mapping; /* NULL without peer memory */
    lks_peers peers;
    lks_error why_no_peers;
    lks_library *library; /* NULL until asked for */
    /* Peer memory, or plain device memory without it. Ranks that take the same sizes in the same
     * order get the same places, which is what peers' kernels rely on. */
    lks_arena memory;
    void *plain_memory;
} lks_channel;

typedef struct {
    const lks_world *world;
    const lks_placement *placement;
    int team;                   /* ranks that give the same number form one */
    const lks_carrier *carrier; /* NULL for the device's own */
    size_t bytes;               /* of `memory`; the same on all ranks of the team */
    const char *refuse_peers;   /* a reason not to try peer memory, or NULL */
    double stall_timeout;
} lks_channel_setup;

const lks_carrier *lks_carrier_for(lks_device_kind kind);

/* Collective over the world; fails on all ranks of a team or none. Close it either way. */
bool lks_channel_open(lks_channel *channel, const lks_channel_setup *setup, lks_error *error);
void lks_channel_close(lks_channel *channel);

/* An empty inbox from its peer memory. Ranks must meet before they write to each other's. */
lks_bf16 *lks_channel_take_inbox(lks_channel *channel, size_t bytes);

/* Collective over the team, as is the next. */
bool lks_channel_open_library(lks_channel *channel, lks_error *error);

/* Warns that peer memory has failed its self-test with `fault`, and gives it up for the same amount
 * of plain memory, of which nothing is taken yet. */
bool lks_channel_drop_peers(lks_channel *channel, const lks_error *fault, lks_error *error);

/* False once a wait for a peer has timed out; results since then are meaningless. */
bool lks_channel_healthy(const lks_channel *channel, lks_error *error);
