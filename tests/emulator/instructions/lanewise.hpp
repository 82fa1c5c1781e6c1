/* Handlers made from a function of one lane's values. */
#pragma once

#include "tests/emulator/instructions/instructions.hpp"

namespace emulator {

template <typename T>
using stored = std::conditional_t<sizeof(T) < 4, uint32_t, T>;

template <typename T>
struct lane_values {
    const stored<T> *row;

    lane_values(const warp &of, operand source) : row(of.row<stored<T>>(source)) {
    }

    T operator[](int lane) const {
        return (T)row[lane];
    }
};

template <>
struct lane_values<bool> {
    lane_mask bits;

    lane_values(const warp &of, operand source) : bits(of.predicate(source)) {
    }

    bool operator[](int lane) const {
        return bits >> lane & 1;
    }
};

/* All lanes are computed, which vectorises, so the function must be safe on any values. */
template <typename Function, typename Result, typename... Sources>
void compute_lanes(warp &by, operand target, lane_mask lanes, lane_values<Sources>... sources) {
    if constexpr (std::is_same_v<Result, bool>) {
        lane_mask bits = 0;
        for (int lane = 0; lane < WARP; lane++) {
            bits |= (lane_mask)Function()(sources[lane]...) << lane;
        }
        by.set_predicate(target, bits, lanes);
    } else {
        stored<Result> results[WARP];
        auto *row = by.row<stored<Result>>(target);
        for (int lane = 0; lane < WARP; lane++) {
            results[lane] = (Result)Function()(sources[lane]...);
        }
        for (int lane = 0; lanes != ALL_LANES && lane < WARP; lane++) {
            results[lane] = lanes >> lane & 1 ? results[lane] : row[lane];
        }
        memcpy(row, results, sizeof results);
    }
}

/* The first operand becomes the function of the others. */
template <typename Result, typename... Sources, typename Function>
handler lanewise(Function) {
    return [](warp &by, const instruction &now, lane_mask lanes) {
        [&]<size_t... I>(std::index_sequence<I...>) {
            compute_lanes<Function, Result, Sources...>(
                by, now.operands[0], lanes, lane_values<Sources>(by, now.operands[1 + I])...);
        }
        (std::index_sequence_for<Sources...>());
        return true;
    };
}

using handler_table = std::initializer_list<std::pair<text, handler>>;

/* Null if it is not there. */
inline handler look_up(text name, handler_table table) {
    for (auto [known, run] : table) {
        if (known == name) {
            return run;
        }
    }
    return nullptr;
}

} // namespace emulator
