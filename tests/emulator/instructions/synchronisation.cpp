/* Barriers, fences and the end of a thread. Memory is always in order here, so fences do nothing.
 */
#include "tests/emulator/instructions/instructions.hpp"

namespace emulator {

static constexpr int OF_CLUSTER = 16;

/* A barrier instruction's variant. With a vote, its operands are the result, the barrier, perhaps
 * the number of threads, and the vote; without, only the middle two. */
enum {
    COUNT,
    ALL,
    ANY,
    PLAIN,
    CLUSTER
};

static int barrier_number(const warp &by, const instruction &now, lane_mask lanes) {
    return now.variant == CLUSTER
               ? OF_CLUSTER
               : (int)(by.get(now.operands[now.variant != PLAIN], std::countr_zero(lanes)) % 16);
}

/* Also ends the barrier's round if nobody is missing. */
static barrier &settled(const warp &by, int number) {
    block &owner = *by.owner;
    barrier &it = number == OF_CLUSTER ? owner.family->meeting : owner.barriers[number];
    unsigned all = number == OF_CLUSTER ? owner.family->running_warps : owner.running_warps;
    if (it.arrived >= (it.expected ? it.expected : all)) {
        it = {.round = it.round + 1, .last_votes = it.votes};
    }
    return it;
}

static bool arrive(warp &by, const instruction &now, lane_mask lanes) {
    if (!by.gathered()) {
        return false;
    }
    int number = barrier_number(by, now, lanes);
    barrier &it = settled(by, number);
    size_t voting = now.variant < PLAIN;
    if (now.operands.size() == 2 + 2 * voting) {
        it.expected = by.get(now.operands[1 + voting], std::countr_zero(lanes)) / WARP;
    }
    if (voting) {
        lane_mask votes = by.predicate(now.operands.back());
        it.votes += std::popcount((now.variant == ALL ? ~votes : votes) & lanes);
    }
    by.tickets[number] = it.round;
    it.arrived++;
    by.note_effect();
    return true;
}

static bool await_barrier(warp &by, const instruction &now, lane_mask lanes) {
    int number = barrier_number(by, now, lanes);
    const barrier &it = settled(by, number);
    if (it.round == by.tickets[number]) {
        return false;
    }
    if (now.variant == COUNT) {
        for_lanes(lanes, [&](int lane) { by.set(now.operands[0], lane, it.last_votes); });
    } else if (now.variant < PLAIN) {
        bool result = (it.last_votes > 0) == (now.variant == ANY);
        by.set_predicate(now.operands[0], result ? ALL_LANES : 0, lanes);
    }
    by.awaited_predecessor |= by.owner->awaited_predecessor;
    return true;
}

static bool await_lanes(warp &by, const instruction &now, lane_mask lanes) {
    return by.gathered((lane_mask)by.get(now.operands[0], std::countr_zero(lanes)));
}

static bool decode_barrier(request &wanted) {
    const opcode &op = wanted.op;
    if (op.has("warp")) {
        return wanted.emit(await_lanes);
    }
    wanted.draft.variant =
        op.has("cluster") ? CLUSTER : wanted.choose({"popc", "and", "or"}, PLAIN);
    if (!op.has("wait")) {
        wanted.emit(arrive);
    }
    return op.has("arrive") || wanted.emit(await_barrier);
}

struct memory_barrier {
    uint16_t expected, missing;
    uint32_t phase;
};

static memory_barrier &barrier_at(warp &by, int lane, const instruction &now, int operand) {
    return *reinterpret_cast<memory_barrier *>(
        locate(by, lane, now.where, now.operands[operand], sizeof(memory_barrier), true));
}

static bool start_memory_barrier(warp &by, const instruction &now, lane_mask lanes) {
    for_lanes(lanes, [&](int lane) {
        auto count = (uint16_t)by.get(now.operands[1], lane);
        barrier_at(by, lane, now, 0) = {count, count, 0};
    });
    return true;
}

/* With one operand, it is the arrival of the lane's background copies. */
static bool arrive_in_memory(warp &by, const instruction &now, lane_mask lanes) {
    bool after_copies = now.operands.size() == 1;
    for_lanes(lanes, [&](int lane) {
        finish_copies(by, lane, after_copies ? UINT32_MAX : 0);
        memory_barrier &it = barrier_at(by, lane, now, !after_copies);
        if (--it.missing == 0) {
            land_bulk_copies(*by.owner, reinterpret_cast<char *>(&it));
            it = {it.expected, it.expected, it.phase + 1};
        }
    });
    by.note_effect();
    return true;
}

static bool test_parity(warp &by, const instruction &now, lane_mask lanes) {
    lane_mask passed = 0;
    for_lanes(lanes, [&](int lane) {
        passed |= ((barrier_at(by, lane, now, 1).phase ^ by.get(now.operands[2], lane)) & 1)
                  << lane;
    });
    by.set_predicate(now.operands[0], passed, lanes);
    by.polled |= passed != lanes;
    return true;
}

static bool decode_memory_barrier(request &wanted) {
    const opcode &op = wanted.op;
    wanted.draft.where = op.has("shared") ? space::shared : space::generic;
    if (op.has("arrive")) {
        return (op.has("noinc") || wanted.words.size() == 2) && wanted.emit(arrive_in_memory);
    }
    return (op.has("init") && wanted.emit(start_memory_barrier)) ||
           (op.has("parity") && wanted.emit(test_parity));
}

static bool await_predecessor(warp &by, const instruction &, lane_mask) {
    by.awaited_predecessor = by.owner->awaited_predecessor = true;
    by.owner->owner->holds_back_successor |= !by.owner->admitted_successor;
    return true;
}

static bool admit_successor(warp &by, const instruction &, lane_mask) {
    by.owner->admitted_successor = true;
    return true;
}

static bool trap(warp &, const instruction &, lane_mask) {
    throw fault("the kernel trapped");
}

bool decode_synchronisation(request &wanted) {
    text name = wanted.op.name();
    if (name == "bar" || name == "barrier") {
        return decode_barrier(wanted);
    }
    if (name == "mbarrier" || wanted.op.has("mbarrier")) {
        return decode_memory_barrier(wanted);
    }
    if (name == "griddepcontrol") {
        return wanted.emit(wanted.op.has("wait") ? await_predecessor : admit_successor);
    }
    if (name == "ret" || name == "exit") {
        wanted.draft.flow = instruction::EXIT;
        return wanted.emit(nullptr);
    }
    return name == "membar" || name == "fence" || name == "nanosleep" || name == "setmaxnreg" ||
           (name == "trap" && wanted.emit(trap));
}

} // namespace emulator
