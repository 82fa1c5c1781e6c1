#include "collectives/heartbeat.h"

#include "base/log.h"
#include "base/memory.h"

/* A beat is an empty message with one of these tags. */
enum {
    BEAT,
    LAST_BEAT,
};

struct lks_heartbeat {
    MPI_Comm ranks;
    int source, target;
    MPI_Request sending;
};

lks_heartbeat *lks_heartbeat_open(MPI_Comm ranks) {
    int rank = 0;
    int size = 0;
    int threading = 0;
    MPI_Comm_rank(ranks, &rank);
    MPI_Comm_size(ranks, &size);
    MPI_Query_thread(&threading);
    if (size == 1) {
        return NULL;
    }
    if (threading < MPI_THREAD_MULTIPLE) {
        if (rank == 0) {
            lks_log("warning: this MPI lacks MPI_THREAD_MULTIPLE, so a stopped rank may be missed");
        }
        return NULL;
    }
    lks_heartbeat *heartbeat = LKS_NEW(lks_heartbeat, 1);
    *heartbeat = (lks_heartbeat){.source = (rank + size - 1) % size,
                                 .target = (rank + 1) % size,
                                 .sending = MPI_REQUEST_NULL};
    MPI_Comm_dup(ranks, &heartbeat->ranks);
    /* MPI connects on first use, which at the pace of beats would take seconds. */
    MPI_Sendrecv(NULL, 0, MPI_BYTE, heartbeat->target, BEAT, NULL, 0, MPI_BYTE, heartbeat->source,
                 BEAT, heartbeat->ranks, MPI_STATUS_IGNORE);
    return heartbeat;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): one call starts a send, and another ends it */
void lks_heartbeat_close(lks_heartbeat *heartbeat) {
    if (!heartbeat) {
        return;
    }
    MPI_Request sends[2] = {heartbeat->sending};
    MPI_Isend(NULL, 0, MPI_BYTE, heartbeat->target, LAST_BEAT, heartbeat->ranks, &sends[1]);
    for (MPI_Status status = {.MPI_TAG = BEAT}; status.MPI_TAG != LAST_BEAT;) {
        MPI_Recv(NULL, 0, MPI_BYTE, heartbeat->source, MPI_ANY_TAG, heartbeat->ranks, &status);
    }
    MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
    MPI_Comm_free(&heartbeat->ranks);
    free(heartbeat);
}

bool lks_heartbeat_exchange(lks_heartbeat *heartbeat) {
    int sent = 0;
    MPI_Test(&heartbeat->sending, &sent, MPI_STATUS_IGNORE);
    if (sent) {
        MPI_Isend(NULL, 0, MPI_BYTE, heartbeat->target, BEAT, heartbeat->ranks,
                  &heartbeat->sending);
    }
    bool heard = false;
    /* Only a probe that finds nothing makes MPI look at the network. */
    for (int misses = 0; misses < 2;) {
        int arrived = 0;
        MPI_Iprobe(heartbeat->source, BEAT, heartbeat->ranks, &arrived, MPI_STATUS_IGNORE);
        if (arrived) {
            MPI_Recv(NULL, 0, MPI_BYTE, heartbeat->source, BEAT, heartbeat->ranks,
                     MPI_STATUS_IGNORE);
            heard = true;
        }
        misses = arrived ? 0 : misses + 1;
    }
    return heard;
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

int lks_heartbeat_source(const lks_heartbeat *heartbeat) {
    return heartbeat->source;
}
