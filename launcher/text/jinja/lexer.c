#include "launcher/text/jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/log.h"
#include "launcher/text/jinja/text.h"

typedef struct {
    lks_jinja_state *state;
    lks_jinja_value source; /* followed by a zero byte, so looking ahead needs no bounds */
    size_t at;
    size_t counted; /* the offset up to which `state->line` has counted lines */
    lks_jinja_token **tail;
} scanner;

/* Brings the line that messages and tokens get up to the current position. */
static void count_lines(scanner *lexer) {
    for (; lexer->counted < lexer->at; lexer->counted++) {
        lexer->state->line += lexer->source.bytes[lexer->counted] == '\n';
    }
}

static lks_jinja_token *emit(scanner *lexer, lks_jinja_token_kind kind, lks_jinja_value value) {
    lks_jinja_token *token = LKS_JINJA_NEW(lexer->state, lks_jinja_token, 1);
    *token = (lks_jinja_token){.kind = kind, .line = lexer->state->line, .value = value};
    *lexer->tail = token;
    lexer->tail = &token->next;
    return token;
}

static const char *here(const scanner *lexer) {
    return lexer->source.bytes + lexer->at;
}

static bool accept(scanner *lexer, const char *expected) {
    bool found = strncmp(here(lexer), expected, strlen(expected)) == 0;
    lexer->at += found ? strlen(expected) : 0;
    return found;
}

static void skip_space(scanner *lexer) {
    while (lexer->at < lexer->source.length &&
           lks_jinja_is_space(lks_jinja_code_point(lexer->source, lexer->at))) {
        lexer->at = lks_jinja_after(lexer->source, lexer->at);
    }
}

/* Consumes the end of a tag, `closer`, with the white space that it swallows. */
static bool accept_closer(scanner *lexer, const char *closer, bool trims_newline) {
    size_t start = lexer->at;
    bool strips = accept(lexer, "-");
    bool keeps = !strips && trims_newline && accept(lexer, "+");
    if (!accept(lexer, closer)) {
        lexer->at = start;
        return false;
    }
    if (strips) {
        skip_space(lexer);
    } else if (trims_newline && !keeps) {
        accept(lexer, "\n");
    }
    return true;
}

/* Consumes a whole block tag that holds just `word`. */
static bool accept_bare_tag(scanner *lexer, const char *word, bool trims_newline) {
    size_t start = lexer->at;
    if (accept(lexer, "{%-") || accept(lexer, "{%+") || accept(lexer, "{%")) {
        skip_space(lexer);
        if (accept(lexer, word)) {
            skip_space(lexer);
            if (accept_closer(lexer, "%}", trims_newline)) {
                return true;
            }
        }
    }
    lexer->at = start;
    return false;
}

/* Emits the text from `first` up to `end`, less the white space that a tag at `end` swallows. */
static void emit_text(scanner *lexer, size_t first, size_t end) {
    const char *source = lexer->source.bytes;
    lks_jinja_value text = lks_jinja_substring(lexer->source, first, end);
    if (end < lexer->source.length) {
        lks_jinja_value stripped =
            lks_jinja_strip(lexer->state, text, lks_jinja_none(), LKS_JINJA_RIGHT);
        size_t line_start = end;
        while (line_start > first + stripped.length && source[line_start - 1] != '\n') {
            line_start--;
        }
        bool only_indented = line_start == 0 || source[line_start - 1] == '\n';
        if (source[end + 2] == '-') {
            text = stripped;
        } else if (only_indented && source[end + 1] != '{' && source[end + 2] != '+') {
            text = lks_jinja_substring(lexer->source, first, line_start);
        }
    }
    if (text.length) {
        emit(lexer, LKS_JINJA_TOKEN_TEXT, text);
    }
}

static int32_t read_code_point(scanner *lexer, int base, int least_digits, int most_digits) {
    char digits[9] = {0};
    int count = 0;
    while (count < most_digits && *here(lexer) &&
           strchr(base == 8 ? "01234567" : "0123456789abcdefABCDEF", *here(lexer))) {
        digits[count++] = lexer->source.bytes[lexer->at++];
    }
    long code_point = strtol(digits, NULL, base);
    if (count < least_digits || code_point > INT32_MAX || !utf8proc_codepoint_valid(code_point)) {
        lks_jinja_fail(lexer->state, "a string has an escape that is not a Unicode character");
    }
    return (int32_t)code_point;
}

