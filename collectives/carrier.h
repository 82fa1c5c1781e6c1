/* What a kind of device provides for collectives: peer memory with the protocols that run over it,
 * and a library for when there is none. Only collectives/ and its tests call these. */
#pragma once

#include <mpi.h>

#include "collectives/peers.h"
#include "collectives/watchdog.h"

typedef struct lks_mapping lks_mapping;
typedef struct lks_library lks_library;

typedef struct {
    void *data;
    size_t bytes;
} lks_parcel;

/* Ranks that work together, and the device of this one. */
typedef struct {
    MPI_Comm comm;
    int rank, ranks;
    lks_device *device;
    int sharers; /* the most ranks that any of these devices has */
    bool one_node;
    lks_watchdog *watchdog;
} lks_team;

typedef struct {
    const char *peer_name, *library_name;

    /* The largest messages, in bytes, for which each peer path is the fastest. */
    long long (*one_shot_limit)(const lks_team *);
    long long (*two_shot_limit)(const lks_team *);

    /* Collective; fails on all ranks or none. Gives each rank `bytes` of zeroed peer memory, and
     * fills in the blocks, `missing` and `processors`. */
    lks_mapping *(*map)(const lks_team *, size_t bytes, lks_peers *, lks_error *);
    void (*unmap)(const lks_team *, lks_mapping *, lks_peers *);

    /* Queued like ops. When one ends, no peer still reads or writes its arguments. */
    void (*empty_inbox)(lks_device *, lks_bf16 *inbox, size_t bytes); /* once; may be NULL */
    void (*one_shot)(lks_device *, const lks_peers *, const lks_peer_allreduce_args *);
    void (*two_shot)(lks_device *, const lks_peers *, const lks_peer_allreduce_args *);
    void (*push)(lks_device *, const lks_peers *, const lks_push_args *);

    /* Queued like ops. The peers may be NULL. */
    void (*dispatch)(lks_device *, const lks_peers *, const lks_all2all_args *);
    void (*combine)(lks_device *, const lks_peers *, const lks_all2all_args *);

    /* Collective; fails on all ranks or none. */
    lks_library *(*open_library)(const lks_team *, lks_error *);
    void (*close_library)(lks_library *);
    void (*library_sum)(lks_library *, lks_bf16 *values, size_t count);
    /* One parcel to and one from each rank, this one included. */
    void (*library_exchange)(lks_library *, const lks_parcel *sent, const lks_parcel *received);
} lks_carrier;

/* The tokens that a one-shot inbox holds. It is no member of the carrier, since a build without
 * CUDA plans a GPU's memory too. */
static inline int lks_inbox_tokens(lks_device_kind kind) {
    return kind == LKS_DEVICE_CUDA ? 128 : 16;
}

const lks_carrier *lks_cpu_carrier(void);
const lks_carrier *lks_cuda_carrier(void);
