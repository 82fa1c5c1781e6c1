/* Running a kernel's blocks. */
#pragma once

#include "tests/emulator/machine.hpp"

namespace emulator {

/* Few, so that small cases make blocks loop and wait their turn. */
constexpr int PROCESSORS = 8;
constexpr size_t MOST_SHARED_BYTES = size_t{227} << 10;

/* A fault unless a GPU would take the launch. */
void check_launch(const launch &shape);

void run_grid(grid &running);

} // namespace emulator
