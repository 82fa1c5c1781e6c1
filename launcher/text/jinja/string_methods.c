/* The methods of strings. */
#include <utf8proc.h>

#include "base/numbers.h"
#include "launcher/text/jinja/builtins.h"
#include "launcher/text/jinja/operators.h"
#include "launcher/text/jinja/print.h"
#include "launcher/text/jinja/text.h"

/* The variants of find are a side, and this. */
enum {
    MUST_FIND = 4
};

/* The variants of has_only. */
enum {
    LETTERS = 1,
    DIGITS = 2,
    SPACES = 4,
};

static lks_jinja_value string_argument(lks_jinja_state *state, const lks_jinja_call *call,
                                       int index) {
    return lks_jinja_need_string(state, call->arguments[index]);
}

static lks_jinja_value strip(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_strip(state, call->self, call->arguments[0], call->variant);
}

static lks_jinja_value change_case(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_change_case(state, call->self, call->variant);
}

static lks_jinja_value has_case(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_boolean(lks_jinja_has_case(state, call->self, call->variant));
}

static lks_jinja_value has_only(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value text = call->self;
    for (size_t at = 0; at < text.length; at = lks_jinja_after(text, at)) {
        lks_jinja_spend(state, 1);
        int32_t code_point = lks_jinja_code_point(text, at);
        utf8proc_category_t category = utf8proc_category(code_point);
        bool is_letter = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
        int found = is_letter * LETTERS | (category == UTF8PROC_CATEGORY_ND) * DIGITS |
                    lks_jinja_is_space(code_point) * SPACES;
        if (!(found & call->variant)) {
            return lks_jinja_boolean(false);
        }
    }
    return lks_jinja_boolean(text.length > 0);
}

/* The part of the string between the `start` and `end` arguments. */
static lks_jinja_value window(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_slice(state, call->self, lks_jinja_argument_or(call, 1, lks_jinja_none()),
                           lks_jinja_argument_or(call, 2, lks_jinja_none()), lks_jinja_none());
}

static bool has_affix(lks_jinja_state *state, lks_jinja_value text, lks_jinja_value affix,
                      lks_jinja_sides side) {
    lks_jinja_spend_bytes(state, lks_jinja_need_string(state, affix).length);
    return affix.length <= text.length &&
           memcmp(text.bytes + (side == LKS_JINJA_LEFT ? 0 : text.length - affix.length),
                  affix.bytes, affix.length) == 0;
}

static lks_jinja_value starts_or_ends_with(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value text = window(state, call), affixes = call->arguments[0];
    if (affixes.kind != LKS_JINJA_TUPLE) {
        return lks_jinja_boolean(has_affix(state, text, affixes, call->variant));
    }
    bool found = false;
    for (size_t i = 0; !found && i < affixes.length; i++) {
        found = has_affix(state, text, affixes.items[i], call->variant);
    }
    return lks_jinja_boolean(found);
}

static lks_jinja_value remove_affix(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value text = call->self, affix = call->arguments[0];
    if (!has_affix(state, text, affix, call->variant)) {
        return text;
    }
    return call->variant == LKS_JINJA_LEFT
               ? lks_jinja_substring(text, affix.length, text.length)
               : lks_jinja_substring(text, 0, text.length - affix.length);
}

static int64_t search_from(lks_jinja_state *state, lks_jinja_value text, lks_jinja_value part,
                           lks_jinja_sides side) {
    return side == LKS_JINJA_LEFT ? lks_jinja_search(state, text, part, 0)
                                  : lks_jinja_search_back(state, text, part, text.length);
}

static lks_jinja_value find(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value text = window(state, call);
    int64_t offset =
        search_from(state, text, string_argument(state, call, 0), call->variant & LKS_JINJA_BOTH);
    if (offset >= 0) {
        return lks_jinja_integer(
            lks_jinja_substring(call->self, 0, text.bytes - call->self.bytes + offset).characters);
    }
    if (call->variant & MUST_FIND) {
        lks_jinja_fail(state, "'index' did not find the substring");
    }
    return lks_jinja_integer(-1);
}

