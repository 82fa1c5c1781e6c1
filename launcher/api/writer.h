/* The back of the pipeline: a thread that turns events into text and replies, and calls the sink.
 * One further thread makes all of these calls. */
#pragma once

#include "launcher/api/exchange.h"

typedef struct lks_writer lks_writer;

/* What the step loop has for the writer. The owner of each event is an lks_ticket. */
typedef struct {
    LKS_ARRAY(lks_exchange *) exchanges; /* newly submitted, or refused */
    lks_events events;
} lks_delivery;

void lks_delivery_free(lks_delivery *delivery);

/* A choice that has met a stop string. */
typedef struct {
    int64_t id;
    int choice;
} lks_cancellation;

typedef LKS_ARRAY(lks_cancellation) lks_cancellations;

typedef enum {
    LKS_WRITER_READY,
    LKS_WRITER_BEHIND, /* give it no more for now */
    LKS_WRITER_FAILED,
} lks_writer_state;

lks_writer *lks_writer_start(const lks_api *api, const lks_sink *sink);

/* Takes the contents of `delivery`, and appends the cancellations since the last call. It waits,
 * until `deadline` at most, only while the writer is behind. */
lks_writer_state lks_writer_trade(lks_writer *writer, lks_delivery *delivery,
                                  lks_cancellations *cancellations, double deadline);

/* Lets the thread deal with all that it was given, ends it, and drops the exchanges that are still
 * incomplete. False if the sink failed. */
bool lks_writer_stop(lks_writer *writer, lks_error *error);