/* Reads what follows a backslash. */
static void read_escape(scanner *lexer) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char letter = *here(lexer);
    const char *known = letter ? strchr(letters, letter) : NULL;
    if (known) {
        lexer->at++;
        lks_jinja_write(lexer->state, &meanings[known - letters], 1);
    } else if (accept(lexer, "x") || accept(lexer, "u") || accept(lexer, "U")) {
        int digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
        lks_jinja_write_code_point(lexer->state, read_code_point(lexer, 16, digits, digits));
    } else if (letter >= '0' && letter <= '7') {
        lks_jinja_write_code_point(lexer->state, read_code_point(lexer, 8, 1, 3));
    } else if (letter == 'N') {
        lks_jinja_fail(lexer->state, "the escape \\N is not supported");
    } else if (!accept(lexer, "\n")) {
        lks_jinja_write_string(lexer->state, "\\");
    }
}

static lks_jinja_value read_string(scanner *lexer) {
    char quote[] = {lexer->source.bytes[lexer->at++], 0};
    while (!accept(lexer, quote)) {
        if (lexer->at == lexer->source.length) {
            lks_jinja_fail(lexer->state, "a string is not closed");
        }
        if (accept(lexer, "\\")) {
            read_escape(lexer);
        } else {
            lks_jinja_write(lexer->state, &lexer->source.bytes[lexer->at++], 1);
        }
    }
    return lks_jinja_take_text(lexer->state, 0);
}

/* Writes `prefix` characters and the digits after them, if there are any, without underscores. */
static bool copy_digits(scanner *lexer, size_t prefix, int (*is_digit)(int)) {
    if (!is_digit((unsigned char)here(lexer)[prefix])) {
        return false;
    }
    lks_jinja_write(lexer->state, here(lexer), prefix);
    lexer->at += prefix;
    while (is_digit((unsigned char)here(lexer)[*here(lexer) == '_'])) {
        accept(lexer, "_");
        lks_jinja_write(lexer->state, &lexer->source.bytes[lexer->at++], 1);
    }
    return true;
}

static lks_jinja_value read_number(scanner *lexer) {
    bool is_index = here(lexer)[-1] == '.'; /* as in pairs.0.1 */
    int base = accept(lexer, "0x") ? 16 : accept(lexer, "0o") ? 8 : accept(lexer, "0b") ? 2 : 10;
    bool valid = copy_digits(lexer, 0, base == 16 ? isxdigit : isdigit);
    bool is_float = false;
    if (base == 10 && !is_index) {
        is_float = *here(lexer) == '.' && copy_digits(lexer, 1, isdigit);
        if (*here(lexer) == 'e' || *here(lexer) == 'E') {
            is_float |=
                copy_digits(lexer, here(lexer)[1] == '-' || here(lexer)[1] == '+' ? 2 : 1, isdigit);
        }
    }
    lks_buffer *digits = &lexer->state->text;
    char *end = NULL;
    errno = 0;
    lks_jinja_value number = is_float ? lks_jinja_float(strtod(digits->data, &end))
                                      : lks_jinja_integer(strtoll(digits->data, &end, base));
    if (!valid || *end || (errno && !is_float)) {
        lks_jinja_fail(lexer->state, "a number is malformed or has more than 64 bits");
    }
    lks_buffer_truncate(digits, 0);
    return number;
}

static bool at_name_character(const scanner *lexer) {
    utf8proc_category_t category =
        utf8proc_category(lks_jinja_code_point(lexer->source, lexer->at));
    return *here(lexer) == '_' ||
           (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_ND);
}

/* Reads one token inside a tag. Returns 1 if it opens a bracket and -1 if it closes one. */
static int read_token(scanner *lexer) {
    size_t first = lexer->at;
    char next = *here(lexer);
    if (next == '"' || next == '\'') {
        emit(lexer, LKS_JINJA_TOKEN_CONSTANT, read_string(lexer));
    } else if (isdigit((unsigned char)next)) {
        emit(lexer, LKS_JINJA_TOKEN_CONSTANT, read_number(lexer));
    } else if (at_name_character(lexer)) {
        while (at_name_character(lexer)) {
            lexer->at = lks_jinja_after(lexer->source, lexer->at);
        }
        emit(lexer, LKS_JINJA_TOKEN_NAME, lks_jinja_substring(lexer->source, first, lexer->at));
    } else {
        bool paired = accept(lexer, "//") || accept(lexer, "**") || accept(lexer, "==") ||
                      accept(lexer, "!=") || accept(lexer, "<=") || accept(lexer, ">=");
        lexer->at = paired ? lexer->at : lks_jinja_after(lexer->source, first);
        emit(lexer, LKS_JINJA_TOKEN_SYMBOL, lks_jinja_substring(lexer->source, first, lexer->at));
    }
    return (next == '(' || next == '[' || next == '{') -
           (next == ')' || next == ']' || next == '}');
}

