#include "tests/emulator/ptx.hpp"

#include <charconv>
#include <optional>

#include "tests/emulator/fault.hpp"

namespace emulator {

static constexpr text BLANKS = " \t\r\n";

static text trim(text piece) {
    size_t first = piece.find_first_not_of(BLANKS);
    return first == text::npos ? text{}
                               : piece.substr(first, piece.find_last_not_of(BLANKS) - first + 1);
}

std::vector<text> split(text whole, text separators) {
    std::vector<text> pieces;
    size_t start = 0;
    int depth = 0;
    for (size_t i = 0; i <= whole.size(); i++) {
        if (i == whole.size() || (depth == 0 && separators.find(whole[i]) != text::npos)) {
            if (text piece = trim(whole.substr(start, i - start)); !piece.empty()) {
                pieces.push_back(piece);
            }
            start = i + 1;
        } else {
            depth += (whole[i] == '{' || whole[i] == '[') - (whole[i] == '}' || whole[i] == ']');
        }
    }
    return pieces;
}

uint64_t parse_number(text digits) {
    if (digits.starts_with('-')) {
        return -parse_number(digits.substr(1));
    }
    bool hexadecimal =
        digits.size() > 2 && digits[0] == '0' && text("xXfFdD").find(digits[1]) != text::npos;
    const char *end = digits.end() - digits.ends_with('U');
    uint64_t value = 0;
    if (std::from_chars(digits.data() + (hexadecimal ? 2 : 0), end, value, hexadecimal ? 16 : 10)
            .ptr != end) {
        throw fault("the emulator cannot read the number ", digits);
    }
    return value;
}

static std::optional<data_type> parse_type(text word) {
    static const std::map<text, const small_float *> formats = {
        {"bf16", &BF16}, {"f16", &F16}, {"e4m3", &E4M3}, {"e5m2", &E5M2}};
    bool pair = word.ends_with("x2");
    if (auto found = formats.find(word.substr(0, word.size() - (pair ? 2 : 0)));
        found != formats.end()) {
        return data_type{'f', found->second->bits() << pair, found->second};
    }
    if (word == "pred") {
        return data_type{'p', 1};
    }
    text bits = word.substr(1);
    if (text("busf").find(word[0]) != text::npos &&
        (bits == "8" || bits == "16" || bits == "32" || bits == "64")) {
        return data_type{word[0], (int)parse_number(bits)};
    }
    return std::nullopt;
}

bool opcode::has(text part) const {
    return std::any_of(parts.begin() + 1, parts.end(),
                       [&](text own) { return own.substr(0, own.find("::")) == part; });
}

data_type opcode::type(int index) const {
    for (text part : parts) {
        if (auto found = parse_type(part); found && index-- == 0) {
            return *found;
        }
    }
    throw fault("the emulator does not know this instruction's type");
}

variable::variable(text declaration) {
    if (size_t equals = declaration.find('='); equals != text::npos) {
        initialiser = trim(declaration.substr(equals + 1));
        declaration = declaration.substr(0, equals);
    }
    std::vector<text> words = split(declaration, BLANKS);
    for (size_t i = 0; i + 1 < words.size(); i++) {
        if (words[i] == ".align") {
            alignment = parse_number(words[++i]);
        } else if (auto found = parse_type(words[i].substr(1))) {
            type = *found;
        } else if (words[i] == ".ptr") { /* the rest describes what it points at */
            break;
        } else {
            is_extern |= words[i] == ".extern";
            space = words[i].substr(1);
        }
    }
    size_t bracket = words.back().find('[');
    name = words.back().substr(0, bracket);
    bytes = type.bits / 8;
    alignment = std::max(alignment, bytes);
    if (bracket != text::npos) {
        bytes *= parse_number(words.back().substr(bracket + 1, words.back().size() - bracket - 2));
    }
}

static size_t closing_brace(text source, size_t opening) {
    int depth = 0;
    for (size_t i = opening; i < source.size(); i++) {
        depth += (source[i] == '{') - (source[i] == '}');
        if (depth == 0) {
            return i;
        }
    }
    throw fault("the PTX ends inside braces");
}

module_text::module_text(text source) {
    size_t at = source.find('\n', source.find(".address_size"));
    for (size_t end = 0; (end = source.find_first_of(";{=", at)) != text::npos; at = end + 1) {
        text head = source.substr(at, end - at);
        if (source[end] == '{') {
            size_t body = end + 1;
            end = closing_brace(source, end);
            if (size_t entry = head.find(".entry"); entry != text::npos) {
                size_t name = entry + sizeof ".entry";
                size_t open = head.find('(');
                size_t close = head.find(')');
                kernels[trim(head.substr(name, open - name))] = {
                    head.substr(open + 1, close - open - 1), head.substr(close + 1),
                    source.substr(body, end - body)};
            }
        } else {
            end = source.find(';', end);
            if (head.find(".func") == text::npos) {
                variables.emplace_back(source.substr(at, end - at));
            }
        }
    }
}

std::string without_comments(text source) {
    std::string rest;
    for (size_t at = 0; at < source.size();) {
        size_t comment = source.find("//", at);
        rest += source.substr(at, comment - at);
        at = source.find('\n', comment);
    }
    return rest;
}

std::vector<text> statements_of(text body) {
    std::vector<text> statements;
    for (size_t at = 0; (at = body.find_first_not_of(" \t\r\n{};", at)) != text::npos;) {
        size_t word = body.find_first_of(" \t\n.:;", at);
        size_t end = body[word] == ':' ? word + 1 : body.find(';', at);
        statements.push_back(trim(body.substr(at, end - at)));
        at = end;
    }
    return statements;
}

} // namespace emulator
