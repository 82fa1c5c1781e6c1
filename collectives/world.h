/* The ranks of a job, and how they agree. Only the thread that joined may use these calls. */
#pragma once

#include <mpi.h>
#include <stdint.h>

#include "base/error.h"
#include "collectives/watchdog.h"

typedef struct {
    MPI_Comm all;
    int rank, size;
    MPI_Comm node; /* the ranks that share memory with this one */
    int node_rank, node_size;
    int nodes;
    int threads;            /* this rank's share of the node's cores, at least 1 */
    const char *transport;  /* Open MPI's messaging layer: "ucx", "ob1", or "unknown" */
    lks_watchdog *watchdog; /* of the thread that joined */
} lks_world;

/* Starts MPI and the watchdog; without a launcher the process is a job of one rank. */
bool lks_world_join(lks_world *world, double stall_timeout, lks_error *error);
void lks_world_leave(lks_world *world);

/* Collective. True if `ok` on every rank. Otherwise every rank's `error` becomes that of the lowest
 * failing rank, which is named unless all failed, so that rank 0 can print it once. Ranks that wait
 * here for a slow one leave their cores free. */
bool lks_ranks_agree(MPI_Comm ranks, bool ok, lks_error *error);

static inline bool lks_world_agree(const lks_world *world, bool ok, lks_error *error) {
    return lks_ranks_agree(world->all, ok, error) && ok;
}

/* Collective. The smallest of the ranks' values. */
int64_t lks_ranks_least(MPI_Comm ranks, int64_t value);

/* For a fault in mid-run: prints it with this rank's number and ends the job with status 1. */
_Noreturn void lks_world_abort(const lks_world *world, const lks_error *error);
