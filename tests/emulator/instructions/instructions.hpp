/* From a statement to the handlers that run it. Each family has a file, and takes the opcodes that
 * it knows. */
#pragma once

#include <span>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/machine.hpp"

namespace emulator {

struct request {
    opcode op;
    std::vector<text> words;      /* the operands as written */
    std::vector<int> group_sizes; /* how many of the draft's operands each word became */
    instruction draft;
    std::vector<instruction> &code;

    /* Appends the draft as it stands. A statement may become several instructions, or none. */
    bool emit(handler run) {
        draft.run = run;
        code.push_back(draft);
        return true;
    }

    /* The place in `names` of the one that the opcode has, or `otherwise`. */
    int choose(std::initializer_list<text> names, int otherwise = -1) const;
};

/* A fault if no family knows it. */
void decode_instruction(request &wanted);

bool decode_integer(request &wanted);
bool decode_real(request &wanted);
bool decode_move(request &wanted);
bool decode_bulk(request &wanted);
bool decode_access(request &wanted);
bool decode_synchronisation(request &wanted);
bool decode_exchange(request &wanted);
bool decode_matrix(request &wanted);

inline bool is_clock(text name) {
    return name == "%globaltimer" || name == "%clock64" || name == "%clock";
}

/* The low bits of `value`, as the type reads them. */
inline uint64_t extend(uint64_t value, data_type type) {
    int rest = 64 - type.bits;
    return type.kind == 's' ? (uint64_t)((int64_t)(value << rest) >> rest) : value << rest >> rest;
}

/* Where the emulator keeps what a lane addresses. A fault if the access is out of bounds, is not
 * aligned to its size, or races with an earlier kernel. */
char *locate(warp &by, int lane, space where, operand address, size_t bytes, bool writes);
char *locate_global(const warp &by, uint64_t address, size_t bytes, bool writes);
char *locate_shared(const warp &by, uint32_t address, size_t bytes);

/* Ends all of a lane's background copies whose group is before `group`. */
void finish_copies(warp &by, int lane, uint32_t group);

/* Ends the bulk copies that report to a barrier, whose phase is ending. */
void land_bulk_copies(block &owner, const char *barrier);

} // namespace emulator
