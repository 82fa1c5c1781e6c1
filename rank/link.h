/* Messages between rank 0 and the other ranks. No call waits for another rank, and messages from
 * one rank to another arrive in order. Large ones only move while both ends keep polling. */
#pragma once

#include "base/buffer.h"
#include "base/numbers.h"
#include "collectives/world.h"

typedef struct lks_link lks_link;

/* Both are collective. Everything sent must have left before the link is destroyed. */
lks_link *lks_link_create(const lks_world *world);
void lks_link_destroy(lks_link *link);

/* Starts sending a copy of `message`, which may be empty, to each of `ranks`. */
void lks_link_send(lks_link *link, lks_range ranks, const lks_buffer *message);

/* Polls the sends. Returns one of `ranks` for which a message has yet to leave, or -1. */
int lks_link_unsent(lks_link *link, lks_range ranks);

/* Polls for the next message from `rank`. It is valid until the next such call for that rank. */
const lks_buffer *lks_link_receive(lks_link *link, int rank);
