/* In place of NCCL, between the processes of one host: sends, receives, and sums of BF16. */
#include <unistd.h>

#include <atomic>

#include "tests/emulator/device_memory.hpp"
#include "tests/emulator/queue.hpp"

using namespace emulator;

namespace {

constexpr int MOST_RANKS = 8;
constexpr int BFLOAT16 = 9;

/* Holds one piece of a message from one rank to another. */
struct mailbox {
    std::atomic<size_t> bytes;
    char data[64 << 10];
};

struct post_office {
    mailbox boxes[MOST_RANKS][MOST_RANKS];
};

struct unique_id {
    shared_handle handle;
    char rest[128 - sizeof(shared_handle)];
};

struct communicator {
    post_office *office;
    int rank, ranks;
};

struct transfer {
    mailbox *box;
    char *data;
    size_t bytes;
    bool sends;

    /* Returns whether it moved a piece. */
    bool advance() {
        size_t piece = sends ? std::min(bytes, sizeof box->data) : box->bytes.load();
        if (bytes == 0 || piece == 0 || (sends && box->bytes != 0)) {
            return false;
        }
        memcpy(sends ? box->data : data, sends ? data : box->data, std::min(piece, bytes));
        box->bytes = sends ? piece : 0;
        data += piece;
        bytes -= std::min(piece, bytes);
        return true;
    }
};

std::vector<transfer> group;

transfer between(const communicator &own, int peer, void *data, size_t bytes, bool sends) {
    mailbox *box = &own.office->boxes[sends ? own.rank : peer][sends ? peer : own.rank];
    return {box, static_cast<char *>(data), bytes, sends};
}

void complete(std::vector<transfer> transfers) {
    while (std::any_of(transfers.begin(), transfers.end(), [](auto &one) { return one.bytes; })) {
        bool moved = false;
        for (transfer &one : transfers) {
            moved |= one.advance();
        }
        if (!moved) {
            usleep(100);
        }
    }
}

void sum(const communicator &own, const void *input, void *output, size_t count) {
    std::vector<uint16_t> parts(own.ranks * count);
    std::vector<transfer> transfers;
    for (int peer = 0; peer < own.ranks; peer++) {
        transfers.push_back(between(own, peer, reach<uint16_t>(input, count), 2 * count, true));
        transfers.push_back(between(own, peer, &parts[peer * count], 2 * count, false));
    }
    complete(transfers);
    for (size_t i = count; i < parts.size(); i++) { /* rounding at each step, as a ring does */
        parts[i % count] = BF16.encode(BF16.decode(parts[i % count]) + BF16.decode(parts[i]));
    }
    std::copy_n(parts.begin(), count, reach<uint16_t>(output, count));
}

} // namespace

extern "C" {

int ncclGetUniqueId(unique_id *id) {
    id->handle = share(allocate_on_device(sizeof(post_office)));
    return 0;
}

int ncclCommInitRank(communicator **made, int ranks, unique_id id, int rank) {
    auto *office =
        reinterpret_cast<post_office *>(reach(map_shared(id.handle), sizeof(post_office)));
    *made = new communicator{office, rank, ranks};
    return ranks > MOST_RANKS;
}

int ncclCommDestroy(communicator *own) {
    delete own;
    return 0;
}

const char *ncclGetErrorString(int) {
    return "the emulator does not have this collective";
}

int ncclAllReduce(const void *input, void *output, size_t count, int type, int operation,
                  communicator *own) {
    enqueue([=, own = *own] { sum(own, input, output, count); });
    return type != BFLOAT16 || operation != 0;
}

int ncclGroupStart() {
    return 0;
}

int ncclSend(const void *data, size_t bytes, int, int peer, communicator *own) {
    group.push_back(between(*own, peer, reach<char>(data, bytes), bytes, true));
    return 0;
}

int ncclRecv(void *data, size_t bytes, int, int peer, communicator *own) {
    group.push_back(between(*own, peer, reach<char>(data, bytes), bytes, false));
    return 0;
}

int ncclGroupEnd() {
    enqueue([transfers = std::exchange(group, {})] { complete(transfers); });
    return 0;
}

} // extern "C"
