/* The processor cores that a rank may use. */
#pragma once

#include <mpi.h>

/* With one or two ranks, mpirun pins each to a single core unless told otherwise, which starves a
 * rank's threads. This undoes that default, and leaves any binding that the user asked for. */
void lks_cores_unpin(void);

/* Keeps this thread, and those that it starts from now on, to its allowed cores that lie near a PCI
 * device; `device_folder` is the device's in sysfs. Nothing changes if the user bound the ranks, or
 * if none of those cores is known to be near. */
void lks_cores_move_near(const char *device_folder);

/* Collective over a node. How many threads this rank should run: OMP_NUM_THREADS, or else its
 * cores divided among the ranks that share them, within the container's quota. */
int lks_cores_share(MPI_Comm node);
