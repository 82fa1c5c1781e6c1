/* One warp runs at a time, as far as it can get, which is the schedule that a missing barrier
 * survives least. Odd blocks take their warps in reverse. Another block starts only when those that
 * are resident all wait, and only as many as a card would hold. */
#include "tests/emulator/grid.hpp"

#include <unistd.h>

#include <climits>
#include <list>

#include "tests/emulator/fault.hpp"

namespace emulator {

static size_t volume(triple sides) {
    return (size_t)sides[0] * sides[1] * sides[2];
}

static triple position(size_t index, triple sides) {
    return {(unsigned)(index % sides[0]), (unsigned)(index / sides[0] % sides[1]),
            (unsigned)(index / sides[0] / sides[1])};
}

static size_t shared_bytes(const launch &shape) {
    return shape.program->static_shared_end + shape.dynamic_shared_bytes;
}

void check_launch(const launch &shape) {
    const kernel &program = *shape.program;
    size_t shared = shared_bytes(shape) - FIRST_SHARED_BYTE;
    if (volume(shape.threads) == 0 || volume(shape.threads) > program.most_threads) {
        throw fault(program.name, " cannot have ", volume(shape.threads), " threads in a block");
    }
    if (volume(shape.blocks) == 0 || shape.blocks[1] > 65535 || shape.blocks[2] > 65535 ||
        shape.cluster_blocks > 8 || shape.blocks[0] % shape.cluster_blocks != 0) {
        throw fault(program.name, " has a grid that is not allowed");
    }
    if (shared > MOST_SHARED_BYTES ||
        (shared > 48 << 10 && shape.dynamic_shared_bytes > program.most_dynamic_shared_bytes)) {
        throw fault(program.name, " cannot have ", shared, " bytes of shared memory");
    }
}

static unsigned special_value(text name, const warp &of, int lane) {
    const launch &shape = of.owner->owner->shape;
    triple index = of.owner->index;
    unsigned across = shape.cluster_blocks;
    size_t axis = name.size() > 2 && name[name.size() - 2] == '.' ? name.back() - 'x' : 0;
    name = name.substr(1, name.find('.') - 1);
    const std::pair<text, triple> values[] = {
        {"tid", position(of.number * WARP + lane, shape.threads)},
        {"ntid", shape.threads},
        {"ctaid", index},
        {"nctaid", shape.blocks},
        {"laneid", {(unsigned)lane}},
        {"lanemask_lt", {(1U << lane) - 1}},
        {"clusterid", {index[0] / across, index[1], index[2]}},
        {"nclusterid", {shape.blocks[0] / across, shape.blocks[1], shape.blocks[2]}},
        {"cluster_ctarank", {index[0] % across}},
        {"cluster_nctarank", {across}},
    };
    for (const auto &[known, value] : values) {
        if (known == name) {
            return value[axis];
        }
    }
    throw fault("the emulator does not know %", name);
}

static void start_warp(warp &fresh, block &owner, unsigned number) {
    const launch &shape = owner.owner->shape;
    const kernel &program = *shape.program;
    if (!fresh.registers) {
        fresh.registers.reset(new char[program.register_bytes]);
    }
    size_t threads = volume(shape.threads) - (size_t)number * WARP;
    fresh.owner = &owner;
    fresh.number = number;
    fresh.banks = {fresh.registers.get(), (char *)program.constants.data()};
    fresh.next = {};
    fresh.live = threads < WARP ? (1U << threads) - 1 : ALL_LANES;
    fresh.awaited_predecessor = !shape.overlaps;
    fresh.local.assign(WARP * program.local_bytes, POISON);
    for (auto [name, where] : program.special_registers) {
        unsigned first = special_value(name, fresh, 0);
        bool varies = name.starts_with("%tid") || name.starts_with("%lane");
        for (int lane = 0; lane < WARP; lane++) {
            fresh.set(where, lane, varies ? special_value(name, fresh, lane) : first);
        }
    }
}

static void start_cluster(cluster &fresh, grid &owner, size_t first_block) {
    const launch &shape = owner.shape;
    auto warps = (unsigned)((volume(shape.threads) + WARP - 1) / WARP);
    fresh.running_warps = warps * shape.cluster_blocks;
    fresh.blocks.resize(shape.cluster_blocks);
    fresh.warps.resize(fresh.running_warps);
    for (size_t i = 0; i < shape.cluster_blocks; i++) {
        block &member = fresh.blocks[i];
        member = {&owner,
                  &fresh,
                  position(first_block + i, shape.blocks),
                  warps,
                  false,
                  false,
                  std::move(member.shared)};
        member.shared.assign(shared_bytes(shape), POISON);
        for (unsigned place = 0; place < warps; place++) {
            start_warp(fresh.warps[i * warps + place], member,
                       (first_block + i) % 2 ? warps - 1 - place : place);
        }
    }
}

static void move_lanes(warp &running, lane_mask lanes, int to) {
    for (int lane = 0; lane < WARP; lane++) {
        running.next[lane] = lanes >> lane & 1 ? to : running.next[lane];
    }
}

static void end_lanes(warp &running, lane_mask lanes) {
    for_lanes(lanes, [&](int lane) { running.copies[lane].clear(); });
    running.live &= ~lanes;
    running.note_effect();
    if (lanes && !running.live) {
        running.owner->running_warps--;
        running.owner->family->running_warps--;
    }
}

/* Runs the lanes that are together from `at`, until they part, wait, or reach `limit`, where other
 * lanes are. Returns those that can do no more for now. */
static lane_mask run_lanes(warp &running, int &at, int limit, bool &moved) {
    const instruction *code = running.owner->owner->shape.program->code.data();
    const lane_mask all = running.together;
    for (; at < limit; moved = true) {
        const instruction &now = code[at];
        lane_mask lanes = now.is_guarded ? all & running.predicate(now.guard) : all;
        if (!lanes || (now.flow == instruction::ORDINARY && now.run(running, now, lanes))) {
            at++;
        } else if (now.flow == instruction::ORDINARY) {
            move_lanes(running, all, at);
            return all;
        } else if (now.flow == instruction::EXIT) {
            end_lanes(running, lanes);
            move_lanes(running, all, at + 1);
            moved = true;
            return 0;
        } else {
            bool spins = now.target <= at && std::exchange(running.polled, false);
            if (spins || lanes != all) {
                move_lanes(running, all, at + 1);
                move_lanes(running, lanes, now.target);
                moved = true;
                return spins ? lanes : 0;
            }
            at = now.target;
        }
    }
    move_lanes(running, all, at);
    return 0;
}

/* The lanes that are furthest behind go first, so that lanes which have parted meet again. Returns
 * whether any instruction ran. */
static bool take_turn(warp &running) {
    bool moved = false;
    for (lane_mask waiting = 0; running.live & ~waiting;) {
        int at = INT_MAX;
        int limit = INT_MAX;
        for_lanes(running.live & ~waiting,
                  [&](int lane) { at = std::min(at, running.next[lane]); });
        running.together = 0;
        for_lanes(running.live, [&](int lane) {
            running.together |= (lane_mask)(running.next[lane] == at) << lane;
            limit = running.next[lane] > at ? std::min(limit, running.next[lane]) : limit;
        });
        try {
            waiting = (waiting & ~running.together) | run_lanes(running, at, limit, moved);
        } catch (const fault &cause) {
            triple index = running.owner->index;
            throw fault(cause.what(), "\n  at ",
                        running.owner->owner->shape.program->code[at].source, "\n  in warp ",
                        running.number, " of block ", index[0], ", ", index[1], ", ", index[2]);
        }
    }
    return moved;
}

static size_t most_resident(const launch &shape) {
    size_t each = std::min({2048 / volume(shape.threads), size_t{32},
                            (MOST_SHARED_BYTES + FIRST_SHARED_BYTE) / shared_bytes(shape)});
    return PROCESSORS * each / shape.cluster_blocks;
}

[[noreturn]] static void report_deadlock(const cluster &stuck) {
    std::ostringstream places;
    for (const warp &each : stuck.warps) {
        if (each.live) {
            int at = each.next[std::countr_zero(each.live)];
            places << "\n  warp " << each.number << " is at instruction " << at << ", "
                   << each.owner->owner->shape.program->code[at].source;
        }
    }
    throw fault("every warp waits for another", places.str());
}

static void run_clusters(grid &running) {
    const launch &shape = running.shape;
    std::list<cluster> resident;
    std::list<cluster> spare;
    size_t started = 0;
    int idle_rounds = 0;
    while (started < volume(shape.blocks) || !resident.empty()) {
        if (started < volume(shape.blocks) && resident.size() < most_resident(shape) &&
            (resident.empty() || idle_rounds > 1)) {
            spare.resize(std::max<size_t>(spare.size(), 1));
            resident.splice(resident.end(), spare, spare.begin());
            start_cluster(resident.back(), running, started);
            started += shape.cluster_blocks;
        } else if (idle_rounds > 2) {
            usleep(100); /* only another process can help */
        }
        uint64_t effects = running.effects;
        for (auto next = resident.begin(); next != resident.end();) {
            auto current = next++;
            bool moved = false;
            for (warp &each : current->warps) {
                moved |= take_turn(each);
            }
            if (current->running_warps == 0) {
                spare.splice(spare.end(), resident, current);
            } else if (!moved) {
                report_deadlock(*current);
            }
        }
        idle_rounds = running.effects == effects ? idle_rounds + 1 : 0;
    }
}

void run_grid(grid &running) {
    try {
        run_clusters(running);
    } catch (const fault &cause) {
        throw fault(cause.what(), "\n  of ", running.shape.program->name);
    }
}

} // namespace emulator
