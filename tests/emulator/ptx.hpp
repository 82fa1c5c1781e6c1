/* PTX as text: a module's kernels, their statements, and the parts of an opcode. Every view points
 * into the text that was given. */
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tests/emulator/small_float.hpp"

namespace emulator {

using text = std::string_view;

/* The pieces between any of `separators`, trimmed, without the empty ones. Braces and brackets keep
 * what they hold together. */
std::vector<text> split(text whole, text separators);

/* Decimal, hexadecimal, or a float's bits as in 0f3F800000. */
uint64_t parse_number(text digits);

struct data_type {
    char kind = 0; /* b, u, s, f, or p for a predicate */
    int bits = 0;  /* of the whole */
    const small_float *format = nullptr;

    bool is_pair() const {
        return format && bits > format->bits();
    }
};

/* Dotted words, such as ld.global.v4.f32. */
struct opcode {
    std::vector<text> parts;

    explicit opcode(text word) : parts(split(word, ".")) {
    }

    text name() const {
        return parts[0];
    }

    /* "shared" also finds "shared::cta". */
    bool has(text part) const;

    /* Counts only the parts that name a type. */
    data_type type(int index = 0) const;
};

/* `.shared .align 4 .b8 name[128]`, and the like. */
struct variable {
    text space, name, initialiser;
    data_type type;
    size_t alignment = 1, bytes = 0;
    bool is_extern = false;

    explicit variable(text declaration);
};

struct kernel_text {
    text parameters, directives, body;
};

struct module_text {
    std::map<text, kernel_text> kernels;
    std::vector<variable> variables;

    /* Of text without comments. */
    explicit module_text(text source);
};

std::string without_comments(text source);

/* A label keeps its colon. Braces that only open and close a scope are left out. */
std::vector<text> statements_of(text body);

} // namespace emulator
