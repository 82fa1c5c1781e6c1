/* Moving, selecting and converting values between registers. */
#include <chrono>

#include "tests/emulator/instructions/lanewise.hpp"

namespace emulator {

static bool read_clock(warp &by, const instruction &now, lane_mask lanes) {
    std::chrono::nanoseconds time = std::chrono::steady_clock::now().time_since_epoch();
    for_lanes(lanes, [&](int lane) { by.set(now.operands[0], lane, time.count()); });
    return true;
}

static bool move_predicate(warp &by, const instruction &now, lane_mask lanes) {
    by.set_predicate(now.operands[0], by.predicate(now.operands[1]), lanes);
    return true;
}

/* Between a register and its two or four parts. */
template <typename Whole, typename Half>
static handler regrouper(request &wanted) {
    std::vector<operand> given = wanted.draft.operands;
    if (wanted.group_sizes[1] == 2) {
        return lanewise<Whole, Half, Half>(
            [](Whole low, Whole high) { return high << 8 * sizeof(Half) | low; });
    }
    if (wanted.group_sizes[1] == 4) {
        return lanewise<Whole, uint16_t, uint16_t, uint16_t, uint16_t>(
            [](uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
                return a | b << 16 | c << 32 | d << 48;
            });
    }
    const handler parts[] = {lanewise<uint32_t, Whole>([](uint64_t whole) { return whole; }),
                             lanewise<uint32_t, Whole>([](uint64_t whole) { return whole >> 16; }),
                             lanewise<uint32_t, Whole>([](uint64_t whole) { return whole >> 32; }),
                             lanewise<uint32_t, Whole>([](uint64_t whole) { return whole >> 48; })};
    size_t count = given.size() - 1;
    for (size_t i = 0;; i++) {
        wanted.draft.operands = {given[i], given.back()};
        handler part = parts[i * sizeof(Whole) / 2 / count];
        if (i + 1 == count) {
            return part;
        }
        wanted.emit(part);
    }
}

static handler mover(request &wanted) {
    auto same = [](auto value) { return value; };
    if (wanted.draft.operands.size() > 2) {
        if (wanted.draft.type.bits < 32) {
            throw fault("the emulator does not know registers of 8 bits");
        }
        return wanted.draft.type.bits == 64 ? regrouper<uint64_t, uint32_t>(wanted)
                                            : regrouper<uint32_t, uint16_t>(wanted);
    }
    if (is_clock(wanted.words[1])) {
        return read_clock;
    }
    if (wanted.draft.type.kind == 'p') {
        return move_predicate;
    }
    return wanted.draft.type.bits == 64 ? lanewise<uint64_t, uint64_t>(same)
                                        : lanewise<uint32_t, uint32_t>(same);
}

/* A conversion's variant: one of the first five, and perhaps the last two. */
enum {
    NEAREST,
    TRUNCATED,
    FLOOR,
    CEILING,
    UNROUNDED,
    SATURATED = 8,
    FINITE = 16
};

static long double read_number(uint64_t bits, data_type type) {
    if (type.format) {
        return type.format->decode(extend(bits, {'b', type.format->bits()}));
    }
    if (type.kind == 'f') {
        return type.bits == 64 ? std::bit_cast<double>(bits) : std::bit_cast<float>((uint32_t)bits);
    }
    bits = extend(bits, type);
    return type.kind == 's' ? (long double)(int64_t)bits : (long double)bits;
}

static long double round_whole(long double value, int rounding) {
    switch (rounding) {
    case NEAREST:
        return std::nearbyint(value);
    case TRUNCATED:
        return std::trunc(value);
    case FLOOR:
        return std::floor(value);
    case CEILING:
        return std::ceil(value);
    default:
        return value;
    }
}

static uint64_t write_number(long double value, data_type type, int variant) {
    value = round_whole(value, variant % SATURATED);
    if (type.kind != 'f') {
        long double span = std::ldexp(1.0L, type.bits - (type.kind == 's'));
        value = std::isnan(value) ? 0 : std::clamp(value, type.kind == 's' ? -span : 0, span - 1);
        return value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value;
    }
    if (variant & SATURATED) {
        value = value > 0 ? std::min(value, 1.0L) : 0;
    }
    if (type.format) {
        return type.format->encode((float)value, variant & FINITE);
    }
    return type.bits == 64 ? std::bit_cast<uint64_t>((double)value)
                           : std::bit_cast<uint32_t>((float)value);
}

static bool convert_number(warp &by, const instruction &now, lane_mask lanes) {
    auto convert = [&](uint64_t bits) {
        return write_number(read_number(bits, now.source_type), now.type, now.variant);
    };
    for_lanes(lanes, [&](int lane) {
        uint64_t last = by.get(now.operands.back(), lane);
        uint64_t result = convert(last);
        if (now.type.is_pair()) {
            uint64_t upper = now.source_type.is_pair() ? last >> now.source_type.bits / 2
                                                       : by.get(now.operands[1], lane);
            result |= convert(upper) << now.type.bits / 2;
        }
        by.set(now.operands[0], lane, result);
    });
    return true;
}

template <typename Target, typename Source>
static bool resize_integer(warp &by, const instruction &now, lane_mask lanes) {
    const Source *sources = by.row<Source>(now.operands[1]);
    Target *targets = by.row<Target>(now.operands[0]);
    const data_type from = now.source_type;
    const data_type to = now.type;
    for_lanes(lanes, [&](int lane) { targets[lane] = extend(extend(sources[lane], from), to); });
    return true;
}

static handler converter(request &wanted) {
    const opcode &op = wanted.op;
    instruction &draft = wanted.draft;
    draft.source_type = op.type(1);
    draft.variant = wanted.choose({"rni", "rzi", "rmi", "rpi"}, UNROUNDED) |
                    (op.has("sat") ? SATURATED : 0) | (op.has("satfinite") ? FINITE : 0);
    if (op.has("rz") || op.has("rm") || op.has("rp") || op.has("relu")) {
        throw fault("the emulator does not know this rounding");
    }
    if (op.has("bf16x2") && op.has("f32") && draft.variant == UNROUNDED) { /* the commonest */
        return lanewise<uint32_t, float, float>(
            [](float high, float low) { return BF16.encode(high) << 16 | BF16.encode(low); });
    }
    bool whole = draft.type.kind != 'f' && draft.source_type.kind != 'f' && !op.has("sat");
    const handler resizers[2][2] = {
        {resize_integer<uint32_t, uint32_t>, resize_integer<uint32_t, uint64_t>},
        {resize_integer<uint64_t, uint32_t>, resize_integer<uint64_t, uint64_t>}};
    const operand source = draft.operands[1];
    return whole ? resizers[draft.operands[0].is_wide][source.is_wide || source.is_constant]
                 : convert_number;
}

bool decode_move(request &wanted) {
    text name = wanted.op.name();
    if (name != "mov" && name != "selp" && name != "cvt") {
        return false;
    }
    wanted.draft.type = wanted.op.type();
    if (name == "selp") {
        auto choose = [](auto a, auto b, bool first) { return first ? a : b; };
        return wanted.emit(wanted.draft.type.bits == 64
                               ? lanewise<uint64_t, uint64_t, uint64_t, bool>(choose)
                               : lanewise<uint32_t, uint32_t, uint32_t, bool>(choose));
    }
    return wanted.emit(name == "mov" ? mover(wanted) : converter(wanted));
}

} // namespace emulator
