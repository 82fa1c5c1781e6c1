/* A kernel, decoded for running a warp at a time. */
#pragma once

#include <array>
#include <string>
#include <vector>

#include "tests/emulator/ptx.hpp"

namespace emulator {

constexpr int WARP = 32;

using lane_mask = uint32_t;
constexpr lane_mask ALL_LANES = ~0U;

/* A register is a row with a value for each lane, of 4 bytes or, if it is wide, 8. A predicate is
 * one lane_mask. A constant has a row of each width, the narrow one first. */
struct operand {
    uint32_t offset = 0;
    int32_t displacement = 0; /* of an address */
    bool is_constant = false, is_wide = false, is_negated = false;
};

enum class space : uint8_t {
    generic,
    global,
    shared,
    local,
    param
};

struct warp;
struct instruction;

/* Runs an instruction on some lanes. Returns false, having changed nothing, if they must wait. */
using handler = bool (*)(warp &, const instruction &, lane_mask);

struct instruction {
    enum {
        ORDINARY,
        BRANCH,
        EXIT
    } flow = ORDINARY;
    handler run = nullptr;
    bool is_guarded = false;
    operand guard;
    std::vector<operand> operands; /* those in braces too, one by one */
    data_type type, source_type;
    space where = space::generic;
    int target = 0;  /* of a branch */
    int count = 0;   /* of a vector's elements, matrices or columns */
    int variant = 0; /* as its handler defines */
    text source;
};

/* Shared memory below this is the system's. */
constexpr size_t FIRST_SHARED_BYTE = 1024;

struct kernel {
    struct slot {
        size_t offset, bytes;
    };

    std::string name;
    std::vector<instruction> code;
    std::vector<uint64_t> constants;
    std::vector<std::pair<text, operand>> special_registers;
    std::vector<slot> parameters;
    size_t parameter_bytes = 0, register_bytes = 0, local_bytes = 0;
    size_t static_shared_end = FIRST_SHARED_BYTE; /* dynamic shared memory follows */
    unsigned most_threads = 1024;
    size_t most_dynamic_shared_bytes = 0; /* if it was raised */
};

/* `globals` has the addresses of the module's variables in device memory. */
kernel decode_kernel(text name, const module_text &module, const std::map<text, uint64_t> &globals);

} // namespace emulator
