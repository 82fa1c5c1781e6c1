/* Arithmetic on integers, bits and predicates. */
#include <functional>

#include "tests/emulator/instructions/lanewise.hpp"

namespace emulator {

template <typename Combine>
static bool combine_predicates(warp &by, const instruction &now, lane_mask lanes) {
    lane_mask bits = Combine()(by.predicate(now.operands[1]), by.predicate(now.operands.back()));
    by.set_predicate(now.operands[0], bits, lanes);
    return true;
}

static handler on_predicates(text name) {
    auto invert = [](lane_mask a, lane_mask) { return ~a; };
    return look_up(name, {{"and", combine_predicates<std::bit_and<>>},
                          {"or", combine_predicates<std::bit_or<>>},
                          {"xor", combine_predicates<std::bit_xor<>>},
                          {"not", combine_predicates<decltype(invert)>}});
}

template <typename T>
static handler comparison(const opcode &op) {
    return op.parts.size() > 3
               ? nullptr
               : look_up(op.parts[1], {{"eq", lanewise<bool, T, T>(std::equal_to<>())},
                                       {"ne", lanewise<bool, T, T>(std::not_equal_to<>())},
                                       {"lt", lanewise<bool, T, T>(std::less<>())},
                                       {"le", lanewise<bool, T, T>(std::less_equal<>())},
                                       {"gt", lanewise<bool, T, T>(std::greater<>())},
                                       {"ge", lanewise<bool, T, T>(std::greater_equal<>())}});
}

template <typename T>
static handler product(const opcode &op) {
    constexpr bool SIGNED = std::is_signed_v<T>;
    using wide = std::conditional_t<sizeof(T) == 2, std::conditional_t<SIGNED, int32_t, uint32_t>,
                                    std::conditional_t<SIGNED, int64_t, uint64_t>>;
    using widest = std::conditional_t<SIGNED, __int128, unsigned __int128>;
    if (op.name() == "mad") {
        return look_up(op.parts[1],
                       {{"lo", lanewise<T, T, T, T>([](T a, T b, T c) { return a * b + c; })},
                        {"wide", lanewise<wide, T, T, wide>(
                                     [](wide a, wide b, wide c) { return a * b + c; })}});
    }
    return look_up(
        op.parts[1],
        {{"lo", lanewise<T, T, T>(std::multiplies<>())},
         {"hi", lanewise<T, T, T>([](T a, T b) { return (widest)a * b >> 8 * sizeof(T); })},
         {"wide", lanewise<wide, T, T>([](wide a, wide b) { return a * b; })}});
}

template <typename T>
static T quotient(T a, T b) {
    if (b == 0) {
        return (T)-1;
    }
    return std::is_signed_v<T> && b == (T)-1 ? (T)-a : a / b;
}

template <typename T>
static handler arithmetic(text name) {
    return look_up(name,
                   {{"add", lanewise<T, T, T>(std::plus<>())},
                    {"sub", lanewise<T, T, T>(std::minus<>())},
                    {"neg", lanewise<T, T>(std::negate<>())},
                    {"abs", lanewise<T, T>([](T a) { return a > 0 ? a : -a; })},
                    {"min", lanewise<T, T, T>([](T a, T b) { return a < b ? a : b; })},
                    {"max", lanewise<T, T, T>([](T a, T b) { return a > b ? a : b; })},
                    {"div", lanewise<T, T, T>([](T a, T b) { return quotient(a, b); })},
                    {"rem", lanewise<T, T, T>([](T a, T b) { return a - quotient(a, b) * b; })}});
}

static uint64_t low_bits(uint32_t count) {
    return count < 64 ? (1ULL << count) - 1 : ~0ULL;
}

template <typename T>
static handler bitwise(const opcode &op) {
    using bits = std::make_unsigned_t<T>;
    static constexpr uint32_t WIDTH = 8 * sizeof(T);
    auto shift_right = [](T a, uint32_t by) {
        return by < WIDTH ? a >> by : std::is_signed_v<T> ? a >> (WIDTH - 1) : 0;
    };
    auto extract = [](T a, uint8_t start, uint8_t count) {
        data_type field = {std::is_signed_v<T> ? 's' : 'u', std::min<int>(count, 64)};
        return count ? extend((uint64_t)(decltype(shift_right)()(a, start)), field) : 0;
    };
    auto insert = [](bits field, bits into, uint8_t start, uint8_t count) {
        uint64_t mask = start < WIDTH ? low_bits(count) << start : 0;
        return (into & ~mask) | ((uint64_t)field << start % WIDTH & mask);
    };
    auto reverse = [](bits a) {
        bits reversed = 0;
        for (uint32_t i = 0; i < WIDTH; i++) {
            reversed |= (bits)(a >> i & 1) << (WIDTH - 1 - i);
        }
        return reversed;
    };
    auto highest = [](bits a) { return (uint32_t)std::bit_width(a) - 1; };
    auto headroom = [](bits a) { return a ? (uint32_t)std::countl_zero(a) : ~0U; };
    return look_up(op.name(),
                   {{"and", lanewise<T, T, T>(std::bit_and<>())},
                    {"or", lanewise<T, T, T>(std::bit_or<>())},
                    {"xor", lanewise<T, T, T>(std::bit_xor<>())},
                    {"not", lanewise<T, T>(std::bit_not<>())},
                    {"shl", lanewise<T, bits, uint32_t>(
                                [](bits a, uint32_t by) { return by < WIDTH ? a << by : 0; })},
                    {"shr", lanewise<T, T, uint32_t>(shift_right)},
                    {"bfe", lanewise<T, T, uint8_t, uint8_t>(extract)},
                    {"bfi", lanewise<T, bits, bits, uint8_t, uint8_t>(insert)},
                    {"brev", lanewise<T, bits>(reverse)},
                    {"popc", lanewise<uint32_t, bits>([](bits a) { return std::popcount(a); })},
                    {"clz", lanewise<uint32_t, bits>([](bits a) { return std::countl_zero(a); })},
                    {"bfind", op.has("shiftamt") ? lanewise<uint32_t, bits>(headroom)
                                                 : lanewise<uint32_t, bits>(highest)}});
}

static uint32_t permute(uint32_t low, uint32_t high, uint32_t choices) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, choices >>= 4) {
        uint32_t byte = bytes >> 8 * (choices & 7) & 0xFF;
        result |= (choices & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
    }
    return result;
}

