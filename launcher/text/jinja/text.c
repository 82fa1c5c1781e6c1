#include "launcher/text/jinja/text.h"

#include <utf8proc.h>

enum {
    SHARP_S = 0xDF,
};

static bool is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

static size_t count_characters(const char *bytes, size_t length) {
    size_t count = 0;
#pragma omp simd reduction(+ : count)
    for (size_t i = 0; i < length; i++) {
        count += !is_continuation(bytes[i]);
    }
    return count;
}

lks_jinja_value lks_jinja_string(const char *bytes, size_t length) {
    return (lks_jinja_value){.kind = LKS_JINJA_STRING,
                             .bytes = bytes,
                             .length = length,
                             .characters = count_characters(bytes, length)};
}

lks_jinja_value lks_jinja_literal(const char *string) {
    return lks_jinja_string(string, strlen(string));
}

lks_jinja_value lks_jinja_take_text(lks_jinja_state *state, size_t start) {
    size_t length = state->text.length - start;
    char *bytes = LKS_JINJA_NEW(state, char, length);
    if (length) {
        memcpy(bytes, state->text.data + start, length);
    }
    lks_buffer_truncate(&state->text, start);
    return lks_jinja_string(bytes, length);
}

void lks_jinja_write_part(lks_jinja_state *state, lks_jinja_value text, size_t first, size_t end) {
    lks_jinja_write(state, text.bytes + first, end - first);
}

int32_t lks_jinja_code_point(lks_jinja_value text, size_t offset) {
    utf8proc_int32_t code_point = 0;
    utf8proc_iterate((const utf8proc_uint8_t *)text.bytes + offset, text.length - offset,
                     &code_point);
    return code_point;
}

size_t lks_jinja_after(lks_jinja_value text, size_t offset) {
    do {
        offset++;
    } while (offset < text.length && is_continuation(text.bytes[offset]));
    return offset;
}

size_t lks_jinja_before(lks_jinja_value text, size_t offset) {
    do {
        offset--;
    } while (offset > 0 && is_continuation(text.bytes[offset]));
    return offset;
}

size_t lks_jinja_offset(lks_jinja_state *state, lks_jinja_value text, size_t index) {
    if (text.characters == text.length) {
        return index;
    }
    bool from_end = index > text.characters / 2;
    size_t distance = from_end ? text.characters - index : index;
    size_t offset = from_end ? text.length : 0;
    lks_jinja_spend(state, distance / 4);
    for (size_t i = 0; i < distance; i++) {
        offset = from_end ? lks_jinja_before(text, offset) : lks_jinja_after(text, offset);
    }
    return offset;
}

lks_jinja_value lks_jinja_substring(lks_jinja_value text, size_t first, size_t end) {
    lks_jinja_value part = text;
    part.bytes += first;
    part.length = end - first;
    if (text.characters == text.length) {
        part.characters = part.length;
    } else if (part.length < text.length / 2) {
        part.characters = count_characters(part.bytes, part.length);
    } else {
        /* Counting what is cut off keeps the trimming of a long string cheap. */
        part.characters -= count_characters(text.bytes, first) +
                           count_characters(text.bytes + end, text.length - end);
    }
    return part;
}

int64_t lks_jinja_search(lks_jinja_state *state, lks_jinja_value text, lks_jinja_value part,
                         size_t from) {
    const char *found = memmem(text.bytes + from, text.length - from, part.bytes, part.length);
    lks_jinja_spend_bytes(state, (found ? found - text.bytes + part.length : text.length) - from);
    return found ? found - text.bytes : -1;
}

int64_t lks_jinja_search_back(lks_jinja_state *state, lks_jinja_value text, lks_jinja_value part,
                              size_t end) {
    for (int64_t at = (int64_t)end - (int64_t)part.length; at >= 0; at--) {
        bool candidate = part.length == 0 || text.bytes[at] == part.bytes[0];
        lks_jinja_spend_bytes(state, candidate ? part.length : 0);
        if (candidate && memcmp(text.bytes + at, part.bytes, part.length) == 0) {
            return at;
        }
    }
    return -1;
}

static bool is_line_break(int32_t code_point) {
    return (code_point >= '\n' && code_point <= '\r') ||
           (code_point >= 0x1C && code_point <= 0x1E) || code_point == 0x85 ||
           code_point == 0x2028 || code_point == 0x2029;
}

bool lks_jinja_is_space(int32_t code_point) {
    return code_point == '\t' || code_point == 0x1F || is_line_break(code_point) ||
           utf8proc_category(code_point) == UTF8PROC_CATEGORY_ZS;
}

static bool is_stripped(lks_jinja_state *state, lks_jinja_value text, size_t offset,
                        lks_jinja_value set) {
    if (set.kind == LKS_JINJA_STRING) {
        return lks_jinja_search(state, set,
                                lks_jinja_substring(text, offset, lks_jinja_after(text, offset)),
                                0) >= 0;
    }
    lks_jinja_spend(state, 1);
    return lks_jinja_is_space(lks_jinja_code_point(text, offset));
}

