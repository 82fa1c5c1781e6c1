/* Peer memory between CPU ranks, and waiting in it. */
#include "collectives/cpu/cpu_carrier.h"

#include <linux/futex.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "collectives/world.h"

enum {
    PAGE_BYTES = 4096,
};

/* Waking from sleep takes about 50 us, so a shorter wait is best spent awake. */
static const double AWAKE_SECONDS = 100e-6;

struct lks_mapping {
    MPI_Win window;
    uint32_t missing;
};

/* Without System V memory Open MPI keeps the window in /dev/shm, which containers make small. */
static bool has_room(size_t bytes, lks_error *error) {
    struct statvfs space;
    if (statvfs("/dev/shm", &space) != 0) {
        return true;
    }
    size_t free_bytes = space.f_bavail * space.f_frsize;
    return bytes <= free_bytes / 10 * 9 ||
           LKS_FAIL(error, "the ranks need %s of /dev/shm, which has %s free",
                    lks_bytes((int64_t)bytes).text, lks_bytes((int64_t)free_bytes).text);
}

lks_mapping *lks_window_map(const lks_team *team, size_t bytes, lks_peers *peers,
                            lks_error *error) {
    MPI_Aint padded = lks_round_up((int64_t)bytes, PAGE_BYTES) + PAGE_BYTES;
    if (!lks_ranks_agree(team->comm, has_room(padded * team->ranks, error), error)) {
        return NULL;
    }
    lks_mapping *mapping = LKS_NEW(lks_mapping, 1);
    char *base = NULL;
    MPI_Comm_set_errhandler(team->comm, MPI_ERRORS_RETURN);
    int status =
        MPI_Win_allocate_shared(padded, 1, MPI_INFO_NULL, team->comm, &base, &mapping->window);
    MPI_Comm_set_errhandler(team->comm, MPI_ERRORS_ARE_FATAL);
    bool ok = status == MPI_SUCCESS || LKS_FAIL(error, "MPI could not make a shared window");
    if (!lks_ranks_agree(team->comm, ok, error)) {
        free(mapping);
        return NULL;
    }
    for (int peer = 0; peer < team->ranks; peer++) {
        int unit = 0;
        MPI_Win_shared_query(mapping->window, peer, &padded, &unit, &base);
        peers->blocks[peer] = base + -(uintptr_t)base % PAGE_BYTES;
    }
    peers->missing = &mapping->missing;
    memset(peers->blocks[team->rank], 0, bytes);
    MPI_Barrier(team->comm);
    return mapping;
}

void lks_window_unmap(const lks_team *team, lks_mapping *mapping, lks_peers *peers) {
    (void)team;
    MPI_Win_free(&mapping->window);
    free(mapping);
    *peers = (lks_peers){0};
}

static bool has_reached(uint32_t arrival, uint32_t barrier) {
    return (int32_t)(arrival - barrier) >= 0; /* the counts wrap */
}

static bool await(lks_lane *lane, int peer, uint32_t barrier, double timeout) {
    uint32_t *arrival = &lane->arrivals[peer];
    for (int spin = 0; spin < 2000; spin++) {
        if (has_reached(__atomic_load_n(arrival, __ATOMIC_ACQUIRE), barrier)) {
            return true;
        }
    }
    /* Sequential consistency on `asleep` and the arrival, here and in the waker, means that one of
     * the two sees the other's store. */
    lks_wait wait = lks_wait_start();
    uint32_t seen = 0;
    while (!has_reached(seen = __atomic_load_n(arrival, __ATOMIC_SEQ_CST), barrier)) {
        double waited = lks_wait_seconds(&wait);
        if (waited > timeout) {
            return false;
        }
        if (waited < AWAKE_SECONDS) {
            lks_back_off(waited);
            continue;
        }
        __atomic_store_n(&lane->asleep, 1, __ATOMIC_SEQ_CST);
        syscall(SYS_futex, arrival, FUTEX_WAIT, seen, &(struct timespec){.tv_nsec = 100000000});
        __atomic_store_n(&lane->asleep, 0, __ATOMIC_RELAXED);
    }
    return true;
}

void lks_window_barrier(const lks_peers *peers) {
    lks_lane *own = lks_header_of(peers, peers->rank)->lanes;
    uint32_t barrier = ++own->barriers;
    for (int peer = 0; peer < peers->ranks; peer++) {
        lks_lane *theirs = lks_header_of(peers, peer)->lanes;
        __atomic_store_n(&theirs->arrivals[peers->rank], barrier, __ATOMIC_SEQ_CST);
        if (__atomic_load_n(&theirs->asleep, __ATOMIC_SEQ_CST)) {
            syscall(SYS_futex, &theirs->arrivals[peers->rank], FUTEX_WAKE, 1);
        }
    }
    for (int peer = 0; peer < peers->ranks && *peers->missing == 0; peer++) {
        if (!await(own, peer, barrier, peers->timeout)) {
            *peers->missing = 1 + peer;
        }
    }
}
