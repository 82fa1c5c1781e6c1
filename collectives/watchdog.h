/* A thread on each rank that turns a stall into an error. It names the rank at fault, never one
 * that only waits for it, and ends the job with status 1.
 *
 *   stopped, or cut off   the next rank misses its heartbeat; while MPI starts and ends there is
 *                         none, and the other ranks of its node look for it among the processes
 *   blocked               its own watchdog sees that the watched thread no longer runs
 *   spinning in a step    its own watchdog sees no progress
 *
 * Time in which this rank was itself suspended does not count, so a whole job may be. */
#pragma once

#include <mpi.h>

typedef struct lks_watchdog lks_watchdog;

/* What the watched thread is doing, which decides how long it may take. */
typedef enum {
    LKS_PREPARING,     /* or ending: any time, as long as it runs now and then */
    LKS_STEPPING,      /* it must make progress within the timeout */
    LKS_IN_COLLECTIVE, /* a little longer, so that the rank that it waits for is named first */
    LKS_AWAITING_FILES /* any time: a pipe's other end or a disk sets the pace */
} lks_activity;

/* Watches the calling thread, as LKS_PREPARING, from before MPI starts until after it ends. */
lks_watchdog *lks_watchdog_start(double timeout);
void lks_watchdog_stop(lks_watchdog *watchdog);

/* Collective, as is the next. Heartbeats run between the two, given MPI_THREAD_MULTIPLE. */
void lks_watchdog_connect(lks_watchdog *watchdog, MPI_Comm ranks);
void lks_watchdog_disconnect(lks_watchdog *watchdog);

/* Returns the activity until now, for the caller to go back to. This call and the next count as
 * progress, cost a store or two, and take NULL. */
lks_activity lks_watchdog_expect(lks_watchdog *watchdog, lks_activity activity);
void lks_watchdog_note_progress(lks_watchdog *watchdog);
