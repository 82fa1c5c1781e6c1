/* The front of the pipeline: a thread that reads a bounded way ahead in the source, and workers
 * that parse what it has read. One further thread makes all of these calls.
 *
 * Calls leave in rounds. A round is all that was parsed when it began, in the order that order.h
 * chooses, and none of it waits for a call of a later round. */
#pragma once

#include "launcher/api/exchange.h"

typedef struct lks_intake lks_intake;

lks_intake *lks_intake_start(const lks_api *api, const lks_source *source);

/* The next call, or NULL; it does not wait. Unless the engine is `starving`, a new round begins
 * only when no more calls can join it. */
lks_exchange *lks_intake_take(lks_intake *intake, bool starving);

/* Waits until a call is ready or the intake is exhausted, but no longer than until `deadline`. */
void lks_intake_wait(lks_intake *intake, double deadline);

/* Whether the source has ended or failed, and all that came before has been taken. */
bool lks_intake_exhausted(lks_intake *intake);

/* Ends the threads, and drops what was not taken. False if the source had failed by then. */
bool lks_intake_stop(lks_intake *intake, const lks_sink *sink, lks_error *error);
