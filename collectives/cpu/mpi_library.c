/* Collectives on host memory through MPI. */
#include "collectives/cpu/cpu_carrier.h"

#include "base/array.h"
#include "base/memory.h"

enum {
    SUM_VALUES = 1 << 20,    /* in one MPI_Allreduce */
    MESSAGE_BYTES = 1 << 30, /* MPI counts in int */
};

struct lks_library {
    lks_team team;
    float *widened; /* [SUM_VALUES]; MPI has no BF16, and the sum should be FP32 anyway */
    LKS_ARRAY(MPI_Request) requests;
};

lks_library *lks_mpi_open(const lks_team *team, lks_error *error) {
    (void)error;
    lks_library *library = LKS_NEW(lks_library, 1);
    library->team = *team;
    library->widened = LKS_NEW(float, SUM_VALUES);
    return library;
}

void lks_mpi_close(lks_library *library) {
    free(library->requests.items);
    free(library->widened);
    free(library);
}

void lks_mpi_sum(lks_library *library, lks_bf16 *values, size_t count) {
    float *widened = library->widened;
    for (size_t first = 0; first < count; first += SUM_VALUES) {
        int width = (int)lks_min(SUM_VALUES, (int64_t)(count - first));
#pragma omp simd
        for (int i = 0; i < width; i++) {
            widened[i] = lks_from_bf16(values[first + i]);
        }
        lks_activity before = lks_watchdog_expect(library->team.watchdog, LKS_IN_COLLECTIVE);
        MPI_Allreduce(MPI_IN_PLACE, widened, width, MPI_FLOAT, MPI_SUM, library->team.comm);
        lks_watchdog_expect(library->team.watchdog, before);
#pragma omp simd
        for (int i = 0; i < width; i++) {
            values[first + i] = lks_to_bf16(widened[i]);
        }
    }
}

static void post(lks_library *library, lks_parcel parcel, int peer, bool sending) {
    for (size_t done = 0; done < parcel.bytes; done += MESSAGE_BYTES) {
        char *data = (char *)parcel.data + done;
        int bytes = (int)lks_min(MESSAGE_BYTES, (int64_t)(parcel.bytes - done));
        LKS_PUSH(&library->requests, MPI_REQUEST_NULL);
        MPI_Request *request = &library->requests.items[library->requests.count - 1];
        if (sending) {
            MPI_Isend(data, bytes, MPI_BYTE, peer, 0, library->team.comm, request);
        } else {
            MPI_Irecv(data, bytes, MPI_BYTE, peer, 0, library->team.comm, request);
        }
    }
}

void lks_mpi_exchange(lks_library *library, const lks_parcel *sent, const lks_parcel *received) {
    library->requests.count = 0;
    for (int peer = 0; peer < library->team.ranks; peer++) {
        post(library, received[peer], peer, false);
        post(library, sent[peer], peer, true);
    }
    lks_activity before = lks_watchdog_expect(library->team.watchdog, LKS_IN_COLLECTIVE);
    MPI_Waitall((int)library->requests.count, library->requests.items, MPI_STATUSES_IGNORE);
    lks_watchdog_expect(library->team.watchdog, before);
}