lks_jinja_value lks_jinja_strip(lks_jinja_state *state, lks_jinja_value text, lks_jinja_value set,
                                lks_jinja_sides sides) {
    size_t first = 0, end = text.length;
    while ((sides & LKS_JINJA_LEFT) && first < end && is_stripped(state, text, first, set)) {
        first = lks_jinja_after(text, first);
    }
    while ((sides & LKS_JINJA_RIGHT) && first < end &&
           is_stripped(state, text, lks_jinja_before(text, end), set)) {
        end = lks_jinja_before(text, end);
    }
    return lks_jinja_substring(text, first, end);
}

lks_jinja_value lks_jinja_pad(lks_jinja_state *state, lks_jinja_value text, int64_t width,
                              lks_jinja_value fill, lks_jinja_sides sides) {
    if (width <= text.characters) {
        return text;
    }
    lks_jinja_check_text(state, width);
    int64_t missing = width - text.characters;
    int64_t before = sides == LKS_JINJA_LEFT ? missing : 0;
    if (sides == LKS_JINJA_BOTH) {
        before = missing / 2 + (missing & width & 1);
    }
    size_t start = state->text.length;
    for (int64_t i = 0; i <= missing; i++) {
        lks_jinja_value piece = i == before ? text : fill;
        lks_jinja_write(state, piece.bytes, piece.length);
    }
    return lks_jinja_take_text(state, start);
}

lks_jinja_value lks_jinja_replace(lks_jinja_state *state, lks_jinja_value text, lks_jinja_value old,
                                  lks_jinja_value new, int64_t count) {
    size_t start = state->text.length;
    size_t copied = 0, from = 0;
    for (int64_t done = 0; done != count && from <= text.length; done++) {
        int64_t found = lks_jinja_search(state, text, old, from);
        if (found < 0) {
            break;
        }
        lks_jinja_write_part(state, text, copied, found);
        lks_jinja_write(state, new.bytes, new.length);
        copied = found + old.length;
        from = old.length ? copied : lks_jinja_after(text, copied);
    }
    if (from == 0) {
        return text;
    }
    lks_jinja_write_part(state, text, copied, text.length);
    return lks_jinja_take_text(state, start);
}

lks_jinja_value lks_jinja_split_lines(lks_jinja_state *state, lks_jinja_value text,
                                      bool keep_ends) {
    lks_jinja_spend(state, text.length);
    lks_jinja_builder lines = {0};
    size_t first = 0;
    for (size_t at = 0, next = 0; at < text.length; at = next) {
        next = lks_jinja_after(text, at);
        if (is_line_break(lks_jinja_code_point(text, at))) {
            next += text.bytes[at] == '\r' && next < text.length && text.bytes[next] == '\n';
            lks_jinja_push(state, &lines, lks_jinja_substring(text, first, keep_ends ? next : at));
            first = next;
        }
    }
    if (first < text.length) {
        lks_jinja_push(state, &lines, lks_jinja_substring(text, first, text.length));
    }
    return lks_jinja_finish(lines, LKS_JINJA_LIST);
}

static bool is_cased(int32_t code_point) {
    utf8proc_category_t category = utf8proc_category(code_point);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

/* `previous` is negative at the start of the text. */
static bool wants_capital(lks_jinja_case wanted, int32_t previous) {
    switch (wanted) {
    case LKS_JINJA_CAPITALIZE:
        return previous < 0;
    case LKS_JINJA_TITLE_LETTERS:
        return previous < 0 || !is_cased(previous);
    case LKS_JINJA_TITLE_WORDS:
        return previous < 0 || lks_jinja_is_space(previous) ||
               (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
    default:
        return wanted == LKS_JINJA_UPPER;
    }
}

lks_jinja_value lks_jinja_change_case(lks_jinja_state *state, lks_jinja_value text,
                                      lks_jinja_case wanted) {
    size_t start = state->text.length;
    int32_t previous = -1;
    for (size_t at = 0; at < text.length; at = lks_jinja_after(text, at)) {
        int32_t code_point = lks_jinja_code_point(text, at);
        if (!wants_capital(wanted, previous)) {
            lks_jinja_write_code_point(state, utf8proc_tolower(code_point));
        } else if (code_point == SHARP_S) {
            lks_jinja_write_string(state, "SS");
        } else {
            lks_jinja_write_code_point(state, utf8proc_toupper(code_point));
        }
        previous = code_point;
    }
    return lks_jinja_take_text(state, start);
}

bool lks_jinja_has_case(lks_jinja_state *state, lks_jinja_value text, lks_jinja_case wanted) {
    lks_jinja_spend(state, text.length);
    utf8proc_category_t category =
        wanted == LKS_JINJA_UPPER ? UTF8PROC_CATEGORY_LU : UTF8PROC_CATEGORY_LL;
    bool found = false;
    for (size_t at = 0; at < text.length; at = lks_jinja_after(text, at)) {
        int32_t code_point = lks_jinja_code_point(text, at);
        if (is_cased(code_point) && utf8proc_category(code_point) != category) {
            return false;
        }
        found |= is_cased(code_point);
    }
    return found;
}

lks_jinja_value lks_jinja_escape(lks_jinja_state *state, lks_jinja_value text) {
    static const char *const entities[][2] = {
        {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"},
    };
    for (size_t i = 0; !text.markup && i < sizeof entities / sizeof *entities; i++) {
        text = lks_jinja_replace(state, text, lks_jinja_literal(entities[i][0]),
                                 lks_jinja_literal(entities[i][1]), -1);
    }
    text.markup = true;
    return text;
}
