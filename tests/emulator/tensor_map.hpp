/* What the stand-in for the driver keeps in a CUtensorMap. */
#pragma once

#include <array>
#include <cstdint>

namespace emulator {

/* An array of bytes. A box's first axis is as wide as its swizzle. */
struct tensor_map {
    static constexpr int MOST_AXES = 5;

    uint64_t address;
    int axes;
    std::array<uint32_t, MOST_AXES> sizes, box;
    std::array<uint64_t, MOST_AXES> strides;
};

} // namespace emulator