static lks_jinja_value count(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value text = window(state, call), part = string_argument(state, call, 0);
    if (part.length == 0) {
        return lks_jinja_integer(text.characters + 1);
    }
    int64_t found = 0;
    for (int64_t at = 0; (at = lks_jinja_search(state, text, part, at)) >= 0; at += part.length) {
        found++;
    }
    return lks_jinja_integer(found);
}

/* The offset of the white space nearest to `side`, or -1. */
static int64_t search_space(lks_jinja_state *state, lks_jinja_value text, lks_jinja_sides side) {
    int64_t at = side == LKS_JINJA_LEFT ? 0 : text.length;
    for (size_t i = 0; i < text.characters; i++) {
        lks_jinja_spend(state, 1);
        int64_t candidate = side == LKS_JINJA_LEFT ? at : (int64_t)lks_jinja_before(text, at);
        if (lks_jinja_is_space(lks_jinja_code_point(text, candidate))) {
            return candidate;
        }
        at = side == LKS_JINJA_LEFT ? (int64_t)lks_jinja_after(text, at) : candidate;
    }
    return -1;
}

static lks_jinja_value separator_argument(lks_jinja_state *state, const lks_jinja_call *call) {
    if (string_argument(state, call, 0).length == 0) {
        lks_jinja_fail(state, "cannot split at an empty separator");
    }
    return call->arguments[0];
}

static lks_jinja_value split(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_sides side = call->variant;
    bool at_spaces = !lks_jinja_has_argument(call, 0);
    lks_jinja_value separator = at_spaces ? lks_jinja_none() : separator_argument(state, call);
    int64_t most_cuts = lks_jinja_integer_or(state, call, 1, -1);
    lks_jinja_builder parts = {0};
    lks_jinja_value rest =
        at_spaces ? lks_jinja_strip(state, call->self, separator, side) : call->self;
    while ((int64_t)parts.count != most_cuts) {
        int64_t cut =
            at_spaces ? search_space(state, rest, side) : search_from(state, rest, separator, side);
        if (cut < 0) {
            break;
        }
        lks_jinja_value before = lks_jinja_substring(rest, 0, cut);
        lks_jinja_value after = lks_jinja_substring(
            rest, at_spaces ? lks_jinja_after(rest, cut) : cut + separator.length, rest.length);
        lks_jinja_push(state, &parts, side == LKS_JINJA_LEFT ? before : after);
        rest = side == LKS_JINJA_LEFT ? after : before;
        if (at_spaces) {
            rest = lks_jinja_strip(state, rest, separator, side);
        }
    }
    if (rest.length || !at_spaces) {
        lks_jinja_push(state, &parts, rest);
    }
    return lks_jinja_slice(state, lks_jinja_finish(parts, LKS_JINJA_LIST), lks_jinja_none(),
                           lks_jinja_none(), lks_jinja_integer(side == LKS_JINJA_LEFT ? 1 : -1));
}

static lks_jinja_value partition(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value text = call->self, separator = separator_argument(state, call);
    int64_t found = search_from(state, text, separator, call->variant);
    size_t first = found >= 0 ? (size_t)found : call->variant == LKS_JINJA_LEFT ? text.length : 0;
    size_t end = found >= 0 ? first + separator.length : first;
    lks_jinja_builder parts = {0};
    lks_jinja_push(state, &parts, lks_jinja_substring(text, 0, first));
    lks_jinja_push(state, &parts, lks_jinja_substring(text, first, end));
    lks_jinja_push(state, &parts, lks_jinja_substring(text, end, text.length));
    return lks_jinja_finish(parts, LKS_JINJA_TUPLE);
}

static lks_jinja_value split_lines(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_split_lines(state, call->self, lks_jinja_truth(call->arguments[0]));
}

static lks_jinja_value replace(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_replace(state, call->self, string_argument(state, call, 0),
                             string_argument(state, call, 1),
                             lks_jinja_integer_or(state, call, 2, -1));
}

static lks_jinja_value join(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value items = lks_jinja_iterate(state, call->arguments[0]);
    for (size_t i = 0; i < items.length; i++) {
        lks_jinja_need_string(state, lks_jinja_at(items, i));
    }
    return lks_jinja_join(state, items, call->self);
}

static lks_jinja_value format(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_format_braces(state, call->self, call->rest, call->keywords);
}

