#include "tests/emulator/instructions/instructions.hpp"

namespace emulator {

int request::choose(std::initializer_list<text> names, int otherwise) const {
    const text *found =
        std::find_if(names.begin(), names.end(), [&](text name) { return op.has(name); });
    if (found == names.end() && otherwise < 0) {
        throw fault("the emulator does not know this form of ", op.name());
    }
    return found == names.end() ? otherwise : (int)(found - names.begin());
}

void decode_instruction(request &wanted) {
    for (auto family : {decode_move, decode_bulk, decode_access, decode_synchronisation,
                        decode_exchange, decode_matrix}) {
        if (family(wanted)) {
            return;
        }
    }
    wanted.draft.type = wanted.op.type();
    if (!(wanted.draft.type.kind == 'f' ? decode_real(wanted) : decode_integer(wanted))) {
        throw fault("the emulator does not know this instruction");
    }
}

} // namespace emulator
