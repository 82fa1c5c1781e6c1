#include "tests/emulator/kernel.hpp"

#include <cxxabi.h>

#include <memory>
#include <unordered_map>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/instructions/instructions.hpp"

namespace emulator {
namespace {

size_t place(size_t &end, size_t alignment, size_t bytes) {
    size_t offset = (end + alignment - 1) / alignment * alignment;
    end = offset + bytes;
    return offset;
}

std::string readable(text name) {
    std::string mangled(name);
    std::unique_ptr<char, decltype(&free)> plain(
        abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr), free);
    return plain ? plain.get() : mangled;
}

/* Of {a, b} and a|b, and of a box's address, [map, {x, y}]. Any other operand is its own member. */
std::vector<text> members_of(text word) {
    text inner = word.substr(1, word.size() - 2);
    if (word[0] != '[' || word.find('{') == text::npos) {
        return split(word[0] == '{' ? inner : word, ",|");
    }
    std::vector<text> halves = split(inner, ",");
    std::vector<text> members = split(halves[1].substr(1, halves[1].size() - 2), ",");
    members.insert(members.begin(), halves[0]);
    return members;
}

class decoder {
    kernel result;
    std::unordered_map<text, data_type> families; /* %r for %r<9> */
    std::unordered_map<text, operand> named;
    std::unordered_map<uint64_t, operand> constants;
    std::unordered_map<text, int> labels;
    std::vector<std::pair<size_t, text>> branches;

    operand new_register(data_type type) {
        size_t bytes = type.kind == 'p' ? sizeof(lane_mask) : WARP * (type.bits > 32 ? 8 : 4);
        return {.offset =
                    (uint32_t)place(result.register_bytes, std::min<size_t>(bytes, 32), bytes),
                .is_wide = type.bits > 32};
    }

    operand constant(uint64_t value) {
        auto [entry, is_new] = constants.try_emplace(value);
        if (is_new) {
            entry->second = {.offset = (uint32_t)(result.constants.size() * 8),
                             .is_constant = true};
            result.constants.insert(result.constants.end(), WARP / 2,
                                    value << 32 | (uint32_t)value);
            result.constants.insert(result.constants.end(), WARP, value);
        }
        return entry->second;
    }

    operand by_name(text name) {
        if (auto known = named.find(name); known != named.end()) {
            return known->second;
        }
        auto family = families.find(name.substr(0, name.find_last_not_of("0123456789") + 1));
        if (family != families.end()) {
            return named[name] = new_register(family->second);
        }
        if (name != "_" && name[0] != '%') {
            throw fault("the emulator does not know the name ", name);
        }
        operand special = named[name] = new_register({'b', name == "_" ? 64 : 32});
        if (name != "_") {
            result.special_registers.emplace_back(name, special);
        }
        return special;
    }

    operand parse_operand(text word) {
        if (word[0] == '[') {
            std::vector<text> terms = split(word.substr(1, word.size() - 2), "+");
            operand base = parse_operand(terms[0]);
            base.displacement = terms.size() > 1 ? (int32_t)parse_number(terms[1]) : 0;
            return base;
        }
        if (word[0] == '!') {
            operand predicate = by_name(word.substr(1));
            predicate.is_negated = true;
            return predicate;
        }
        return word[0] == '-' || isdigit(word[0]) ? constant(parse_number(word)) : by_name(word);
    }

    void declare_registers(text statement) {
        std::vector<text> words = split(statement.substr(sizeof ".reg" - 1), " \t\n,");
        data_type type = opcode(words[0]).type();
        for (text name : std::span(words).subspan(1)) {
            if (name.ends_with('>')) {
                families[name.substr(0, name.find('<'))] = type;
            } else {
                named[name] = new_register(type);
            }
        }
    }

    void declare(const variable &declared) {
        size_t &end = declared.space == "param"   ? result.parameter_bytes
                      : declared.space == "local" ? result.local_bytes
                                                  : result.static_shared_end;
        size_t offset = place(end, declared.alignment, declared.bytes);
        named[declared.name] = constant(offset);
        if (declared.space == "param") {
            result.parameters.push_back({offset, declared.bytes});
        }
    }

    void add_instruction(text statement) {
        instruction draft;
        draft.source = statement;
        auto next_word = [&] {
            size_t start = statement.find_first_not_of(" \t\n");
            size_t end = std::min(statement.find_first_of(" \t\n{", start), statement.size());
            text word = statement.substr(start, end - start);
            statement.remove_prefix(end);
            return word;
        };
        if (statement[0] == '@') {
            draft.is_guarded = true;
            draft.guard = parse_operand(next_word().substr(1));
        }
        request wanted = {opcode(next_word()), split(statement, ","), {}, draft, result.code};
        if (wanted.op.name() == "bra") {
            branches.emplace_back(result.code.size(), wanted.words[0]);
            wanted.draft.flow = instruction::BRANCH;
            wanted.emit(nullptr);
            return;
        }
        for (text word : wanted.words) {
            std::vector<text> group = members_of(word);
            wanted.group_sizes.push_back((int)group.size());
            for (text member : group) {
                wanted.draft.operands.push_back(is_clock(member) ? operand{}
                                                                 : parse_operand(member));
            }
        }
        decode_instruction(wanted);
    }

    /* Dynamic shared memory comes last, so it is placed once all declarations have been seen. */
    void declare_all(const module_text &module, const kernel_text &source,
                     const std::vector<text> &statements) {
        for (text parameter : split(source.parameters, ",")) {
            declare(variable(parameter));
        }
        for (text statement : statements) {
            if (statement.starts_with(".shared") || statement.starts_with(".local")) {
                declare(variable(statement));
            }
        }
        for (bool is_extern : {false, true}) {
            for (const variable &declared : module.variables) {
                if (declared.space == "shared" && declared.is_extern == is_extern &&
                    source.body.find(declared.name) != text::npos) {
                    declare(declared);
                }
            }
        }
    }

    void read_directives(text directives) {
        std::vector<text> words = split(directives, " \t\n,");
        if (auto bound = std::find(words.begin(), words.end(), ".maxntid"); bound != words.end()) {
            result.most_threads = (unsigned)parse_number(bound[1]);
        }
    }

    void add_statement(text statement) {
        if (statement.ends_with(':')) {
            labels[statement.substr(0, statement.size() - 1)] = (int)result.code.size();
        } else if (statement.starts_with(".reg")) {
            declare_registers(statement);
        } else if (statement[0] != '.') {
            add_instruction(statement);
        }
    }

  public:
    kernel decode(text name, const module_text &module, const std::map<text, uint64_t> &globals) {
        const kernel_text &source = module.kernels.at(name);
        std::vector<text> statements = statements_of(source.body);
        result.name = readable(name);
        for (auto [global, address] : globals) {
            named[global] = constant(address);
        }
        read_directives(source.directives);
        declare_all(module, source, statements);
        statements.emplace_back("ret");
        for (text statement : statements) {
            try {
                add_statement(statement);
            } catch (const fault &cause) {
                throw fault(cause.what(), "\n  at ", statement, "\n  in ", result.name);
            }
        }
        for (auto [index, label] : branches) {
            result.code[index].target = labels.at(label);
        }
        return std::move(result);
    }
};

} // namespace

kernel decode_kernel(text name, const module_text &module,
                     const std::map<text, uint64_t> &globals) {
    return decoder().decode(name, module, globals);
}

} // namespace emulator
