/* Loads, stores, atomics and background copies, each checked. */
#include <atomic>

#include "tests/emulator/device_memory.hpp"
#include "tests/emulator/instructions/lanewise.hpp"

namespace emulator {

/* A generic address of anything but global memory has this tag, and its space, in the upper half.
 */
static constexpr uint64_t WINDOW_TAG = 0x20ULL << 56;

/* An address in another block's shared memory has that block's rank, plus one, from this bit up. */
static constexpr int RANK_SHIFT = 24;

static char *within(char *memory, size_t size, uint64_t offset, size_t bytes, const char *name) {
    if (offset > size || bytes > size - offset) {
        throw fault(bytes, " bytes at ", offset, " are outside the ", size, " bytes of ", name);
    }
    return memory + offset;
}

char *locate_shared(const warp &by, uint32_t address, size_t bytes) {
    std::vector<block> &family = by.owner->family->blocks;
    uint32_t rank = address >> RANK_SHIFT;
    uint32_t offset = address - (rank << RANK_SHIFT);
    if (rank > family.size() || offset < FIRST_SHARED_BYTE || address % bytes != 0) {
        throw fault(address, " is no address for ", bytes, " bytes of shared memory");
    }
    block &holder = rank ? family[rank - 1] : *by.owner;
    if (holder.running_warps == 0) {
        throw fault("the block whose shared memory this is has ended");
    }
    return within(holder.shared.data(), holder.shared.size(), offset, bytes, "shared memory");
}

/* Holds kernels to the rules in kernels/cuda/launch.cuh. */
char *locate_global(const warp &by, uint64_t address, size_t bytes, bool writes) {
    const grid &running = *by.owner->owner;
    const allocation *holder = find_allocation(address, bytes);
    if (!holder) {
        return reach(address, bytes);
    }
    size_t offset = address - holder->address;
    uint32_t *first = holder->writers + offset / 4;
    uint32_t *end = first + (bytes + 3) / 4;
    if (!by.awaited_predecessor && (writes || std::any_of(first, end, [&](uint32_t writer) {
                                        return writer >= running.first_running &&
                                               writer != running.number;
                                    }))) {
        throw fault("without having awaited its predecessor, a kernel ",
                    writes ? "writes" : "reads what an earlier one may still be writing");
    }
    if (writes) {
        std::fill(first, end, running.number);
    }
    return holder->data + offset;
}

char *locate(warp &by, int lane, space where, operand address, size_t bytes, bool writes) {
    uint64_t at = by.get(address, lane) + address.displacement;
    if (where == space::generic && at >> 56 == WINDOW_TAG >> 56) {
        where = (space)(at >> 32);
        at = (uint32_t)at;
    }
    if (at & (bytes - 1)) {
        throw fault("lane ", lane, "'s address is not a multiple of ", bytes);
    }
    const launch &shape = by.owner->owner->shape;
    size_t local_bytes = shape.program->local_bytes;
    switch (where) {
    case space::shared:
        return locate_shared(by, (uint32_t)at, bytes);
    case space::local:
        return within(by.local.data() + lane * local_bytes, local_bytes, at, bytes, "local memory");
    case space::param:
        return within(const_cast<char *>(shape.parameters.data()), shape.parameters.size(), at,
                      bytes, "parameters");
    default:
        return locate_global(by, at, bytes, writes);
    }
}

/* The variant says whether it may be polling. */
template <typename T>
static bool load(warp &by, const instruction &now, lane_mask lanes) {
    const operand address = now.operands[now.count];
    const bool may_be_local = now.where == space::local || now.where == space::generic;
    const volatile T *values = nullptr;
    uint64_t last = 0;
    for_lanes(lanes, [&](int lane) {
        uint64_t at = by.get(address, lane);
        if (!values || at != last || may_be_local) {
            values = reinterpret_cast<T *>(
                locate(by, lane, now.where, address, now.count * sizeof(T), false));
            last = at;
        }
        for (int i = 0; i < now.count; i++) {
            by.set(now.operands[i], lane, extend(values[i], now.type));
        }
    });
    by.polled |= now.variant;
    return true;
}

template <typename T>
static bool store(warp &by, const instruction &now, lane_mask lanes) {
    for_lanes(lanes, [&](int lane) {
        auto *values = reinterpret_cast<volatile T *>(
            locate(by, lane, now.where, now.operands[0], now.count * sizeof(T), true));
        for (int i = 0; i < now.count; i++) {
            values[i] = (T)by.get(now.operands[1 + i], lane);
        }
    });
    by.note_effect();
    return true;
}

enum {
    ADD,
    MIN,
    MAX,
    AND,
    OR,
    XOR,
    INCREMENT,
    EXCHANGE,
    COMPARE_AND_SWAP
};

static uint64_t updated(const instruction &now, uint64_t old, uint64_t value, uint64_t last) {
    old = extend(old, now.type);
    value = extend(value, now.type);
    bool less = now.type.kind == 's' ? (int64_t)old < (int64_t)value : old < value;
    if (now.type.kind == 'f') {
        return std::bit_cast<uint32_t>(std::bit_cast<float>((uint32_t)old) +
                                       std::bit_cast<float>((uint32_t)value));
    }
    const uint64_t results[] = {old + value,
                                less ? old : value,
                                less ? value : old,
                                old & value,
                                old | value,
                                old ^ value,
                                less ? old + 1 : 0,
                                value,
                                old == value ? last : old};
    return results[now.variant];
}

/* `count` says whether the old value is wanted. */
template <typename T>
static bool update(warp &by, const instruction &now, lane_mask lanes) {
    for_lanes(lanes, [&](int lane) {
        auto *target = reinterpret_cast<std::atomic<T> *>(
            locate(by, lane, now.where, now.operands[now.count], sizeof(T), true));
        uint64_t value = by.get(now.operands[now.count + 1], lane);
        uint64_t last = by.get(now.operands.back(), lane);
        T old = *target;
        while (!target->compare_exchange_weak(old, (T)updated(now, old, value, last))) {
        }
        if (now.count) {
            by.set(now.operands[0], lane, old);
        }
    });
    by.polled = true;
    by.note_effect();
    return true;
}

/* The target is spoilt at once and filled as late as is allowed, so that an early reader and a late
 * one both see NaN. */
static bool start_copy(warp &by, const instruction &now, lane_mask lanes) {
    for_lanes(lanes, [&](int lane) {
        auto bytes = (int)by.get(now.operands[2], lane);
        auto wanted = (int)by.get(now.operands.back(), lane);
        pending_copy copy = {locate(by, lane, space::shared, now.operands[0], bytes, true),
                             bytes,
                             by.copy_groups[lane],
                             {}};
        if (wanted) {
            memcpy(copy.data.data(), locate(by, lane, space::global, now.operands[1], bytes, false),
                   std::min(wanted, bytes));
        }
        memset(copy.target, POISON, bytes);
        by.copies[lane].push_back(copy);
    });
    return true;
}

void finish_copies(warp &by, int lane, uint32_t group) {
    auto &copies = by.copies[lane];
    for (; !copies.empty() && copies.front().group < group; copies.pop_front()) {
        memcpy(copies.front().target, copies.front().data.data(), copies.front().bytes);
    }
}

static bool commit_copies(warp &by, const instruction &, lane_mask lanes) {
    for_lanes(lanes, [&](int lane) { by.copy_groups[lane]++; });
    return true;
}

static bool await_copies(warp &by, const instruction &now, lane_mask lanes) {
    for_lanes(lanes, [&](int lane) {
        auto allowed = (uint32_t)(now.operands.empty() ? 0 : by.get(now.operands[0], lane));
        finish_copies(by, lane, by.copy_groups[lane] - std::min(allowed, by.copy_groups[lane]));
    });
    return true;
}

static bool decode_copy(request &wanted) {
    const opcode &op = wanted.op;
    if (op.has("commit_group") || op.has("wait_all")) {
        wanted.emit(commit_copies);
        return op.has("commit_group") || wanted.emit(await_copies);
    }
    return !op.has("bulk") && !op.has("mbarrier") &&
           wanted.emit(op.has("wait_group") ? await_copies : start_copy);
}

/* The variant says whether it is from a generic address. */
static bool change_space(warp &by, const instruction &now, lane_mask lanes) {
    uint64_t window = now.where == space::global ? 0 : WINDOW_TAG | (uint64_t)now.where << 32;
    for_lanes(lanes, [&](int lane) {
        uint64_t address = by.get(now.operands[1], lane);
        by.set(now.operands[0], lane, now.variant ? address - window : address + window);
    });
    return true;
}

static handler atomic(request &wanted) {
    instruction &draft = wanted.draft;
    draft.count = wanted.op.name() == "atom";
    draft.variant = wanted.choose({"add", "min", "max", "and", "or", "xor", "inc", "exch", "cas"});
    if (draft.type.bits < 32 || (draft.type.kind == 'f' && !wanted.op.has("f32"))) {
        throw fault("the emulator does not know atomics of this type");
    }
    return draft.type.bits == 64 ? update<uint64_t> : update<uint32_t>;
}

bool decode_access(request &wanted) {
    const opcode &op = wanted.op;
    instruction &draft = wanted.draft;
    text name = op.name();
    if (name == "prefetch" || name == "createpolicy") {
        return true;
    }
    if (name == "cp") {
        return decode_copy(wanted);
    }
    if (name == "mapa") {
        return op.has("u32") &&
               wanted.emit(lanewise<uint32_t, uint32_t, uint32_t>([](uint32_t at, uint32_t rank) {
                   return (rank + 1) << RANK_SHIFT | at % (1 << RANK_SHIFT);
               }));
    }
    if (name != "ld" && name != "st" && name != "atom" && name != "red" && name != "cvta") {
        return false;
    }
    draft.type = op.type();
    draft.where = op.has("const")
                      ? space::global
                      : (space)wanted.choose({"generic", "global", "shared", "local", "param"}, 0);
    if (name == "cvta") {
        draft.variant = op.has("to");
        return wanted.emit(change_space);
    }
    if (name == "atom" || name == "red") {
        return wanted.emit(atomic(wanted));
    }
    static const handler loads[] = {load<uint8_t>, load<uint16_t>, load<uint32_t>, load<uint64_t>};
    static const handler stores[] = {store<uint8_t>, store<uint16_t>, store<uint32_t>,
                                     store<uint64_t>};
    draft.count = wanted.group_sizes[name == "st"];
    draft.variant = op.has("volatile") || op.has("relaxed") || op.has("acquire");
    return wanted.emit((name == "st" ? stores : loads)[std::countr_zero(draft.type.bits / 8U)]);
}

} // namespace emulator
