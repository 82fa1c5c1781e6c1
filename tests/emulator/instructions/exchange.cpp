/* Instructions that pass values between a warp's lanes. Their last operand says which take part. */
#include "tests/emulator/instructions/instructions.hpp"

namespace emulator {

static lane_mask members_for(const warp &by, const instruction &now, int lane) {
    auto members = (lane_mask)by.get(now.operands.back(), lane);
    if (!(members >> lane & 1)) {
        throw fault("lane ", lane, " is not in the mask that it gives");
    }
    return members & by.live;
}

static bool all_here(const warp &by, const instruction &now, lane_mask lanes) {
    if (lanes == ALL_LANES) {
        return true;
    }
    lane_mask members = 0;
    for_lanes(lanes, [&](int lane) { members |= members_for(by, now, lane); });
    return by.gathered(members);
}

enum {
    UP,
    DOWN,
    BUTTERFLY,
    INDEX
};

/* `count` is 2 if a predicate follows the result. A lane that takes no part gives all ones. */
template <int WAY>
static bool shuffle(warp &by, const instruction &now, lane_mask lanes) {
    if (!all_here(by, now, lanes)) {
        return false;
    }
    const uint32_t *values = by.row<uint32_t>(now.operands[now.count]);
    const int *steps = by.row<int>(now.operands[now.count + 1]);
    const int *controls = by.row<int>(now.operands[now.count + 2]);
    uint32_t *target = by.row<uint32_t>(now.operands[0]);
    uint32_t results[WARP];
    lane_mask in_range = 0;
    for (int lane = 0; lane < WARP; lane++) {
        int step = steps[lane] & 31;
        int segment = controls[lane] >> 8 & 31;
        int edge = (lane & segment) | (controls[lane] & 31 & ~segment);
        const int sources[] = {lane - step, lane + step, lane ^ step,
                               (lane & segment) | (step & ~segment)};
        bool valid = WAY == UP ? sources[WAY] >= edge : sources[WAY] <= edge;
        int source = valid ? sources[WAY] : lane;
        in_range |= (lane_mask)valid << lane;
        results[lane] = values[source] | ((lanes >> source & 1) - 1);
    }
    for_lanes(lanes, [&](int lane) { target[lane] = results[lane]; });
    if (now.count == 2) {
        by.set_predicate(now.operands[1], in_range, lanes);
    }
    return true;
}

enum {
    BALLOT,
    ALL,
    ANY
};

static bool vote(warp &by, const instruction &now, lane_mask lanes) {
    if (!all_here(by, now, lanes)) {
        return false;
    }
    lane_mask votes = by.predicate(now.operands[1]);
    for_lanes(lanes, [&](int lane) {
        lane_mask members = members_for(by, now, lane);
        bool carried = now.variant == ALL ? (votes & members) == members : (votes & members) != 0;
        if (now.variant == BALLOT) {
            by.set(now.operands[0], lane, votes & members);
        } else {
            by.set_predicate(now.operands[0], carried ? ALL_LANES : 0, 1U << lane);
        }
    });
    return true;
}

enum {
    ADD,
    MIN,
    MAX,
    AND,
    OR,
    XOR,
    MATCH
};

static bool reduce(warp &by, const instruction &now, lane_mask lanes) {
    if (!all_here(by, now, lanes)) {
        return false;
    }
    std::array<int64_t, WARP> values{};
    for_lanes(lanes, [&](int lane) {
        values[lane] = (int64_t)extend(by.get(now.operands[1], lane), now.type);
    });
    for_lanes(lanes, [&](int lane) {
        int64_t result = now.variant == MATCH ? 1LL << lane : values[lane];
        for_lanes(members_for(by, now, lane) & ~(1U << lane), [&](int other) {
            int64_t value = values[other];
            result = std::array<int64_t, 7>{result + value,
                                            std::min(result, value),
                                            std::max(result, value),
                                            result & value,
                                            result | value,
                                            result ^ value,
                                            result | (int64_t)(value == values[lane])
                                                         << other}[now.variant];
        });
        by.set(now.operands[0], lane, result);
    });
    return true;
}

static bool active_mask(warp &by, const instruction &now, lane_mask lanes) {
    for_lanes(lanes, [&](int lane) { by.set(now.operands[0], lane, lanes); });
    return true;
}

bool decode_exchange(request &wanted) {
    text name = wanted.op.name();
    instruction &draft = wanted.draft;
    if (name == "shfl") {
        draft.count = wanted.group_sizes[0];
        const handler ways[] = {shuffle<UP>, shuffle<DOWN>, shuffle<BUTTERFLY>, shuffle<INDEX>};
        return wanted.emit(ways[wanted.choose({"up", "down", "bfly", "idx"})]);
    }
    if (name == "vote") {
        draft.variant = wanted.choose({"ballot", "all", "any"});
        return wanted.emit(vote);
    }
    if (name == "redux" || name == "match") {
        draft.type = wanted.op.type();
        draft.variant = wanted.choose({"add", "min", "max", "and", "or", "xor", "any"});
        return wanted.emit(reduce);
    }
    return name == "activemask" && wanted.emit(active_mask);
}

} // namespace emulator
