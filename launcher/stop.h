/* Stopping early, on purpose. SIGUSR1 and the time limit drain the job; SIGTERM and SIGINT stop it.
 *
 * A signal to any rank reaches rank 0: on its node through a flag that the ranks share, and from
 * others as a message. Each rank that is signalled also sets a timer, which ends the process with
 * status 75 if the job has not ended in time. That covers a long step and a long load, and it loses
 * nothing, since every finished line has been written. */
#pragma once

#include <pthread.h>

#include "collectives/world.h"
#include "launcher/api/pipeline.h"

typedef struct {
    double started, time_limit, drain_timeout;
    double drain_ends;  /* 0 until the job drains */
    const char *reason; /* for messages, once there is one: "the time limit" */
    MPI_Win window;

    /* For signals to the ranks of other nodes than rank 0's. */
    MPI_Comm ranks; /* null in a job of one node */
    bool relays;
    pthread_t relay;
    int sent, received; /* messages */
} lks_stop;

/* Catches the signals, before any thread starts and once in a process. `time_limit` is in seconds
 * from now, or 0. A closed pipe and a file size limit become errors of the write that meets them.
 * Rank 0 prints `last_words` if its timer ends it. */
lks_stop lks_stop_listen(double time_limit, double drain_timeout, const char *last_words);

/* Collective, as is the next. */
void lks_stop_share(lks_stop *stop, const lks_world *world);
void lks_stop_unshare(lks_stop *stop);

/* On rank 0: what the job should do now. */
lks_pipeline_order lks_stop_order(lks_stop *stop);

/* On rank 0, when all requests have their lines: lets writing OUT outlast the time limit, as a job
 * that stopped there would only come back to the same place. */
void lks_stop_lift_limit(void);
