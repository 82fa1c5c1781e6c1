/* Bulk copies. A target is spoilt at once and filled when its barrier's phase ends, so that an
 * early reader and a late one both see NaN. */
#include "tests/emulator/instructions/instructions.hpp"
#include "tests/emulator/tensor_map.hpp"

namespace emulator {

static constexpr int VECTOR_BYTES = 16;

static landing &landing_of(warp &by, int lane, operand barrier) {
    return by.owner->landings[locate(by, lane, space::shared, barrier, sizeof(uint64_t), true)];
}

/* A source of 0 gives zeros. */
static void send_vector(warp &by, landing &to, uint32_t target, uint64_t source) {
    pending_copy copy = {locate_shared(by, target, VECTOR_BYTES), VECTOR_BYTES, 0, {}};
    if (source % VECTOR_BYTES != 0) {
        throw fault("a bulk copy's source is not a multiple of ", VECTOR_BYTES);
    }
    if (source) {
        memcpy(copy.data.data(), locate_global(by, source, VECTOR_BYTES, false), VECTOR_BYTES);
    }
    memset(copy.target, POISON, VECTOR_BYTES);
    to.copies.push_back(copy);
}

static uint64_t address_in(const warp &by, int lane, operand address) {
    return by.get(address, lane) + address.displacement;
}

static bool copy_run(warp &by, const instruction &now, lane_mask lanes) {
    for_lanes(lanes, [&](int lane) {
        landing &to = landing_of(by, lane, now.operands[3]);
        auto bytes = (uint32_t)by.get(now.operands[2], lane);
        for (uint32_t at = 0; at < bytes; at += VECTOR_BYTES) {
            send_vector(by, to, (uint32_t)address_in(by, lane, now.operands[0]) + at,
                        address_in(by, lane, now.operands[1]) + at);
        }
    });
    return true;
}

/* The operands are the target, the map, a start for each of its axes, and the barrier. */
static void copy_box(warp &by, int lane, const instruction &now) {
    tensor_map map{};
    constexpr size_t MAP_BYTES = 128, MAP_ALIGNMENT = 64;
    static_assert(sizeof map <= MAP_BYTES);
    memcpy(&map, locate(by, lane, space::generic, now.operands[1], MAP_ALIGNMENT, false),
           sizeof map);
    auto target = (uint32_t)address_in(by, lane, now.operands[0]);
    if (map.axes != (int)now.operands.size() - 3 || target % (8 * map.box[0]) != 0) {
        throw fault("the box does not suit its map, or its target is not aligned to the swizzle");
    }
    uint32_t bytes = 1;
    for (int axis = 0; axis < map.axes; axis++) {
        bytes *= map.box[axis];
    }
    landing &to = landing_of(by, lane, now.operands.back());
    for (uint32_t at = 0; at < bytes; at += VECTOR_BYTES) {
        uint64_t source = map.address;
        bool inside = true;
        for (uint32_t axis = 0, rest = at; (int)axis < map.axes; rest /= map.box[axis++]) {
            uint32_t index = (uint32_t)by.get(now.operands[2 + axis], lane) + rest % map.box[axis];
            inside &= index < map.sizes[axis];
            source += index * (axis ? map.strides[axis] : 1);
        }
        uint32_t swizzle = at / 128 % (map.box[0] / VECTOR_BYTES) * VECTOR_BYTES;
        send_vector(by, to, target + (at ^ swizzle), inside ? source : 0);
    }
}

static bool copy_boxes(warp &by, const instruction &now, lane_mask lanes) {
    for_lanes(lanes, [&](int lane) { copy_box(by, lane, now); });
    return true;
}

static bool expect_bytes(warp &by, const instruction &now, lane_mask lanes) {
    for_lanes(lanes, [&](int lane) {
        landing_of(by, lane, now.operands[0]).expected_bytes += by.get(now.operands[1], lane);
    });
    return true;
}

void land_bulk_copies(block &owner, const char *barrier) {
    auto found = owner.landings.find(barrier);
    if (found == owner.landings.end()) {
        return;
    }
    const landing &it = found->second;
    if (it.expected_bytes != it.copies.size() * VECTOR_BYTES) {
        throw fault("a barrier expects ", it.expected_bytes, " bytes, but its last arrival finds ",
                    it.copies.size() * VECTOR_BYTES, " on their way");
    }
    for (const pending_copy &copy : it.copies) {
        memcpy(copy.target, copy.data.data(), copy.bytes);
    }
    owner.landings.erase(found);
}

bool decode_bulk(request &wanted) {
    const opcode &op = wanted.op;
    if (op.has("bulk")) {
        return op.has("prefetch") ||
               (op.has("mbarrier") && wanted.emit(op.has("tensor") ? copy_boxes : copy_run));
    }
    return op.has("expect_tx") && !op.has("arrive") && wanted.emit(expect_bytes);
}

} // namespace emulator
