#include "collectives/world.h"

#include <link.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "collectives/cores.h"

/* Open MPI unloads the messaging layers that it did not choose, and has no call that names the
 * one it did. */
static int find_transport(struct dl_phdr_info *library, size_t size, void *result) {
    (void)size;
    const char **transport = result;
    if (strstr(library->dlpi_name, "mca_pml_ucx.so")) {
        *transport = "ucx";
    } else if (strstr(library->dlpi_name, "mca_pml_ob1.so")) {
        *transport = "ob1";
    }
    return 0;
}

bool lks_world_join(lks_world *world, double stall_timeout, lks_error *error) {
    /* A lone rank then needs neither ssh nor a daemon. */
    setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
    /* Ranks that outnumber the cores otherwise spin away whole time slices. */
    setenv("OMPI_MCA_mpi_yield_when_idle", "1", 0);
    /* System V segments go with their last user, where files in /dev/shm outlive a killed job. */
    setenv("OMPI_MCA_shmem_sysv_priority", "100", 0);
    /* A rank leaves when it finds its launcher gone, which a stopped one would never see. */
    prctl(PR_SET_PDEATHSIG, SIGCONT);
    lks_cores_unpin();

    lks_watchdog *watchdog = lks_watchdog_start(stall_timeout);
    int provided = 0;
    if (MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided) != MPI_SUCCESS) {
        lks_watchdog_stop(watchdog);
        return LKS_FAIL(error, "MPI did not start");
    }
    *world = (lks_world){.all = MPI_COMM_WORLD, .transport = "unknown", .watchdog = watchdog};
    lks_watchdog_connect(watchdog, world->all);
    dl_iterate_phdr(find_transport, &world->transport);
    MPI_Comm_rank(world->all, &world->rank);
    MPI_Comm_size(world->all, &world->size);
    MPI_Comm_split_type(world->all, MPI_COMM_TYPE_SHARED, world->rank, MPI_INFO_NULL, &world->node);
    MPI_Comm_rank(world->node, &world->node_rank);
    MPI_Comm_size(world->node, &world->node_size);
    int leads_node = world->node_rank == 0;
    MPI_Allreduce(&leads_node, &world->nodes, 1, MPI_INT, MPI_SUM, world->all);
    world->threads = lks_cores_share(world->node);
    return true;
}

void lks_world_leave(lks_world *world) {
    /* Heartbeats go on until the slowest rank is here. */
    lks_world_agree(world, true, &(lks_error){{0}});
    lks_watchdog_disconnect(world->watchdog);
    MPI_Comm_free(&world->node);
    MPI_Finalize();
    lks_watchdog_stop(world->watchdog);
}

bool lks_ranks_agree(MPI_Comm ranks, bool ok, lks_error *error) {
    int rank = 0;
    int size = 0;
    MPI_Comm_rank(ranks, &rank);
    MPI_Comm_size(ranks, &size);
    struct {
        int first_failing, any_ok_negated;
    } votes = {ok ? size : rank, ok ? -1 : 0};

    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, &votes, 2, MPI_INT, MPI_MIN, ranks, &request);
    double start = lks_now();
    int done = 0;
    while (MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && !done) {
        lks_back_off(lks_now() - start);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE); /* returns at once; clang-tidy wants to see one */
    if (votes.first_failing == size) {
        return true;
    }
    if (rank == votes.first_failing && votes.any_ok_negated) {
        int world_rank = 0;
        MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
        lks_error_prefix(error, "rank %d", world_rank);
    }
    MPI_Bcast(error->message, sizeof error->message, MPI_CHAR, votes.first_failing, ranks);
    return false;
}

int64_t lks_ranks_least(MPI_Comm ranks, int64_t value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT64_T, MPI_MIN, ranks);
    return value;
}

void lks_world_abort(const lks_world *world, const lks_error *error) {
    lks_log("error on rank %d: %s", world->rank, error->message);
    if (world->size > 1) {
        MPI_Abort(world->all, 1);
    }
    _exit(1);
}