static void read_tag(scanner *lexer, bool is_block) {
    const char *closer = is_block ? "%}" : "}}";
    int line = emit(lexer, LKS_JINJA_TOKEN_SYMBOL, lks_jinja_literal(is_block ? "{%" : "{{"))->line;
    for (int brackets = 0;; brackets += read_token(lexer)) {
        skip_space(lexer);
        count_lines(lexer);
        if (brackets <= 0 && accept_closer(lexer, closer, is_block)) {
            break;
        }
        if (lexer->at == lexer->source.length) {
            lexer->state->line = line;
            lks_jinja_fail(lexer->state, "missing '%s', or a bracket before it", closer);
        }
    }
    emit(lexer, LKS_JINJA_TOKEN_SYMBOL, lks_jinja_literal(closer));
}

static void skip_comment(scanner *lexer) {
    while (!accept_closer(lexer, "#}", true)) {
        if (lexer->at++ == lexer->source.length) {
            lks_jinja_fail(lexer->state, "missing '#}'");
        }
    }
}

static void read_raw(scanner *lexer) {
    size_t first = lexer->at, end = first;
    while (!accept_bare_tag(lexer, "endraw", true)) {
        if (lexer->at == lexer->source.length) {
            lks_jinja_fail(lexer->state, "missing 'endraw'");
        }
        end = ++lexer->at;
    }
    emit_text(lexer, first, end);
}

static bool at_opener(const scanner *lexer) {
    const char *next = here(lexer);
    return next[0] == '{' && (next[1] == '{' || next[1] == '%' || next[1] == '#');
}

/* A terminated copy of the source with "\n" for every line ending, less the final one. */
static lks_jinja_value normalize(lks_jinja_state *state, const char *source, size_t length) {
    if (length > LKS_JINJA_MAX_SOURCE_BYTES) {
        lks_jinja_fail(state, "the template is longer than the limit of %s",
                       lks_bytes(LKS_JINJA_MAX_SOURCE_BYTES).text);
    }
    lks_jinja_value text = lks_jinja_string(length ? source : "", length);
    state->line = 1;
    for (size_t at = 0; at < length;) {
        utf8proc_int32_t code_point = 0;
        utf8proc_ssize_t bytes =
            utf8proc_iterate((const utf8proc_uint8_t *)source + at, length - at, &code_point);
        if (bytes < 0) {
            lks_jinja_fail(state, "the template is not valid UTF-8");
        }
        state->line += code_point == '\n';
        at += bytes;
    }
    state->line = 1;
    text = lks_jinja_replace(state, text, lks_jinja_literal("\r\n"), lks_jinja_literal("\n"), -1);
    text = lks_jinja_replace(state, text, lks_jinja_literal("\r"), lks_jinja_literal("\n"), -1);
    size_t kept = text.length - (text.length && text.bytes[text.length - 1] == '\n');
    return lks_jinja_string(memcpy(LKS_JINJA_NEW(state, char, kept + 1), text.bytes, kept), kept);
}

const lks_jinja_token *lks_jinja_tokenize(lks_jinja_state *state, const char *source,
                                          size_t length) {
    lks_jinja_token *tokens = NULL;
    scanner lexer = {.state = state, .source = normalize(state, source, length), .tail = &tokens};
    lks_jinja_write_string(state, ""); /* read_number needs the buffer to exist */
    while (lexer.at < lexer.source.length) {
        size_t first = lexer.at;
        while (lexer.at < lexer.source.length && !at_opener(&lexer)) {
            lexer.at++;
        }
        emit_text(&lexer, first, lexer.at);
        count_lines(&lexer);
        if (accept_bare_tag(&lexer, "raw", false)) {
            read_raw(&lexer);
        } else if (at_opener(&lexer)) {
            const char *opener = here(&lexer);
            lexer.at += opener[2] == '-' || opener[2] == '+' ? 3 : 2;
            if (opener[1] == '#') {
                skip_comment(&lexer);
            } else {
                read_tag(&lexer, opener[1] == '%');
            }
        }
    }
    lks_jinja_token *end = emit(&lexer, LKS_JINJA_TOKEN_END, lks_jinja_literal("end of template"));
    end->next = end;
    return tokens;
}
