/* Signs of life, passed round a ring: each rank sends to the next and hears from the one before. */
#pragma once

#include <mpi.h>
#include <stdbool.h>

typedef struct lks_heartbeat lks_heartbeat;

/* Collective. NULL for a lone rank, and if MPI does not take calls from several threads. */
lks_heartbeat *lks_heartbeat_open(MPI_Comm ranks);

/* Collective. Takes NULL. */
void lks_heartbeat_close(lks_heartbeat *heartbeat);

/* Sends a beat and tells whether any has come since the last call, without waiting. */
bool lks_heartbeat_exchange(lks_heartbeat *heartbeat);

/* The rank that this one hears from. */
int lks_heartbeat_source(const lks_heartbeat *heartbeat);