static lks_jinja_value pad(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value fill =
        lks_jinja_need_string(state, lks_jinja_argument_or(call, 1, lks_jinja_literal(" ")));
    return lks_jinja_pad(state, call->self, lks_jinja_need_integer(state, call->arguments[0]), fill,
                         call->variant);
}

static lks_jinja_value fill_zeros(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value text = call->self;
    size_t sign = text.length && (text.bytes[0] == '-' || text.bytes[0] == '+');
    int64_t width = lks_max(lks_jinja_need_integer(state, call->arguments[0]), 0) - sign;
    lks_jinja_value digits = lks_jinja_pad(state, lks_jinja_substring(text, sign, text.length),
                                           width, lks_jinja_literal("0"), LKS_JINJA_LEFT);
    return lks_jinja_concatenate(state, lks_jinja_substring(text, 0, sign), digits);
}

static const lks_jinja_builtin methods[] = {
    {"capitalize", change_case, .variant = LKS_JINJA_CAPITALIZE},
    {"center", pad, {"width", "fillchar"}, .required = 1, .variant = LKS_JINJA_BOTH},
    {"count", count, {"sub", "start", "end"}, .required = 1},
    {"endswith",
     starts_or_ends_with,
     {"suffix", "start", "end"},
     .required = 1,
     .variant = LKS_JINJA_RIGHT},
    {"find", find, {"sub", "start", "end"}, .required = 1, .variant = LKS_JINJA_LEFT},
    {"format", format, .variadic = true},
    {"index", find, {"sub", "start", "end"}, .required = 1, .variant = LKS_JINJA_LEFT | MUST_FIND},
    {"isalnum", has_only, .variant = LETTERS | DIGITS},
    {"isalpha", has_only, .variant = LETTERS},
    {"isdigit", has_only, .variant = DIGITS},
    {"islower", has_case, .variant = LKS_JINJA_LOWER},
    {"isspace", has_only, .variant = SPACES},
    {"isupper", has_case, .variant = LKS_JINJA_UPPER},
    {"join", join, {"iterable"}, .required = 1},
    {"ljust", pad, {"width", "fillchar"}, .required = 1, .variant = LKS_JINJA_RIGHT},
    {"lower", change_case, .variant = LKS_JINJA_LOWER},
    {"lstrip", strip, {"chars"}, .variant = LKS_JINJA_LEFT},
    {"partition", partition, {"sep"}, .required = 1, .variant = LKS_JINJA_LEFT},
    {"removeprefix", remove_affix, {"prefix"}, .required = 1, .variant = LKS_JINJA_LEFT},
    {"removesuffix", remove_affix, {"suffix"}, .required = 1, .variant = LKS_JINJA_RIGHT},
    {"replace", replace, {"old", "new", "count"}, .required = 2},
    {"rfind", find, {"sub", "start", "end"}, .required = 1, .variant = LKS_JINJA_RIGHT},
    {"rindex",
     find,
     {"sub", "start", "end"},
     .required = 1,
     .variant = LKS_JINJA_RIGHT | MUST_FIND},
    {"rjust", pad, {"width", "fillchar"}, .required = 1, .variant = LKS_JINJA_LEFT},
    {"rpartition", partition, {"sep"}, .required = 1, .variant = LKS_JINJA_RIGHT},
    {"rsplit", split, {"sep", "maxsplit"}, .variant = LKS_JINJA_RIGHT},
    {"rstrip", strip, {"chars"}, .variant = LKS_JINJA_RIGHT},
    {"split", split, {"sep", "maxsplit"}, .variant = LKS_JINJA_LEFT},
    {"splitlines", split_lines, .parameters = {"keepends"}},
    {"startswith",
     starts_or_ends_with,
     {"prefix", "start", "end"},
     .required = 1,
     .variant = LKS_JINJA_LEFT},
    {"strip", strip, {"chars"}, .variant = LKS_JINJA_BOTH},
    {"title", change_case, .variant = LKS_JINJA_TITLE_LETTERS},
    {"upper", change_case, .variant = LKS_JINJA_UPPER},
    {"zfill", fill_zeros, {"width"}, .required = 1},
    {0},
};

const lks_jinja_builtin *lks_jinja_find_string_method(lks_jinja_value name) {
    return lks_jinja_find_builtin(methods, name);
}
