/* driver_watchdog FAULT is a job with a timeout of one second, whose rank 1 has that fault. */
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "collectives/world.h"

static int stop_process(MPI_Comm ranks, int key, void *value, void *state) {
    (void)ranks, (void)key, (void)value, (void)state;
    return raise(SIGSTOP);
}

/* MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF. */
static void stop_as_mpi_ends(void) {
    int key = 0;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, stop_process, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
}

static void misbehave(const lks_world *world, const char *fault) {
    if (strcmp(fault, "stops-while-loading") == 0) {
        raise(SIGSTOP);
        /* mpirun wakes it to end it, and may crash if the ranks then reach MPI_Finalize. */
        pause();
    } else if (strcmp(fault, "stops-as-mpi-ends") == 0) {
        stop_as_mpi_ends();
    } else if (strcmp(fault, "blocks-while-loading") == 0) {
        pause();
    } else if (strcmp(fault, "loads-slowly") == 0) {
        lks_sleep(3);
    } else if (strcmp(fault, "spins-in-a-step") == 0) {
        lks_watchdog_expect(world->watchdog, LKS_STEPPING);
        for (;;) {
            lks_sleep(0.01);
        }
    }
}

int main(int count, char **words) {
    lks_world world;
    lks_error error;
    if (count != 2 || !lks_world_join(&world, 1, &error)) {
        return 2;
    }
    if (world.rank == 1) {
        misbehave(&world, words[1]);
    } else if (strcmp(words[1], "spins-in-a-step") == 0) {
        lks_watchdog_expect(world.watchdog, LKS_IN_COLLECTIVE);
    }
    MPI_Barrier(world.all);
    lks_world_leave(&world);
    return 0;
}
