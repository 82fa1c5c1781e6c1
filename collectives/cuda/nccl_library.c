#include "collectives/cuda/nccl_library.h"

#include "base/array.h"
#include "base/memory.h"
#include "collectives/world.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/dynamic.h"

/* NCCL is not part of the CUDA toolkit, so the build must not need its header. This much of its
 * interface has been the same since BF16 came in 2.10. */
typedef struct nccl_communicator nccl_communicator;
typedef struct {
    char bytes[128];
} nccl_id;
enum {
    NCCL_SUCCESS = 0,
    NCCL_SUM = 0,
    NCCL_UINT8 = 1,
    NCCL_BFLOAT16 = 9,
};

struct lks_library {
    int (*ncclGetUniqueId)(nccl_id *);
    int (*ncclCommInitRank)(nccl_communicator **, int ranks, nccl_id, int rank);
    int (*ncclCommDestroy)(nccl_communicator *);
    const char *(*ncclGetErrorString)(int status);
    int (*ncclAllReduce)(const void *, void *, size_t count, int type, int operation,
                         nccl_communicator *, cudaStream_t);
    int (*ncclSend)(const void *, size_t count, int type, int peer, nccl_communicator *,
                    cudaStream_t);
    int (*ncclRecv)(void *, size_t count, int type, int peer, nccl_communicator *, cudaStream_t);
    int (*ncclGroupStart)(void);
    int (*ncclGroupEnd)(void);

    lks_team team;
    nccl_communicator *communicator;
};

static bool load(lks_library *nccl, lks_error *error) {
    const lks_symbol symbols[] = {
        LKS_SYMBOL(nccl, ncclGetUniqueId), LKS_SYMBOL(nccl, ncclCommInitRank),
        LKS_SYMBOL(nccl, ncclCommDestroy), LKS_SYMBOL(nccl, ncclGetErrorString),
        LKS_SYMBOL(nccl, ncclAllReduce),   LKS_SYMBOL(nccl, ncclSend),
        LKS_SYMBOL(nccl, ncclRecv),        LKS_SYMBOL(nccl, ncclGroupStart),
        LKS_SYMBOL(nccl, ncclGroupEnd),
    };
    return lks_load_library("libnccl.so.2", symbols, LKS_LENGTH(symbols), error);
}

/* NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts. */
static void pose_as_separate_hosts(const lks_team *team) {
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    char *host = lks_format("lockstep-rank-%d", rank);
    setenv("NCCL_HOSTID", host, 0);
    free(host);
    if (team->one_node) {
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    }
}

static bool started(const lks_library *nccl, int status, lks_error *error) {
    return status == NCCL_SUCCESS ||
           LKS_FAIL(error, "NCCL did not start: %s; NCCL_DEBUG=INFO says why",
                    nccl->ncclGetErrorString(status));
}

lks_library *lks_nccl_open(const lks_team *team, lks_error *error) {
    lks_library *nccl = LKS_NEW(lks_library, 1);
    nccl->team = *team;
    if (team->sharers > 1) {
        pose_as_separate_hosts(team);
    }
    nccl_id id = {{0}};
    bool ok =
        load(nccl, error) && (team->rank > 0 || started(nccl, nccl->ncclGetUniqueId(&id), error));
    if (lks_ranks_agree(team->comm, ok, error) && ok) {
        MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, team->comm);
        int status = nccl->ncclCommInitRank(&nccl->communicator, team->ranks, id, team->rank);
        if (lks_ranks_agree(team->comm, started(nccl, status, error), error)) {
            return nccl;
        }
    }
    free(nccl);
    return NULL;
}

void lks_nccl_close(lks_library *library) {
    library->ncclCommDestroy(library->communicator);
    free(library);
}

static void check(const lks_library *nccl, int status) {
    if (status != NCCL_SUCCESS) {
        lks_cuda_fail(nccl->team.device, "NCCL", nccl->ncclGetErrorString(status));
    }
}

void lks_nccl_sum(lks_library *library, lks_bf16 *values, size_t count) {
    check(library,
          library->ncclAllReduce(values, values, count, NCCL_BFLOAT16, NCCL_SUM,
                                 library->communicator, lks_cuda(library->team.device)->stream));
}

void lks_nccl_exchange(lks_library *library, const lks_parcel *sent, const lks_parcel *received) {
    cudaStream_t stream = lks_cuda(library->team.device)->stream;
    check(library, library->ncclGroupStart());
    for (int peer = 0; peer < library->team.ranks; peer++) {
        if (sent[peer].bytes) {
            check(library, library->ncclSend(sent[peer].data, sent[peer].bytes, NCCL_UINT8, peer,
                                             library->communicator, stream));
        }
        if (received[peer].bytes) {
            check(library, library->ncclRecv(received[peer].data, received[peer].bytes, NCCL_UINT8,
                                             peer, library->communicator, stream));
        }
    }
    check(library, library->ncclGroupEnd());
}
