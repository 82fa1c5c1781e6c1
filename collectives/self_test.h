/* Mapping a peer's memory can succeed on hardware that then loses or delays writes to it. These
 * tests run before a job trusts the mapping. */
#pragma once

#include "collectives/channel.h"

/* What the test needs free in the channel's memory. */
size_t lks_self_test_bytes(int ranks, int hidden);

/* Collective over the team; fails on all ranks or none. Compares one-shot and two-shot sums, bit
 * for bit, with sums of values gathered through MPI on the host. */
bool lks_self_test(const lks_channel *channel, lks_bf16 *inbox, int hidden, lks_error *error);

/* The same for All2All: every rank dispatches a token to each, which hands it back as its result.
 * The inbox need only have been queued for emptying. */
size_t lks_round_trip_bytes(int ranks, int hidden);
bool lks_test_round_trip(const lks_channel *channel, lks_bf16 *inbox, int hidden, lks_error *error);
