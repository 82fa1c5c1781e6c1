/* Finding a stopped rank without MPI's help. */
#pragma once

/* A rank on this node that a signal or a debugger has stopped, or -1. `job` is the PMIX_NAMESPACE
 * that mpirun or srun gave to the job's ranks. */
int lks_stopped_rank(const char *job);
