/* The state of a running kernel. */
#pragma once

#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <utility>

#include "tests/emulator/kernel.hpp"

namespace emulator {

using triple = std::array<unsigned, 3>;

/* What unwritten memory holds: NaN in every format, and a large index. */
constexpr char POISON = '\xFF';

struct launch {
    const kernel *program = nullptr;
    triple blocks{}, threads{};
    unsigned cluster_blocks = 1;
    size_t dynamic_shared_bytes = 0;
    bool overlaps = false; /* it may start before the launch ahead of it has ended */
    std::vector<char> parameters;
};

struct grid {
    const launch &shape;
    uint32_t number;        /* launches count from 1 */
    uint32_t first_running; /* the earliest that may not have ended when this one starts */
    uint64_t effects = 0;   /* counts what could end another warp's wait */
    bool holds_back_successor = false; /* until all earlier launches have ended */
};

struct barrier {
    unsigned arrived = 0, expected = 0; /* warps; 0 stands for all that have not ended */
    uint32_t round = 0;
    int votes = 0, last_votes = 0;
};

struct pending_copy {
    char *target;
    int bytes;
    uint32_t group;
    std::array<char, 16> data;
};

/* The bulk copies of a barrier's current phase. */
struct landing {
    uint64_t expected_bytes = 0;
    std::vector<pending_copy> copies;
};

struct cluster;

struct block {
    grid *owner = nullptr;
    cluster *family = nullptr;
    triple index{};
    unsigned running_warps = 0;
    bool awaited_predecessor = false, admitted_successor = false; /* any of its warps has */
    std::vector<char> shared;
    std::array<barrier, 16> barriers{};
    std::map<const char *, landing> landings{}; /* by where their barrier is */
};

struct warp {
    block *owner = nullptr;
    unsigned number = 0;           /* in its block */
    std::array<char *, 2> banks{}; /* registers and constants */
    std::array<int, WARP> next{};  /* each lane's next instruction */
    lane_mask live = 0;
    lane_mask together = 0; /* the lanes at the current instruction, whatever its guard */
    bool polled = false;    /* since its last branch backwards */
    bool awaited_predecessor = false;
    std::array<uint32_t, 17>
        tickets{}; /* the round that it joined of each barrier, the cluster's last */
    std::array<uint32_t, WARP> copy_groups{};
    std::array<std::deque<pending_copy>, WARP> copies;
    std::unique_ptr<char[]> registers;
    std::vector<char> local;

    template <typename T>
    T *row(operand of) const {
        size_t skip = sizeof(T) == 8 && of.is_constant ? 4 * WARP : 0;
        return reinterpret_cast<T *>(banks[of.is_constant] + of.offset + skip);
    }

    uint64_t get(operand of, int lane) const {
        return of.is_wide || of.is_constant ? row<uint64_t>(of)[lane] : row<uint32_t>(of)[lane];
    }

    void set(operand of, int lane, uint64_t value) const {
        if (of.is_wide) {
            row<uint64_t>(of)[lane] = value;
        } else {
            row<uint32_t>(of)[lane] = (uint32_t)value;
        }
    }

    lane_mask predicate(operand of) const {
        lane_mask bits = *row<lane_mask>(of);
        if (of.is_constant) {
            return bits ? ALL_LANES : 0;
        }
        return of.is_negated ? ~bits : bits;
    }

    void set_predicate(operand of, lane_mask bits, lane_mask lanes) const {
        lane_mask &stored = *row<lane_mask>(of);
        stored = (stored & ~lanes) | (bits & lanes);
    }

    /* Whether every lane of `members` that has not ended is at the current instruction. */
    bool gathered(lane_mask members = ALL_LANES) const {
        return (members & live & ~together) == 0;
    }

    void note_effect() const {
        owner->owner->effects++;
    }
};

struct cluster {
    std::vector<block> blocks;
    std::vector<warp> warps;
    unsigned running_warps = 0;
    barrier meeting;
};

template <typename Visit>
void for_lanes(lane_mask lanes, Visit visit) {
    if (lanes == ALL_LANES) { /* which can be vectorised */
        for (int lane = 0; lane < WARP; lane++) {
            visit(lane);
        }
        return;
    }
    for (; lanes; lanes &= lanes - 1) {
        visit(std::countr_zero(lanes));
    }
}

} // namespace emulator
