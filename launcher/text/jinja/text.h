/* String values. Offsets count bytes and lie on the boundaries of code points. */
#pragma once

#include <string.h>

#include "launcher/text/jinja/value.h"

/* The arguments of "%.*s". */
#define LKS_JINJA_QUOTE(text) (int)(text).length, (text).bytes

/* Neither copies the bytes. */
lks_jinja_value lks_jinja_string(const char *bytes, size_t length);
lks_jinja_value lks_jinja_literal(const char *string);

/* Moves what was written to `state->text` from offset `start` on into a new string. */
lks_jinja_value lks_jinja_take_text(lks_jinja_state *state, size_t start);

/* Writes the bytes of `text` from `first` up to `end`. */
void lks_jinja_write_part(lks_jinja_state *state, lks_jinja_value text, size_t first, size_t end);

/* False unless both are strings. */
static inline bool lks_jinja_same_text(lks_jinja_value left, lks_jinja_value right) {
    return left.kind == LKS_JINJA_STRING && right.kind == LKS_JINJA_STRING &&
           left.length == right.length && memcmp(left.bytes, right.bytes, left.length) == 0;
}

static inline bool lks_jinja_is(lks_jinja_value value, const char *string) {
    if (value.kind != LKS_JINJA_STRING || (value.length && value.bytes[0] != string[0])) {
        return false;
    }
    return value.length == strlen(string) && memcmp(value.bytes, string, value.length) == 0;
}

int32_t lks_jinja_code_point(lks_jinja_value text, size_t offset);

/* The offset of the next or the previous code point. */
size_t lks_jinja_after(lks_jinja_value text, size_t offset);
size_t lks_jinja_before(lks_jinja_value text, size_t offset);

/* The offset of code point `index`, which may be one past the last. */
size_t lks_jinja_offset(lks_jinja_state *state, lks_jinja_value text, size_t index);

lks_jinja_value lks_jinja_substring(lks_jinja_value text, size_t first, size_t end);

/* The offset of the first `part` at or after `from`, or of the last that ends by `end`; or -1. */
int64_t lks_jinja_search(lks_jinja_state *state, lks_jinja_value text, lks_jinja_value part,
                         size_t from);
int64_t lks_jinja_search_back(lks_jinja_state *state, lks_jinja_value text, lks_jinja_value part,
                              size_t end);

/* As Python's str.isspace. */
bool lks_jinja_is_space(int32_t code_point);

typedef enum {
    LKS_JINJA_LEFT = 1,
    LKS_JINJA_RIGHT = 2,
    LKS_JINJA_BOTH = LKS_JINJA_LEFT | LKS_JINJA_RIGHT,
} lks_jinja_sides;

/* Removes the characters of `set`, or white space if that is not a string. */
lks_jinja_value lks_jinja_strip(lks_jinja_state *state, lks_jinja_value text, lks_jinja_value set,
                                lks_jinja_sides sides);

/* Adds `fill` on `sides` until there are `width` characters. */
lks_jinja_value lks_jinja_pad(lks_jinja_state *state, lks_jinja_value text, int64_t width,
                              lks_jinja_value fill, lks_jinja_sides sides);

/* Replaces at most `count` occurrences, or all if it is negative. */
lks_jinja_value lks_jinja_replace(lks_jinja_state *state, lks_jinja_value text, lks_jinja_value old,
                                  lks_jinja_value new, int64_t count);

lks_jinja_value lks_jinja_split_lines(lks_jinja_state *state, lks_jinja_value text, bool keep_ends);

typedef enum {
    LKS_JINJA_LOWER,
    LKS_JINJA_UPPER,
    LKS_JINJA_CAPITALIZE,
    LKS_JINJA_TITLE_LETTERS, /* str.title: a word is a run of letters */
    LKS_JINJA_TITLE_WORDS,   /* the title filter: a word follows a space, a hyphen or a bracket */
} lks_jinja_case;

lks_jinja_value lks_jinja_change_case(lks_jinja_state *state, lks_jinja_value text,
                                      lks_jinja_case wanted);

/* Whether `text` has cased letters, all of them lower (or upper) case. */
bool lks_jinja_has_case(lks_jinja_state *state, lks_jinja_value text, lks_jinja_case wanted);

/* Escapes for HTML, unless `text` is markup already. */
lks_jinja_value lks_jinja_escape(lks_jinja_state *state, lks_jinja_value text);