static uint32_t by_truth_table(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
    uint32_t result = 0;
    for (int i = 0; i < 8; i++) {
        result |= table >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0;
    }
    return result;
}

static handler on_words(const opcode &op) {
    using word = uint32_t;
    if (op.name() == "shf" && op.has("wrap")) {
        auto left = [](word low, uint64_t high, word by) {
            return (high << 32 | low) << by % 32 >> 32;
        };
        auto right = [](word low, uint64_t high, word by) { return (high << 32 | low) >> by % 32; };
        return op.has("l") ? lanewise<word, word, word, word>(left)
                           : lanewise<word, word, word, word>(right);
    }
    if (op.name() == "prmt" && op.parts.size() == 2) {
        return lanewise<word, word, word, word>([](auto... values) { return permute(values...); });
    }
    return op.name() == "lop3" ? lanewise<word, word, word, word, word>(
                                     [](auto... values) { return by_truth_table(values...); })
                               : nullptr;
}

template <typename T>
static handler on_integers(const opcode &op) {
    if (op.name() == "setp") {
        return comparison<T>(op);
    }
    if (op.name() == "mul" || op.name() == "mad") {
        return product<T>(op);
    }
    handler run = op.parts.size() == 2 ? arithmetic<T>(op.name()) : nullptr;
    run = run ? run : bitwise<T>(op);
    return run ? run : on_words(op);
}

bool decode_integer(request &wanted) {
    const opcode &op = wanted.op;
    bool is_signed = wanted.draft.type.kind == 's';
    handler run = nullptr;
    switch (wanted.draft.type.bits) {
    case 1:
        run = on_predicates(op.name());
        break;
    case 16:
        run = is_signed ? on_integers<int16_t>(op) : on_integers<uint16_t>(op);
        break;
    case 32:
        run = is_signed ? on_integers<int32_t>(op) : on_integers<uint32_t>(op);
        break;
    default:
        run = is_signed ? on_integers<int64_t>(op) : on_integers<uint64_t>(op);
    }
    return run && wanted.group_sizes[0] == 1 && wanted.emit(run);
}

} // namespace emulator
