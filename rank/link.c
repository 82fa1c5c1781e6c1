#include "rank/link.h"

#include <string.h>

#include "base/array.h"
#include "base/memory.h"

enum {
    TAG = 0
};

/* One message's bytes, shared by the sends to all its ranks. */
typedef struct {
    int sends;
    char bytes[];
} parcel;

typedef struct {
    MPI_Request request;
    int rank;
    parcel *parcel;
} outgoing;

typedef struct {
    MPI_Request request; /* null unless a message is on its way into `message` */
    lks_buffer message;
} inbox;

struct lks_link {
    MPI_Comm ranks;
    int size;
    LKS_ARRAY(outgoing) sends;
    inbox *inboxes; /* by sender */
};

lks_link *lks_link_create(const lks_world *world) {
    lks_link *link = LKS_NEW(lks_link, 1);
    MPI_Comm_dup(world->all, &link->ranks);
    link->size = world->size;
    link->inboxes = LKS_NEW(inbox, world->size);
    for (int rank = 0; rank < world->size; rank++) {
        link->inboxes[rank].request = MPI_REQUEST_NULL;
    }
    return link;
}

void lks_link_destroy(lks_link *link) {
    for (int rank = 0; rank < link->size; rank++) {
        lks_buffer_free(&link->inboxes[rank].message);
    }
    MPI_Comm_free(&link->ranks);
    free(link->inboxes);
    free(link->sends.items);
    free(link);
}

static void retire_sends(lks_link *link) {
    size_t kept = 0;
    for (size_t i = 0; i < link->sends.count; i++) {
        outgoing *send = &link->sends.items[i];
        int done;
        MPI_Test(&send->request, &done, MPI_STATUS_IGNORE);
        if (!done) {
            link->sends.items[kept++] = *send;
        } else if (--send->parcel->sends == 0) {
            free(send->parcel);
        }
    }
    link->sends.count = kept;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): retire_sends completes the requests */
void lks_link_send(lks_link *link, lks_range ranks, const lks_buffer *message) {
    if (ranks.count == 0) {
        return;
    }
    parcel *copy = lks_reallocate(NULL, 1, sizeof *copy + message->length);
    copy->sends = ranks.count;
    if (message->length > 0) {
        memcpy(copy->bytes, message->data, message->length);
    }
    for (int rank = ranks.first; rank < ranks.first + ranks.count; rank++) {
        LKS_PUSH(&link->sends, (outgoing){.rank = rank, .parcel = copy});
        MPI_Isend(copy->bytes, (int)message->length, MPI_BYTE, rank, TAG, link->ranks,
                  &link->sends.items[link->sends.count - 1].request);
    }
    retire_sends(link);
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

int lks_link_unsent(lks_link *link, lks_range ranks) {
    retire_sends(link);
    for (size_t i = 0; i < link->sends.count; i++) {
        int rank = link->sends.items[i].rank;
        if (rank >= ranks.first && rank < ranks.first + ranks.count) {
            return rank;
        }
    }
    return -1;
}

/* Starts receiving a message, if one has been announced. */
static void start_receiving(lks_link *link, int rank) {
    int announced;
    MPI_Message handle;
    MPI_Status status;
    MPI_Improbe(rank, TAG, link->ranks, &announced, &handle, &status);
    if (!announced) {
        return;
    }
    int bytes;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    lks_buffer *message = &link->inboxes[rank].message;
    message->data = lks_array_grow(message->data, &message->capacity, (size_t)bytes + 1, 1);
    message->length = (size_t)bytes;
    message->data[bytes] = '\0';
    MPI_Imrecv(message->data, bytes, MPI_BYTE, &handle, &link->inboxes[rank].request);
}

const lks_buffer *lks_link_receive(lks_link *link, int rank) {
    inbox *from = &link->inboxes[rank];
    /* A probe that finds nothing is what makes MPI look at the network, so it takes a second one to
     * see what arrived since the last call. */
    for (int probes = 0; from->request == MPI_REQUEST_NULL && probes < 2; probes++) {
        start_receiving(link, rank);
    }
    if (from->request == MPI_REQUEST_NULL) {
        return NULL;
    }
    int done;
    MPI_Test(&from->request, &done, MPI_STATUS_IGNORE);
    return done ? &from->message : NULL;
}
