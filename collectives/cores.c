#include "collectives/cores.h"

#include <ctype.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

enum {
    MAX_THREADS = 1024,
    MAX_THREADS_OF_A_CORE = 2,
    MAX_LIST_BYTES = 1 << 16,
};

static bool bound_by_default(void) {
    return getenv("OMPI_MCA_orte_bound_at_launch") &&
           !getenv("OMPI_MCA_hwloc_base_binding_policy") &&
           !getenv("OMPI_MCA_rmaps_base_mapping_policy") &&
           !getenv("OMPI_MCA_hwloc_base_cpu_set") && !getenv("OMPI_MCA_orte_rankfile");
}

static bool bound_on_request(void) {
    const char *slurm = getenv("SLURM_CPU_BIND_TYPE");
    return (slurm && *slurm && strcmp(slurm, "none") != 0) ||
           (getenv("OMPI_MCA_orte_bound_at_launch") && !bound_by_default());
}

static void add_launchers_cores(cpu_set_t *cores) {
    cpu_set_t launcher;
    if (sched_getaffinity(getppid(), sizeof launcher, &launcher) == 0) {
        CPU_OR(cores, cores, &launcher);
    }
}

void lks_cores_unpin(void) {
    cpu_set_t own;
    if (bound_by_default() && sched_getaffinity(0, sizeof own, &own) == 0 &&
        CPU_COUNT(&own) <= MAX_THREADS_OF_A_CORE) {
        add_launchers_cores(&own);
        sched_setaffinity(0, sizeof own, &own);
    }
}

/* The kernel's lists look like "0-15,32-47,64". */
static cpu_set_t parse_cores(const char *list) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    while (isdigit((unsigned char)*list)) {
        char *end = NULL;
        long first = strtol(list, &end, 10);
        long last = *end == '-' ? strtol(end + 1, &end, 10) : first;
        for (long core = first; core <= last && core < CPU_SETSIZE; core++) {
            CPU_SET(core, &cores);
        }
        list = end + (*end == ',');
    }
    return cores;
}

void lks_cores_move_near(const char *device_folder) {
    cpu_set_t allowed;
    if (bound_on_request() || sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
        return;
    }
    if (bound_by_default()) { /* to a socket, chosen without a thought for the device */
        add_launchers_cores(&allowed);
    }
    char *path = lks_format("%s/local_cpulist", device_folder);
    lks_buffer list = {0};
    if (lks_file_read(path, MAX_LIST_BYTES, &list, &(lks_error){{0}}) && list.length > 0) {
        cpu_set_t near = parse_cores(list.data);
        CPU_AND(&near, &near, &allowed);
        if (CPU_COUNT(&near) > 0) {
            sched_setaffinity(0, sizeof near, &near);
        }
    }
    lks_buffer_free(&list);
    free(path);
}

/* The cores' worth of time that the control group allows. */
static int64_t quota(void) {
    lks_buffer limit = {0};
    int64_t cores = INT32_MAX;
    if (lks_file_read("/sys/fs/cgroup/cpu.max", 64, &limit, &(lks_error){{0}})) {
        char *rest = NULL;
        long long time = strtoll(limit.data, &rest, 10);
        long long period = strtoll(rest, NULL, 10);
        cores = time > 0 && period > 0 ? lks_divide_up(time, period) : cores;
    }
    lks_buffer_free(&limit);
    return cores;
}

int lks_cores_share(MPI_Comm node) {
    int ranks = 0;
    MPI_Comm_size(node, &ranks);
    cpu_set_t own;
    CPU_ZERO(&own);
    sched_getaffinity(0, sizeof own, &own);
    cpu_set_t *all = LKS_NEW(cpu_set_t, ranks);
    MPI_Allgather(&own, sizeof own, MPI_BYTE, all, sizeof own, MPI_BYTE, node);
    int sharers = 0;
    for (int rank = 0; rank < ranks; rank++) {
        CPU_AND(&all[rank], &all[rank], &own);
        sharers += CPU_COUNT(&all[rank]) > 0;
    }
    free(all);

    const char *chosen = getenv("OMP_NUM_THREADS");
    int64_t threads = chosen ? strtol(chosen, NULL, 10) : 0;
    if (threads <= 0) {
        threads = lks_min(CPU_COUNT(&own) / lks_max(sharers, 1), quota() / ranks);
    }
    return (int)lks_max(1, lks_min(threads, MAX_THREADS));
}
